"""Copies of delivered messages, by the id of their journal entry."""

from collections.abc import Collection, Mapping
from typing import Any

import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.journal.records import MessageCopy
from nbmilter.storage.schema import journal_copies

_columns = journal_copies.c
_SELECT_END_OFFSET = (
    sql.select(_columns.start_offset + _columns.size)
    .order_by(_columns.start_offset.desc())
    .limit(1)
)
_ROW_OVERHEAD_BYTES = 100


def build_copy_row(copy: MessageCopy, time: float) -> dict[str, Any]:
    size = len(copy.compressed) + len(copy.envelope) + _ROW_OVERHEAD_BYTES
    return {"time": time, "size": size, "envelope": copy.envelope, "compressed": copy.compressed}


class CopyRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def insert_rows(
        self, connection: sql.Connection, rows_by_entry_id: Mapping[int, dict[str, Any]]
    ) -> None:
        offset, rows = connection.scalar(_SELECT_END_OFFSET) or 0, []
        for entry_id, row in rows_by_entry_id.items():
            rows.append({**row, "entry_id": entry_id, "start_offset": offset})
            offset += row["size"]
        connection.execute(journal_copies.insert(), rows)

    def read_copy(self, entry_id: int) -> MessageCopy | None:
        query = journal_copies.select().where(_columns.entry_id == entry_id)
        with self._database.connect() as connection:
            row = connection.execute(query).first()
        return MessageCopy(row.compressed, row.envelope) if row else None

    def select_ids_with_copy(self, entry_ids: Collection[int]) -> set[int]:
        query = sql.select(_columns.entry_id).where(_columns.entry_id.in_(entry_ids))
        with self._database.connect() as connection:
            return set(connection.scalars(query))

    def delete_before(self, time: float, *, limit: int) -> int:
        """Delete up to `limit` copies that are older than `time`, and return their count."""
        return self._delete_matching(_columns.time < time, limit)

    def delete_excess(self, max_bytes: int, *, limit: int) -> int:
        """Delete up to `limit` copies that precede the newest `max_bytes`. Return their count."""
        min_offset = _SELECT_END_OFFSET.correlate(None).scalar_subquery() - max_bytes
        return self._delete_matching(_columns.start_offset < min_offset, limit)

    def _delete_matching(self, condition: sql.ColumnElement[bool], limit: int) -> int:
        query = sql.select(_columns.entry_id).where(condition).limit(limit)
        with self._database.connect() as connection:
            ids = connection.scalars(query).all()
        if ids:
            with self._database.begin_transaction() as connection:
                connection.execute(journal_copies.delete().where(_columns.entry_id.in_(ids)))
        return len(ids)
