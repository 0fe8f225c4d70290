"""Dumping a store to a stream of records, and loading one into SQLite or PostgreSQL.

Both iterate over schema.py, so a new table needs no change here. Tables marked "derived" are
omitted, and the database rebuilds the search indexes on insert. Rows of an older format are
loaded into a temporary database of that format, which is migrated like any store.
"""

import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from nbmilter.enums import Action
from nbmilter.errors import ConflictError, InvalidInputError
from nbmilter.mail.spool import Spool, iter_chunks
from nbmilter.storage import Store
from nbmilter.storage.backup.file_format import ContentRecord, HeaderRecord, Record, RowsRecord
from nbmilter.storage.database import create_sqlite_engine, translate_database_errors
from nbmilter.storage.migrations import FORMAT_VERSION
from nbmilter.storage.quarantine.usage import recount_usage
from nbmilter.storage.schema import (
    deleted_recipients,
    held_chunks,
    held_messages,
    held_recipients,
    journal,
    journal_queue,
    key_values,
    label_events,
    metadata,
)
lazy from nbmilter.storage.migrations.runner import upgrade_database

_ROWS_PER_RECORD = 200
_MAIL_TABLES = {
    held_messages,
    held_recipients,
    deleted_recipients,
    held_chunks,
    journal,
    journal_queue,
}


def dump_store(store: Store) -> Iterator[Record]:
    """Yield a consistent snapshot of `store`, without blocking writers."""
    with store.database.connect() as connection:
        if store.database.is_shared:
            connection.execution_options(isolation_level="REPEATABLE READ")
        else:
            connection.exec_driver_sql("BEGIN")
        yield HeaderRecord(FORMAT_VERSION, time.time())
        yield from _dump_rows(connection)
        quarantine_ids = connection.scalars(sql.select(held_messages.c.id)).all()
    for quarantine_id in quarantine_ids:
        # The message may have been released since the snapshot. Loading then drops its row.
        with suppress(FileNotFoundError):
            if (content := store.quarantine.content.read(quarantine_id)) is not None:
                for chunk in iter_chunks(content) if content else [b""]:
                    yield ContentRecord(quarantine_id, chunk)


def _dump_rows(connection: sql.Connection) -> Iterator[RowsRecord]:
    for table in metadata.sorted_tables:
        if table is not held_chunks and not table.info.get("derived"):
            column_names = [str(column.name) for column in table.columns]
            query = table.select().execution_options(yield_per=_ROWS_PER_RECORD)
            for rows in connection.execute(query).partitions():
                yield RowsRecord(str(table.name), column_names, [list(row) for row in rows])


def is_in_use(store: Store) -> bool:
    with store.database.connect() as connection:
        return _has_data(connection)


def find_orphaned_files(store: Store) -> list[Path]:
    """Return quarantine files that have no row, such as those newer than a restored backup."""
    files = store.quarantine.content.list_files()
    return [
        files[quarantine_id] for quarantine_id in sorted(files.keys() - _list_quarantine_ids(store))
    ]


def find_ids_without_files(store: Store) -> list[str]:
    """Return the quarantine ids of an SQLite store that have no file. A copy omits them."""
    return sorted(_list_quarantine_ids(store) - store.quarantine.content.list_files().keys())


def _list_quarantine_ids(store: Store) -> set[str]:
    with store.database.connect() as connection:
        return set(connection.scalars(sql.select(held_messages.c.id)))


def load_records(store: Store, records: Iterable[Record], *, replace: bool = False) -> Counter[str]:
    """Load `records` atomically, and return the inserted row count by table name.

    A store that is in use requires `replace`. Tables marked "training" are then replaced, and the
    quarantine gains missing messages and files, except messages that were released, deleted or
    expired after the backup. Other tables are unchanged.
    """
    remaining_records = iter(records)
    header = _read_header(remaining_records)
    loader = _Loader(store, replace)
    with ExitStack() as stack:
        if header.store_format < FORMAT_VERSION:
            # Before the transaction, so that the migration blocks no quarantine write.
            engine = stack.enter_context(_create_staging_database(store.database.state_dir))
            content_records = _stage_rows(engine, header.store_format, remaining_records)
            upgrade_database(engine, FORMAT_VERSION)
            staged_rows = _dump_rows(stack.enter_context(engine.connect()))
            remaining_records = chain(staged_rows, content_records)
        with store.database.acquire_lock("train"), store.database.begin_transaction() as connection:
            try:
                loader.load_records(connection, header.time, remaining_records)
            except BaseException:  # Excludes the commit, which may succeed even if it raises.
                for quarantine_id in loader.written_ids:
                    store.quarantine.content.remove_file(quarantine_id)
                raise
    return loader.row_counts


def _read_header(records: Iterator[Record]) -> HeaderRecord:
    header = next(records, None)
    if not isinstance(header, HeaderRecord):
        raise InvalidInputError("the backup is corrupt: it has no header record")
    if header.store_format not in range(1, FORMAT_VERSION + 1):
        raise InvalidInputError(
            f"the backup has store format {header.store_format}, and this nbmilter reads formats "
            f"1 to {FORMAT_VERSION}. Restore it with the nbmilter that made it"
        )
    return header


@contextmanager
def _create_staging_database(directory: Path) -> Iterator[sql.Engine]:
    """Yield an empty, temporary SQLite database in `directory`."""
    # After a crash, `remove_stale_temporary_files` deletes a file with such a name.
    path = directory / f".restore.{secrets.token_hex(4)}.draft"
    engine = create_sqlite_engine(path, is_durable=False)
    try:
        with translate_database_errors():
            yield engine
    finally:
        engine.dispose()
        path.unlink(missing_ok=True)


def _stage_rows(engine: sql.Engine, version: int, records: Iterator[Record]) -> Iterator[Record]:
    """Create the tables of format `version`, insert the rows, and return the other `records`."""
    upgrade_database(engine, version)
    with engine.begin() as connection:
        connection.exec_driver_sql("BEGIN")
        staged_metadata = sql.MetaData()
        staged_metadata.reflect(connection)
        connection.execute(key_values.delete())  # The backup has its own format version.
        for record in records:
            if not isinstance(record, RowsRecord):
                return chain([record], records)
            table, rows = _decode_rows(record, staged_metadata)
            connection.execute(table.insert(), rows)
    return records


def _has_data(connection: sql.Connection) -> bool:
    return any(
        connection.scalar(sql.select(sql.exists().select_from(table)))
        for table in (label_events, held_messages, journal, journal_queue)
    )


class _Loader:
    def __init__(self, store: Store, replace: bool) -> None:
        self.row_counts: Counter[str] = Counter()
        self.written_ids: list[str] = []
        self._store = store
        self._replace = replace
        self._ids_without_content: set[str] = set()
        self._existing_ids: set[str] = set()

    def load_records(
        self, connection: sql.Connection, backup_time: float, records: Iterator[Record]
    ) -> None:
        is_merging = _has_data(connection)
        if is_merging and not self._replace:
            raise ConflictError("the target store is not empty")
        replaced_tables = [
            table
            for table in metadata.sorted_tables
            if table.info.get("training") or not is_merging
        ]
        for table in reversed(replaced_tables):
            # The mail tables were empty, so any row in them is from a concurrent transaction.
            if table not in _MAIL_TABLES:
                connection.execute(table.delete())
        self._existing_ids = set(connection.scalars(sql.select(held_messages.c.id)))
        excluded_ids = self._existing_ids | _find_removed_ids(connection, backup_time)

        for quarantine_id, group in groupby(
            records, lambda record: getattr(record, "quarantine_id", None)
        ):
            if quarantine_id is not None:
                self._write_content(connection, quarantine_id, group)
                continue
            for record in group:
                if not isinstance(record, RowsRecord):
                    raise InvalidInputError("the backup is corrupt: it has a second header record")
                table, rows = _decode_rows(record, metadata)
                if table is held_messages:
                    rows = [row for row in rows if row["id"] not in excluded_ids]
                    self._ids_without_content.update(row["id"] for row in rows)
                    for row in rows if is_merging else ():
                        del row["number"]
                elif table in (held_recipients, deleted_recipients):
                    rows = [row for row in rows if row["held_id"] in self._ids_without_content]
                elif table not in replaced_tables:
                    continue
                if rows:
                    connection.execute(table.insert(), rows)
                    self.row_counts[table.name] += len(rows)

        for quarantine_id in self._ids_without_content:
            connection.execute(held_messages.delete().where(held_messages.c.id == quarantine_id))
        self.row_counts[held_messages.name] -= len(self._ids_without_content)
        recount_usage(connection)
        if self._store.database.is_shared:
            _set_sequences(connection, replaced_tables)

    def _write_content(
        self, connection: sql.Connection, quarantine_id: str, chunks: Iterable[Record]
    ) -> None:
        content, is_new = self._store.quarantine.content, quarantine_id in self._ids_without_content
        # Only a file can be lost without its row.
        has_row = quarantine_id in self._existing_ids and not self._store.database.is_shared
        if not is_new and not (has_row and content.read(quarantine_id) is None):
            return
        if "/" in quarantine_id or quarantine_id.startswith("."):
            raise InvalidInputError(
                f"the backup is corrupt: {quarantine_id!r} is not a quarantine id"
            )
        spool = Spool(self._store.database.state_dir)
        try:
            for chunk in chunks:
                assert isinstance(chunk, ContentRecord)
                spool.write(chunk.data)
            if content.read(quarantine_id) is None:
                self.written_ids.append(quarantine_id)
                content.write_file(quarantine_id, spool.get_content())
            content.write_chunks(connection, quarantine_id, spool.get_content())
        finally:
            spool.close()
        self._ids_without_content.discard(quarantine_id)


def _decode_rows(
    record: RowsRecord, schema: sql.MetaData
) -> tuple[sql.Table, list[dict[str, Any]]]:
    table = schema.tables.get(record.table)
    if table is None or not set(record.columns) <= set(table.columns.keys()):
        raise InvalidInputError(f"the backup has an unknown table or column: {record.table!r}")
    return table, [dict(zip(record.columns, row, strict=True)) for row in record.rows]


def _find_removed_ids(connection: sql.Connection, since: float) -> set[str]:
    """Return the ids of messages that were released, deleted or expired after `since`."""
    is_removed = journal.c.action.in_((Action.RELEASE, Action.DELETE, Action.EXPIRE)) & (
        journal.c.time >= since
    )
    return set(connection.scalars(sql.select(journal.c.quarantine_id).where(is_removed)))


def _set_sequences(connection: sql.Connection, tables: Iterable[sql.Table]) -> None:
    """Advance PostgreSQL's sequences past the tables ids."""
    for table in tables:
        if (column := table.autoincrement_column) is not None:
            sequence = sql.func.pg_get_serial_sequence(table.name, column.name)
            next_id = sql.func.coalesce(sql.func.max(column), 0) + 1
            connection.execute(sql.select(sql.func.setval(sequence, next_id, False)))
