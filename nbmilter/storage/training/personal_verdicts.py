"""What a scan needs of each recipient's correction. A row follows the state of its label event."""

from collections.abc import Collection, Iterator
from itertools import batched
from typing import Any

import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.schema import label_event_totals, personal_verdicts
from nbmilter.storage.training.label_events import QUERY_BATCH_SIZE

_columns = personal_verdicts.c
_SELECT_REVISION = sql.select(label_event_totals.c.value).filter_by(name="revision")


class PersonalVerdictRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_revision(self) -> int:
        with self._database.connect() as connection:
            return connection.scalar(_SELECT_REVISION) or 0

    def list_changed_mailboxes(self, after_revision: int) -> set[str]:
        query = sql.select(_columns.mailbox).where(_columns.revision > after_revision)
        with self._database.connect() as connection:
            return set(connection.scalars(query))

    def iter_active_verdicts(self, mailboxes: Collection[str]) -> Iterator[sql.Row[Any]]:
        """Yield the rows of `mailboxes`, grouped by mailbox, newest first."""
        query = personal_verdicts.select().where(_columns.is_active)
        query = query.order_by(_columns.mailbox, _columns.event_id.desc())
        for batch in batched(mailboxes, QUERY_BATCH_SIZE, strict=False):
            with self._database.connect() as connection:
                yield from connection.execute(query.where(_columns.mailbox.in_(batch)))

    def list_subscription_event_ids(self) -> set[int]:
        query = sql.select(_columns.event_id).where(_columns.is_active, _columns.is_subscription)
        with self._database.connect() as connection:
            return set(connection.scalars(query))
