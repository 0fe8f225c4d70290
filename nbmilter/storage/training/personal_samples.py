"""Corrections that give mailboxes a personal verdict, and never reach the shared model.

The message is not stored, so it can't become the copy that another submitter's event trains on.
"""

import time
from collections.abc import Iterable

import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.schema import label_events
from nbmilter.storage.training.label_events import begin_label_event_transaction
from nbmilter.storage.training.sample_content import TrainingSample, build_personal_verdict_row
from nbmilter.storage.training.samples import build_event_row
from nbmilter.storage.training.submission import PERSONAL_SOURCE

MAX_EVENTS_PER_SUBMITTER = 10_000  # Every worker has their verdicts in memory.
_columns = label_events.c


def submit_personal_sample(
    database: Database, sample: TrainingSample, mailboxes: Iterable[str], verifier: str | None
) -> None:
    """Record `sample` for each of `mailboxes`, in place of its earlier personal label there."""
    verdict_values = build_personal_verdict_row(sample, verifier)
    is_personal = _columns.state == "personal"
    with begin_label_event_transaction(database) as transaction:
        for mailbox in mailboxes:
            is_same = (_columns.identity == sample.fingerprint) & (_columns.mailbox == mailbox)
            transaction.transition_events(is_personal & is_same, "expired", subject="")
            row = build_event_row(sample._replace(mailbox=mailbox), PERSONAL_SOURCE, time.time())
            transaction.insert_events([row | {"state": "personal", "needs_receipt": False}])
            transaction.insert_personal_verdicts(
                [(sample.fingerprint, verdict_values | {"mailbox": mailbox})]
            )
        own_ids = sql.select(_columns.id).where(is_personal, _columns.teacher == sample.submitter)
        excess_ids = own_ids.order_by(_columns.id.desc()).offset(MAX_EVENTS_PER_SUBMITTER)
        is_excess = _columns.id.in_(excess_ids.correlate(None))
        transaction.transition_events(is_excess, "expired", subject="")
