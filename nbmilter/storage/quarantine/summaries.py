"""Which quarantined mail the postmaster's summary has reported."""

import heapq
import time
from collections.abc import Collection
from itertools import batched
from typing import Any

import sqlalchemy as sql
from msgspec.structs import replace

from nbmilter.storage.database import Database
from nbmilter.storage.quarantine.digests import build_unnotified_conditions, is_future
from nbmilter.storage.quarantine.messages import (
    MAX_ALIASES_PER_QUERY,
    QuarantinedMessage,
    QuarantineRepository,
)
from nbmilter.storage.schema import digests, held_messages, held_recipients

# Keys in `digests`. A normalized address contains no tab, so none equals a mailbox's key.
SUMMARY_LEASE_KEY = "summary lease\t"
_CHECKPOINT_PREFIX = "summary\t"  # With an address. Its mail until `edition` has been reported.

_address = held_recipients.c.address


class SummaryRepository:
    def __init__(self, database: Database, quarantine: QuarantineRepository) -> None:
        self._database = database
        self._quarantine = quarantine

    def count_unreported_messages(self, scheduled_time: float) -> dict[str, int]:
        """Return, by recipient, the count of messages that no digest or summary has covered."""
        total = sql.func.count().label("total")
        query = _select_unreported(scheduled_time, _address, total).group_by(_address)
        with self._database.connect() as connection:
            return {row.address: row.total for row in connection.execute(query)}

    def list_unreported_messages(
        self, addresses: Collection[str], scheduled_time: float, *, limit: int
    ) -> tuple[list[QuarantinedMessage], int]:
        """Return the `limit` messages for `addresses` with the lowest scores, and the total."""
        query = _select_unreported(scheduled_time, held_messages.c.id, held_messages.c.score)
        scores: dict[str, float] = {}
        with self._database.connect() as connection:
            for batch in batched(addresses, MAX_ALIASES_PER_QUERY, strict=False):
                rows = connection.execute(query.where(_address.in_(batch)))
                scores.update((row.id, row.score) for row in rows)
        ids = heapq.nsmallest(min(limit, MAX_ALIASES_PER_QUERY), scores, key=scores.__getitem__)
        selection = held_messages.select().where(held_messages.c.id.in_(ids))
        messages = [
            replace(message, recipients=[name for name in message.recipients if name in addresses])
            for message in self._quarantine.select_messages(
                selection.order_by(held_messages.c.score, held_messages.c.number.desc())
            )
        ]
        return messages, len(scores)

    def mark_sent(self, addresses: Collection[str], scheduled_time: float) -> None:
        """Advance the checkpoints of `addresses`, delete unused ones, and release the lease."""
        key = digests.c.address
        upsert = self._database.upsert(digests).on_conflict_do_update(
            index_elements=["address"], set_={"edition": scheduled_time}
        )
        rows = [
            {"address": _CHECKPOINT_PREFIX + address, "edition": scheduled_time}
            for address in addresses
        ]
        has_mail = sql.exists().where(_address == sql.func.substr(key, len(_CHECKPOINT_PREFIX) + 1))
        with self._database.begin_transaction() as connection:
            if rows:
                connection.execute(upsert, rows)
            connection.execute(
                digests.delete().where(key.startswith(_CHECKPOINT_PREFIX), ~has_mail)
            )
            connection.execute(
                digests.update().where(key == SUMMARY_LEASE_KEY).values(claimed_at=None)
            )


def _select_unreported(scheduled_time: float, *columns: sql.ColumnElement[Any]) -> sql.Select[Any]:
    is_reported = sql.exists().where(
        digests.c.address == sql.literal(_CHECKPOINT_PREFIX, sql.Text) + _address,
        digests.c.edition >= held_messages.c.held_at,
        ~is_future(digests.c.edition, time.time()),
    )
    return (
        sql.select(*columns)
        .select_from(held_recipients.join(held_messages))
        .where(*build_unnotified_conditions(scheduled_time), ~is_reported)
    )
