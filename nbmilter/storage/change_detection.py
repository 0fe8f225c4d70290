"""Tells a poller cheaply that nothing was committed to a SQLite store since its last poll."""

import sqlite3
import threading
from pathlib import Path


class ChangeDetector:
    """Safe to share between threads. `sqlite_path` is None for PostgreSQL."""

    def __init__(self, sqlite_path: Path | None) -> None:
        self._path = sqlite_path
        self._lock = threading.Lock()
        # Not from the pool, because `data_version` ignores the commits of its own connection.
        self._connection: sqlite3.Connection | None = None
        self._inode = 0
        self._data_version: int | None = None
        self._token = object()

    def read_token(self) -> object:
        """Return a value that equals an earlier one only if the store is unchanged since then.

        Call it before the queries whose results it is to validate. It never raises: after an
        error the token is new, so that those queries run and report it.
        """
        with self._lock:
            try:
                data_version = self._query_data_version(self._path) if self._path else None
            except sqlite3.Error, OSError:
                data_version = None
            if data_version is None or data_version != self._data_version:
                self._token = object()
            self._data_version = data_version
            return self._token

    def close(self) -> None:
        with self._lock:
            self._close_connection()

    def _query_data_version(self, path: Path) -> int:
        if (inode := path.stat().st_ino) != self._inode:
            self._close_connection()
        if self._connection is None:
            uri = f"{path.absolute().as_uri()}?mode=rw"
            self._connection = sqlite3.connect(uri, timeout=0, check_same_thread=False, uri=True)
            self._inode = inode
        ((data_version,),) = self._connection.execute("PRAGMA data_version")
        return int(data_version)

    def _close_connection(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = self._data_version = None
