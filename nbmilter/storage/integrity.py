"""Detection of a store that is lost, replaced, corrupt or in another format."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from nbmilter.storage.database import Database, StoreError
from nbmilter.storage.migrations import FORMAT_VERSION_KEY
lazy from nbmilter.classifier.model import Model, ModelFormatError

_MAX_INTEGRITY_ERRORS = 5


class LostStoreError(StoreError):
    """The store lacks the training samples of the model file, so a refit would destroy it."""

    def __init__(self, model_path: Path) -> None:
        super().__init__(
            f"the store lacks the lessons that {model_path} was fitted to, so it was lost, "
            "truncated or replaced. Check the `store` setting, or stop the daemon and run "
            "`nbmilter restore BACKUP`. To train from scratch, delete that model file first"
        )


class StoreVersionError(StoreError):
    """The store has a format version that this nbmilter does not read."""


def has_trained_model(model_path: Path) -> bool:
    """Return whether `model_path` exists and is not a valid model with too few samples.

    A file that is corrupt or has another version counts as trained.
    """
    try:
        return Model.from_buffer(model_path.read_bytes()).is_ready
    except FileNotFoundError:
        return False
    except ModelFormatError:
        return True


def find_integrity_errors(database: Database) -> list[str]:
    """Return the first errors of SQLite's integrity check, which reads the whole file.

    Raises StoreError if the file is too corrupt to check. Returns [] for PostgreSQL.
    """
    if database.is_shared:
        return []
    with database.connect() as connection:
        result = connection.exec_driver_sql(f"PRAGMA integrity_check({_MAX_INTEGRITY_ERRORS})")
        return [message for message in result.scalars() if message != "ok"]


def check_format_version(stored_version: object, expected_version: int) -> None:
    if stored_version != expected_version:
        raise StoreVersionError(
            f"the store has format {stored_version}, and this nbmilter reads format "
            f"{expected_version}. Install the newer nbmilter that wrote it"
        )


def verify_on_checkout(
    database: Database, expected_version: int, migrate: Callable[[], None]
) -> None:
    """Make each transaction raise StoreError unless the store has `expected_version`.

    The database may be down at startup, and another host may upgrade it at any time. If the store
    has an older version, this first calls `migrate`, which must use its own connections.
    """

    @sql.event.listens_for(database.engine, "checkout")
    def verify_connection(connection: Any, record: sql.pool.ConnectionPoolEntry, _: object) -> None:
        if not database.is_shared:
            # A commit to an unlinked file succeeds, and is lost when the connection closes.
            inode = database.sqlite_path.stat().st_ino
            if record.info.setdefault("inode", inode) != inode:
                raise sql.exc.DisconnectionError(f"{database.sqlite_path} was replaced")
        stored_version = _query_format_version(connection)
        if stored_version in range(1, expected_version):
            migrate()
            stored_version = _query_format_version(connection)
        check_format_version(stored_version, expected_version)


def _query_format_version(driver_connection: Any) -> object:
    query = f"SELECT value FROM facts WHERE name = '{FORMAT_VERSION_KEY}'"
    rows = driver_connection.execute(query).fetchall()
    driver_connection.rollback()
    return json.loads(rows[0][0]) if rows else None
