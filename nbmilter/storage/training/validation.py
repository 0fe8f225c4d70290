"""The trainer's queries: it reads event summaries, and writes validation results and scores."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple

import sqlalchemy as sql
lazy import numpy as np
lazy from numpy.typing import NDArray

from nbmilter.storage.database import Database
from nbmilter.storage.key_values import read_value, write_value
from nbmilter.storage.schema import label_events
from nbmilter.storage.training.label_events import (
    ACTIVE_STATES,
    PENDING_STATES,
    QUERY_BATCH_SIZE,
    Label,
    begin_label_event_transaction,
)

_columns = label_events.c
_DEFERRED_TRIALS_KEY = "deferred trials"

type BatchKey = tuple[str, Label]  # The submitter and the label.


class LabelEventSummary(NamedTuple):
    """The fields of a LabelEvent that fitting needs. The trainer has one per event in memory."""

    id: int
    fingerprint: str
    label: Label
    is_correction: bool
    is_sent: bool
    mailbox: str = ""  # Set for a recipient's correction.

    @property
    def is_spam(self) -> bool:
        return self.label == "spam"


class DeferredTrial(NamedTuple):
    """A trial that is due for a batch whose events are already active."""

    since: float  # The start of the batch's window.
    # The batch's misclassified events when a trial first became due, and when one last did.
    first_count: int
    last_count: int


def _read_deferred_trials(connection: sql.Connection) -> dict[BatchKey, DeferredTrial]:
    rows = read_value(connection, _DEFERRED_TRIALS_KEY) or ()
    return {(submitter, label): DeferredTrial(*trial) for (submitter, label), trial in rows}


class ValidationRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def list_active_events(self) -> list[LabelEventSummary]:
        """Return the events that are effective or that an undo can make so, oldest first."""
        return self._select_summaries(_columns.state.in_(ACTIVE_STATES))

    def list_events_by_id(self, ids: Iterable[int]) -> list[LabelEventSummary]:
        """Return the active events with `ids`, oldest first."""
        return self._select_active_by(_columns.id, ids)

    def list_events_by_fingerprint(self, fingerprints: Iterable[str]) -> list[LabelEventSummary]:
        """Return the active events of the messages with `fingerprints`, oldest first."""
        return self._select_active_by(_columns.identity, fingerprints)

    def read_active_ids(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the sorted ids of the active events, and of the corrections among them."""
        # Each query reads one index and returns one row, which is far cheaper than a row per id.
        query = sql.select(sql.func.aggregate_strings(sql.cast(_columns.id, sql.Text), " "))
        conditions = _columns.state.in_(ACTIVE_STATES), _columns.is_correction == sql.true()
        with self._database.connect() as connection:
            active_ids, correction_ids = (
                np.fromstring(connection.scalar(query.where(condition)) or "", np.int64, sep=" ")
                for condition in conditions
            )
        return np.sort(active_ids), np.intersect1d(active_ids, correction_ids, assume_unique=True)

    def list_unscored_events(self) -> list[LabelEventSummary]:
        """Return the validated corrections whose score change is not yet recorded."""
        is_validated = _columns.state.not_in(PENDING_STATES)
        return self._select_summaries((_columns.needs_receipt == sql.true()) & is_validated)

    def accept_pending_events(self, ids: Iterable[int]) -> None:
        is_pending = _columns.state == "pending"
        with begin_label_event_transaction(self._database) as transaction:
            for batch in batched(ids, QUERY_BATCH_SIZE, strict=False):
                # Any active state will do: the transaction resolves which event is effective.
                transaction.transition_events(_columns.id.in_(batch) & is_pending, "replaced")

    def mark_events_waiting(self, ids: Iterable[int], reason: str) -> None:
        is_eligible = _columns.state.in_(("pending", *ACTIVE_STATES)) & _columns.is_guarded
        with begin_label_event_transaction(self._database) as transaction:
            for batch in batched(ids, QUERY_BATCH_SIZE, strict=False):
                condition = _columns.id.in_(batch) & is_eligible
                transaction.transition_events(condition, "waiting", reason=reason)

    def list_deferred_trials(self) -> dict[BatchKey, DeferredTrial]:
        with self._database.connect() as connection:
            return _read_deferred_trials(connection)

    @contextmanager
    def edit_deferred_trials(self) -> Iterator[dict[BatchKey, DeferredTrial]]:
        """Yield the deferred trials, and store the changes. Other writers wait meanwhile."""
        with begin_label_event_transaction(self._database) as transaction:
            yield (trials := _read_deferred_trials(transaction.connection))
            write_value(transaction.connection, _DEFERRED_TRIALS_KEY, list(trials.items()))

    def save_score_changes(self, scores: Mapping[int, tuple[float | None, float | None]]) -> None:
        """Record `scores`, which maps an event's id to the score before and after the refit."""
        update = label_events.update().where(_columns.id == sql.bindparam("event_id"))
        rows = [
            {"event_id": id_, "score_before": before, "score_after": after, "needs_receipt": False}
            for id_, (before, after) in scores.items()
        ]
        if rows:
            with begin_label_event_transaction(self._database) as transaction:
                transaction.connection.execute(update, rows)

    def _select_active_by(
        self, column: sql.Column[Any], values: Iterable[object]
    ) -> list[LabelEventSummary]:
        # An expression, so that SQLite uses the index of `column` and not that of the state.
        is_active = (_columns.state + "").in_(ACTIVE_STATES)
        return sorted(
            event
            for batch in batched(values, QUERY_BATCH_SIZE, strict=False)
            for event in self._select_summaries(column.in_(batch) & is_active)
        )

    def _select_summaries(self, condition: sql.ColumnElement[bool]) -> list[LabelEventSummary]:
        query = sql.select(
            _columns.id,
            _columns.identity,
            _columns.label,
            _columns.is_correction,
            _columns.is_sent,
            _columns.mailbox,
        )
        with self._database.connect() as connection:
            rows = connection.execute(query.where(condition))
            return sorted(LabelEventSummary(*row) for row in rows)
