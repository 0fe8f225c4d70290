"""The database connection: SQLite by default, PostgreSQL for several hosts.

Most dialect differences are in this module and in `search`.
"""

import re
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy.dialects import sqlite
lazy import psycopg
lazy from sqlalchemy.dialects import postgresql

from nbmilter.errors import InvalidInputError, UnavailableError
from nbmilter.storage.change_detection import ChangeDetector
from nbmilter.util.files import create_private_file, lock_file

LOCK_TIMEOUT_SECONDS = 20
_UNESCAPED_AT_SIGN = re.compile(r"://[^?]*[@/][^?]*@")
_POSTGRESQL_OPTIONS = {
    # An unreachable database must result in a 4xx reply well before Postfix's timeout.
    "connect_timeout": 5,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "client_encoding": "utf8",
}


class StoreError(UnavailableError):
    """The database is down, full or locked. A retry may succeed."""


class Database:
    def __init__(self, url: str | None, state_dir: Path) -> None:
        self.state_dir = state_dir
        self.sqlite_path = state_dir / "store.sqlite"
        self.is_shared = url is not None
        self.engine = (
            _create_postgresql_engine(url) if url else create_sqlite_engine(self.sqlite_path)
        )
        self.change_detector = ChangeDetector(None if url else self.sqlite_path)

    def close(self) -> None:
        self.change_detector.close()
        self.engine.dispose()

    @contextmanager
    def connect(self) -> Iterator[sql.Connection]:
        """Yield a connection for reading. Nothing is committed."""
        with translate_database_errors(), self.engine.connect() as connection:
            yield connection

    @contextmanager
    def begin_transaction(self) -> Iterator[sql.Connection]:
        """Yield a connection in a write transaction, which is durable once the block exits."""
        with translate_database_errors(), self.engine.begin() as connection:
            if not self.is_shared:
                # IMMEDIATE waits for the write lock. Upgrading a read lock would fail at once.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def upsert(self, table: sql.Table) -> sqlite.Insert | postgresql.Insert:
        """Return an INSERT that supports `on_conflict_do_nothing` and `on_conflict_do_update`."""
        return postgresql.insert(table) if self.is_shared else sqlite.insert(table)

    @contextmanager
    def acquire_lock(self, name: str) -> Iterator[None]:
        """Hold the lock `name`, exclusive across processes and hosts. A crash releases it."""
        if self.is_shared:
            with self.begin_transaction() as connection:
                key = zlib.crc32(f"nbmilter {name}".encode())
                connection.execute(sql.select(sql.func.pg_advisory_xact_lock(key)))
                yield
        else:
            with lock_file(self.state_dir / f"{name}.lock"):
                yield


@contextmanager
def translate_database_errors() -> Iterator[None]:
    try:
        yield
    except (sql.exc.DBAPIError, sql.exc.TimeoutError) as error:
        # Use the driver's message, because SQLAlchemy's includes the statement.
        cause = str(getattr(error, "orig", error)).strip().partition("\n")[0]
        raise StoreError(f"the database failed: {cause}") from error


def create_sqlite_engine(path: Path, *, is_durable: bool = True) -> sql.Engine:
    def connect() -> sqlite3.Connection:
        create_private_file(path)
        connection = sqlite3.connect(
            path, timeout=LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        if is_durable:
            connection.execute("PRAGMA synchronous = FULL")
        else:
            connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    # Each connection has its own page cache, so LIFO order keeps few of them filled.
    return sql.create_engine(
        "sqlite://",
        creator=connect,
        poolclass=sql.QueuePool,
        pool_use_lifo=True,
        max_overflow=40,
        hide_parameters=True,
    )


def _create_postgresql_engine(url: str) -> sql.Engine:
    try:
        parse_url = psycopg.conninfo.conninfo_to_dict
    except ImportError:
        raise UnavailableError("PostgreSQL requires nbmilter's `postgresql` extra") from None

    try:
        url_options = parse_url(url)
    except psycopg.Error, UnicodeError:
        url_options = None
    # libpq's error messages would include the password, or a part of it parsed as a host name.
    if url_options is None or _UNESCAPED_AT_SIGN.search(url):
        raise InvalidInputError(
            "the database's URL is not valid. Check its parameters, and percent-encode any "
            "%, @, / or space in the password, as in %40 for @"
        )
    options: dict[str, Any] = _POSTGRESQL_OPTIONS | url_options

    def connect() -> Any:
        connection = psycopg.connect(**options)
        # SQL_ASCII stores any bytes. Other encodings reject some subjects on every retry.
        encoding = connection.info.parameter_status("server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII"):
            connection.close()
            raise StoreError(
                f"the database's encoding is {encoding}. Create one with "
                "`createdb --template template0 --encoding UTF8 --locale C`"
            )
        return connection

    return sql.create_engine(
        "postgresql+psycopg://", creator=connect, pool_pre_ping=True, hide_parameters=True
    )
