"""The training samples, from which every model is derived. Each change increments the revision."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import batched
from typing import Any, Literal, Unpack

import msgspec
import sqlalchemy as sql

from nbmilter.mail.spool import Content
from nbmilter.storage.database import Database
from nbmilter.storage.key_values import KeyValueStore
from nbmilter.storage.results_key import read_results_key
from nbmilter.storage.schema import label_event_totals, label_events, sample_messages
from nbmilter.storage.training.label_events import (
    ACTIVE_STATES,
    LABELS,
    PENDING_STATES,
    QUERY_BATCH_SIZE,
    Label,
    LabelEvent,
    LabelEventFilter,
    LabelEventTransaction,
    SubmitterScope,
    begin_label_event_transaction,
    build_filter_condition,
)
from nbmilter.storage.training.sample_content import (
    SampleContentRepository,
    TrainingSample,
    build_personal_verdict_row,
    build_sample_rows,
)
from nbmilter.storage.training.submission import (
    VALIDATED_SOURCES,
    SubmissionOutcome,
    classify_submission,
    get_skip_outcome,
)
from nbmilter.util.text import sanitize_text
lazy from nbmilter.mail.parser import ParsedMessage
lazy from nbmilter.mail.signed_results import restore_results

_MAX_TRANSACTION_SAMPLES = 500
_MAX_TRANSACTION_BYTES = 8 << 20
_PAGE_SIZE = 200
_columns = label_events.c
_EVENT_COLUMNS = [_columns[field.encode_name] for field in msgspec.structs.fields(LabelEvent)]


class WaitingBatch(msgspec.Struct, frozen=True):
    """One submitter's events with one label that failed batch validation."""

    submitter: str
    label: Label
    sample_count: int
    first_time: float
    last_time: float
    reason: str


class SampleRepository:
    def __init__(self, database: Database, verifier: str | None = None) -> None:
        self._database = database
        self._verifier = verifier
        self.content = SampleContentRepository(database)

    def submit_correction(
        self, content: Content, label: Label, *, submitter: str, source: str
    ) -> SubmissionOutcome:
        """Store one correction. A running daemon then refits the model."""
        sample = TrainingSample.from_content(content, label, submitter)
        (outcome,) = self.submit_samples([sample], source=source)
        return outcome

    def submit_samples(
        self, samples: Iterable[TrainingSample], *, source: str
    ) -> Counter[SubmissionOutcome]:
        """Store `samples`, in transactions that are short enough not to delay quarantine writes."""
        outcomes: Counter[SubmissionOutcome] = Counter()
        batch: dict[str, TrainingSample] = {}
        batch_bytes = 0
        for sample in samples:
            if skip_outcome := get_skip_outcome(sample, source):
                outcomes[skip_outcome] += 1
                continue
            if (
                sample.fingerprint in batch
                or len(batch) >= _MAX_TRANSACTION_SAMPLES
                or batch_bytes > _MAX_TRANSACTION_BYTES
            ):
                outcomes.update(self._store_batch(batch, source))
                batch, batch_bytes = {}, 0
            submitter = sanitize_text(sample.submitter, 200)
            batch[sample.fingerprint] = sample._replace(submitter=submitter)
            batch_bytes += len(sample.content)
        if batch:
            outcomes.update(self._store_batch(batch, source))
        return outcomes

    def get_totals(self) -> Counter[str]:
        """Return "revision", and event counts such as "waiting spam" and "corrections ham"."""
        with self._database.connect() as connection:
            rows = connection.execute(label_event_totals.select())
            return Counter({row.name: row.value for row in rows})

    def count_samples(self) -> dict[Label, int]:
        """Return the number of effective samples of each label."""
        totals = self.get_totals()
        return {label: totals[f"accepted {label}"] for label in LABELS}

    def count_corrections_since(self, since: float) -> int:
        query = sql.select(sql.func.count()).where(
            _columns.is_correction == sql.true(), _columns.time >= since
        )
        with self._database.connect() as connection:
            return connection.scalar(query) or 0

    def list_events(
        self,
        *,
        before_id: int | None = None,
        limit: int | None = 50,
        **event_filter: Unpack[LabelEventFilter],
    ) -> list[LabelEvent]:
        """Return up to `limit` events, newest first. Pass the last id as the next `before_id`."""
        query = label_events.select().where(build_filter_condition(event_filter))
        if before_id is not None:
            query = query.where(_columns.id < before_id)
        return self._select_events(query.order_by(_columns.id.desc()).limit(limit))

    def find_events_by_message_id(self, message_id: str) -> list[LabelEvent]:
        """Return the events for `message_id`, newest first. Its angle brackets are optional."""
        is_blank = not sanitize_text(message_id).strip("<> ")
        return [] if is_blank else self.list_events(message_id=message_id, limit=_PAGE_SIZE)

    def iter_accepted_samples(self) -> Iterator[tuple[LabelEvent, bytes]]:
        """Yield each effective event with its truncated message, oldest first."""
        return self._iter_accepted_events(self.content.read_messages)

    def iter_accepted_messages(self) -> Iterator[tuple[LabelEvent, ParsedMessage]]:
        """Like `iter_accepted_samples`, but each message is parsed, and has its check results."""
        return self._iter_accepted_events(self.content.read_parsed_messages)

    def _iter_accepted_events[T](
        self, read_messages: Callable[[list[str]], dict[str, T]]
    ) -> Iterator[tuple[LabelEvent, T]]:
        query = label_events.select().where(_columns.state == "accepted")
        query, last_id = query.order_by(_columns.id).limit(_PAGE_SIZE), 0
        while page := self._select_events(query.where(_columns.id > last_id)):
            messages = read_messages([event.fingerprint for event in page])
            for event in page:
                if event.fingerprint in messages:
                    yield event, messages[event.fingerprint]
            last_id = page[-1].id

    def list_waiting_batches(self, scope: SubmitterScope | None = None) -> list[WaitingBatch]:
        key = _columns.teacher, _columns.label
        first_time, last_time = sql.func.min(_columns.time), sql.func.max(_columns.time)
        query = (
            sql.select(*key, sql.func.count(), first_time, last_time, sql.func.max(_columns.reason))
            .where(build_filter_condition({"states": ["waiting"], "scope": scope}))
            .group_by(*key)
            .order_by(first_time)
        )
        with self._database.connect() as connection:
            return [WaitingBatch(*row) for row in connection.execute(query)]

    def undo_events(self, **event_filter: Unpack[LabelEventFilter]) -> int:
        """Undo the matching events, which restores the labels they replaced. Return their count."""
        is_undoable = _columns.state.in_((*ACTIVE_STATES, *PENDING_STATES, "personal"))
        condition = build_filter_condition(event_filter) & is_undoable
        with begin_label_event_transaction(self._database) as transaction:
            return transaction.transition_events(condition, "undone")

    def accept_events(self, **event_filter: Unpack[LabelEventFilter]) -> int:
        """Activate the matching events without batch validation, and return their count.

        `states` defaults to "waiting".
        """
        if event_filter.get("states") is None:
            event_filter["states"] = ["waiting"]
        has_message = sql.exists().where(sample_messages.c.identity == _columns.identity)
        is_acceptable = _columns.state.in_((*PENDING_STATES, "undone")) & has_message
        condition = build_filter_condition(event_filter) & is_acceptable
        with begin_label_event_transaction(self._database) as transaction:
            return transaction.transition_events(condition, "replaced", is_guarded=False, reason="")

    def forget_samples(self, **event_filter: Unpack[LabelEventFilter]) -> int:
        """Delete the messages of the matching events, for all submitters. Return their count."""
        query = sql.select(_columns.identity).where(
            build_filter_condition(event_filter), _columns.state != "forgotten"
        )
        with begin_label_event_transaction(self._database) as transaction:
            fingerprints = set(transaction.connection.scalars(query))
            self._delete_samples(transaction, fingerprints, "forgotten")
        return len(fingerprints)

    def expire_samples(self, *, max_count: int, min_count: int, submitted_before: float) -> int:
        """Expire samples of each label, and return their count.

        At most `max_count` remain. Those from before `submitted_before` expire too, as long as
        `min_count` remain.
        """
        expired_count = 0
        for label, count in self.count_samples().items():
            effective_ids = sql.select(_columns.id).where(
                _columns.state == "accepted", _columns.label == label
            )
            # Imports first, so that a large import does not evict corrections.
            by_priority = effective_ids.order_by(_columns.is_correction, _columns.id)
            evicted_count = self._expire_events(by_priority, count - max_count)
            by_age = effective_ids.where(_columns.time < submitted_before).order_by(_columns.id)
            expired_count += evicted_count
            expired_count += self._expire_events(by_age, count - evicted_count - min_count)
        return expired_count

    def purge_undone_samples(self, submitted_before: float) -> None:
        """Delete the messages that only undone events from before `submitted_before` refer to."""
        other = label_events.alias().c
        is_referenced = sql.exists().where(
            other.identity == _columns.identity,
            other.state.in_(ACTIVE_STATES + PENDING_STATES) | (other.time > submitted_before),
        )
        query = sql.select(_columns.identity).where(_columns.state == "undone", ~is_referenced)
        with begin_label_event_transaction(self._database) as transaction:
            self._delete_samples(transaction, set(transaction.connection.scalars(query)), "expired")

    def _select_events(self, query: sql.Select[Any]) -> list[LabelEvent]:
        with self._database.connect() as connection:
            query = query.with_only_columns(*_EVENT_COLUMNS)
            rows: Iterable[Any] = connection.execute(query)
            return [LabelEvent(*row) for row in rows]

    def _expire_events(self, id_query: sql.Select[Any], limit: int) -> int:
        if limit <= 0:
            return 0
        with self._database.connect() as connection:
            ids = connection.scalars(id_query.limit(limit)).all()
        pending = sql.select(_columns.identity).where(_columns.state.in_(PENDING_STATES))
        # Checked under the lock: a message with a new or pending correction does not expire.
        expirable = sql.select(_columns.identity).where(
            _columns.state == "accepted", _columns.identity.not_in(pending.correlate(None))
        )
        expired_count = 0
        for batch in batched(ids, QUERY_BATCH_SIZE, strict=False):
            with begin_label_event_transaction(self._database) as transaction:
                query = expirable.where(_columns.id.in_(batch))
                fingerprints = transaction.connection.scalars(query).all()
                self._delete_samples(transaction, fingerprints, "expired")
                expired_count += len(fingerprints)
        return expired_count

    def _delete_samples(
        self,
        transaction: LabelEventTransaction,
        fingerprints: Iterable[str],
        state: Literal["forgotten", "expired"],
    ) -> None:
        # The events remain as tombstones, without the subject, so that no scan resubmits them.
        for batch in batched(fingerprints, QUERY_BATCH_SIZE, strict=False):
            condition = _columns.identity.in_(batch) & (_columns.state != "forgotten")
            transaction.transition_events(condition, state, subject="", needs_receipt=False)
            self.content.delete_messages(transaction.connection, batch)

    def _store_batch(
        self, batch: dict[str, TrainingSample], source: str
    ) -> Counter[SubmissionOutcome]:
        results_key = read_results_key(KeyValueStore(self._database))
        for sample in batch.values():
            restore_results(sample.message, results_key)
        # Features are extracted before the transaction takes its lock.
        content_rows = {
            fingerprint: build_sample_rows(sample, self._verifier)
            for fingerprint, sample in batch.items()
        }
        verdict_rows = {
            fingerprint: build_personal_verdict_row(sample, self._verifier)
            for fingerprint, sample in batch.items()
            if sample.mailbox
        }
        outcomes: Counter[SubmissionOutcome] = Counter()
        with begin_label_event_transaction(self._database) as transaction:
            histories = transaction.load_histories(batch)
            known_fingerprints = list(histories)
            event_rows, now = [], time.time()
            for fingerprint, sample in batch.items():
                outcome, is_recorded = classify_submission(sample, histories[fingerprint], source)
                outcomes[outcome] += 1
                if is_recorded:
                    event_rows.append(build_event_row(sample, source, now))
                else:
                    del content_rows[fingerprint]
            self.content.insert_rows(transaction.connection, list(content_rows.values()))
            transaction.insert_events(event_rows)
            transaction.insert_personal_verdicts(
                [item for item in verdict_rows.items() if item[0] in content_rows]
            )
            transaction.resolve_states(known_fingerprints)
        return outcomes


def build_event_row(sample: TrainingSample, source: str, timestamp: float) -> dict[str, object]:
    is_subject_to_validation = source in VALIDATED_SOURCES
    return {
        "time": timestamp,
        "identity": sample.fingerprint,
        "label": sample.label,
        "teacher": sample.submitter,
        "mailbox": sample.mailbox,
        "source": source,
        "state": "pending" if is_subject_to_validation else "accepted",
        "subject": sanitize_text(sample.message.subject, 200),
        "message_id": sanitize_text(sample.message.message_id, 300),
        "is_correction": sample.is_correction,
        "is_sent": sample.is_sent,
        "is_guarded": is_subject_to_validation,
        "needs_receipt": sample.is_correction,
    }
