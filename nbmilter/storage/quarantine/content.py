"""Content of quarantined messages: a Maildir with SQLite, or rows with a shared database.

A message row never exists without its content. A file is written before the row's transaction and
removed after it. Chunks are inserted and deleted inside that transaction.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path

import sqlalchemy as sql

from nbmilter.mail.spool import Content, Spool, iter_chunks, load_file_content
from nbmilter.storage.database import Database
from nbmilter.storage.schema import held_chunks
from nbmilter.util.files import create_private_directory, write_durably

# A directory that changed more recently could change again within the same timestamp.
_TIMESTAMP_RESOLUTION_NANOSECONDS = 1_000_000_000


class MaildirContent:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._tmp_directory = directory / "tmp"
        self._new_directory = directory / "new"
        # The ctime of cur/, or None if it was too recent, and its file names by quarantine id.
        self._cur_index: tuple[int | None, dict[str, str]] = None, {}

    def write_file(self, quarantine_id: str, content: Content) -> None:
        try:
            self._write_new_file(quarantine_id, content)
        except FileNotFoundError:
            for name in ("tmp", "new", "cur"):
                create_private_directory(self.directory / name)
            self._write_new_file(quarantine_id, content)

    def _write_new_file(self, quarantine_id: str, content: Content) -> None:
        write_durably(
            self._new_directory / quarantine_id,
            iter_chunks(content),
            temporary_directory=self._tmp_directory,
        )

    def write_chunks(
        self,
        connection: sql.Connection,
        quarantine_id: str,
        content: Content,
        on_chunk: Callable[[], None] = lambda: None,
    ) -> None:
        pass

    def read(self, quarantine_id: str) -> Content | None:
        if path := self.find_path(quarantine_id):
            with path.open("rb") as file:
                return load_file_content(file)
        return None

    def remove_file(self, quarantine_id: str) -> None:
        if path := self.find_path(quarantine_id):
            path.unlink(missing_ok=True)

    def list_files(self) -> dict[str, Path]:
        """Return the path of each message file, by quarantine id."""
        paths = (path for name in ("new", "cur") for path in self.directory.glob(f"{name}/[!.]*"))
        return {path.name.partition(":")[0]: path for path in paths}

    def find_path(self, quarantine_id: str) -> Path | None:
        path = self._new_directory / quarantine_id
        # A mail client that opens the Maildir moves files to cur/, and appends flags to each name.
        return path if path.exists() else self._find_cur_path(quarantine_id)

    def _find_cur_path(self, quarantine_id: str) -> Path | None:
        """Look `quarantine_id` up in an index of cur/, which is rebuilt only if it is stale."""
        directory = self.directory / "cur"
        indexed_ctime, file_names = self._cur_index
        if quarantine_id in file_names and (directory / file_names[quarantine_id]).exists():
            return directory / file_names[quarantine_id]
        try:
            ctime = directory.stat().st_ctime_ns
            if ctime != indexed_ctime:
                is_stable = abs(time.time_ns() - ctime) > _TIMESTAMP_RESOLUTION_NANOSECONDS
                file_names = {name.partition(":")[0]: name for name in os.listdir(directory)}  # noqa: PTH208
                self._cur_index = ctime if is_stable else None, file_names
        except FileNotFoundError:
            return None
        return directory / file_names[quarantine_id] if quarantine_id in file_names else None


class DatabaseContent:
    """Stores content in chunks, so that a large message is never entirely in memory."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def write_file(self, quarantine_id: str, content: Content) -> None:
        pass

    def write_chunks(
        self,
        connection: sql.Connection,
        quarantine_id: str,
        content: Content,
        on_chunk: Callable[[], None] = lambda: None,
    ) -> None:
        for position, data in enumerate(iter_chunks(content) if content else [b""]):
            row = {"held_id": quarantine_id, "position": position, "data": data}
            connection.execute(held_chunks.insert(), row)
            on_chunk()

    def read(self, quarantine_id: str) -> Content | None:
        query = sql.select(held_chunks.c.data).where(held_chunks.c.held_id == quarantine_id)
        query = query.order_by(held_chunks.c.position).execution_options(yield_per=8)
        spool, has_chunks = Spool(self._database.state_dir), False
        try:
            with self._database.connect() as connection:
                for data in connection.scalars(query):
                    spool.write(data)
                    has_chunks = True
            return spool.get_content() if has_chunks else None
        finally:
            spool.close()

    def remove_file(self, quarantine_id: str) -> None:
        pass

    def list_files(self) -> dict[str, Path]:
        return {}
