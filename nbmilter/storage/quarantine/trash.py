"""Deleted messages that can still be restored.

A deletion moves rows from `held_recipients` to `deleted_recipients`, so that lists, digests and
expiry skip them. The message and its content remain until it has a row in neither table.
"""

import time
from collections import defaultdict
from collections.abc import Collection

import sqlalchemy as sql
from msgspec.structs import replace

from nbmilter.storage.database import Database
from nbmilter.storage.quarantine.messages import (
    QuarantineRepository,
    lock_unleased_recipients,
    update_state_term,
)
from nbmilter.storage.quarantine.review import MessagePage
from nbmilter.storage.schema import deleted_recipients, held_messages, held_recipients

UNDO_PERIOD_SECONDS = 86400

_STATE_COLUMNS = ("held_id", "address", "seen_at", "is_confirmed")


class QuarantineTrash:
    def __init__(self, database: Database, quarantine: QuarantineRepository) -> None:
        self._database = database
        self._quarantine = quarantine

    def add_recipients(
        self, quarantine_id: str, addresses: Collection[str], deletion_id: str
    ) -> None:
        """Move `addresses` to the trash. Raises as `lock_unleased_recipients` does."""
        columns = held_recipients.c
        delete = held_recipients.delete().where(
            columns.held_id == quarantine_id, columns.address.in_(addresses)
        )
        deletion = {"deletion_id": deletion_id, "deleted_at": time.time()}
        with self._database.begin_transaction() as connection:
            lock_unleased_recipients(connection, quarantine_id, addresses)
            rows = connection.execute(delete.returning(*columns[_STATE_COLUMNS])).mappings().all()
            connection.execute(deleted_recipients.insert(), [{**row, **deletion} for row in rows])
            update_state_term(connection, quarantine_id)

    def restore_recipients(self, quarantine_id: str, addresses: Collection[str]) -> list[str]:
        """Move `addresses` back to the quarantine, and return those that were in the trash."""
        with self._database.begin_transaction() as connection:
            if rows := _delete_rows(connection, quarantine_id, addresses):
                connection.execute(held_recipients.insert(), [dict(row) for row in rows])
                update_state_term(connection, quarantine_id)
        return sorted(row["address"] for row in rows)

    def purge_recipients(self, quarantine_id: str, addresses: Collection[str]) -> list[str]:
        """Delete `addresses` permanently, and return those that were in the trash."""
        with self._database.begin_transaction() as connection:
            rows = _delete_rows(connection, quarantine_id, addresses)
            is_deleted = self._quarantine.remove_rows(connection, quarantine_id, [])
        if is_deleted:
            self._quarantine.content.remove_file(quarantine_id)
        return sorted(row["address"] for row in rows)

    def purge_before(self, cutoff: float, *, limit: int) -> int:
        """Purge up to `limit` recipients that were deleted before `cutoff`. Return their count."""
        columns = deleted_recipients.c
        query = sql.select(columns.held_id, columns.address).where(columns.deleted_at < cutoff)
        addresses = self._group_addresses(query.limit(limit))
        return sum(len(self.purge_recipients(*item)) for item in addresses.items())

    def list_addresses(self) -> list[str]:
        with self._database.connect() as connection:
            return list(connection.scalars(sql.select(deleted_recipients.c.address).distinct()))

    def count_messages(self) -> int:
        """Return the number of messages that are deleted for all of their recipients."""
        held_id = deleted_recipients.c.held_id
        is_quarantined = sql.exists().where(held_recipients.c.held_id == held_id)
        query = sql.select(sql.func.count(held_id.distinct())).where(~is_quarantined)
        with self._database.connect() as connection:
            return connection.scalar(query) or 0

    def find_messages(
        self,
        *,
        addresses: Collection[str] | None,
        quarantine_ids: Collection[str] | None = None,
        deletion_id: str | None = None,
        after: int | None = None,
        size: int,
    ) -> MessagePage:
        """Return messages, newest first, that list only their matching deleted recipients.

        A filter that is None matches all rows. `after` is the `next_cursor` of the previous page.
        """
        columns = deleted_recipients.c
        rows_query = sql.select(columns.held_id, columns.address)
        if addresses is not None:
            rows_query = rows_query.where(columns.address.in_(addresses))
        if quarantine_ids is not None:
            rows_query = rows_query.where(columns.held_id.in_(quarantine_ids))
        if deletion_id is not None:
            rows_query = rows_query.where(columns.deletion_id == deletion_id)
        query = held_messages.select().order_by(held_messages.c.number.desc()).limit(size + 1)
        query = query.where(held_messages.c.id.in_(rows_query.with_only_columns(columns.held_id)))
        if after is not None:
            query = query.where(held_messages.c.number < after)
        with self._database.connect() as connection:
            keys = connection.execute(query.with_only_columns(*held_messages.c["number", "id"]))
            ids = {row.number: row.id for row in keys}
        page_ids = list(ids.values())[:size]
        recipients = self._group_addresses(rows_query.where(columns.held_id.in_(page_ids)))
        query = query.where(held_messages.c.id.in_(recipients))
        messages = [
            replace(message, recipients=sorted(recipients[message.id]))
            for message in self._quarantine.select_messages(query)
        ]
        return MessagePage(messages, list(ids)[size - 1] if len(ids) > size else None)

    def _group_addresses(self, query: sql.Select[str, str]) -> dict[str, list[str]]:
        addresses: dict[str, list[str]] = defaultdict(list)
        with self._database.connect() as connection:
            for quarantine_id, address in connection.execute(query):
                addresses[quarantine_id].append(address)
        return addresses


def _delete_rows(
    connection: sql.Connection, quarantine_id: str, addresses: Collection[str]
) -> list[sql.RowMapping]:
    # Lock the message before its recipients, as a release does, to avoid a deadlock.
    connection.execute(sql.select(held_messages.c.id).filter_by(id=quarantine_id).with_for_update())
    columns = deleted_recipients.c
    delete = deleted_recipients.delete().where(
        columns.held_id == quarantine_id, columns.address.in_(addresses)
    )
    return list(connection.execute(delete.returning(*columns[_STATE_COLUMNS])).mappings())
