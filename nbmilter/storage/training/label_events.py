"""Label events: who submitted which message with which label, and which event is effective."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from typing import Any, NamedTuple, Protocol, TypedDict

import sqlalchemy as sql
from msgspec import Struct, field

from nbmilter.enums import Label as Label
from nbmilter.enums import LabelEventState as LabelEventState
from nbmilter.storage.database import Database
from nbmilter.storage.schema import label_event_totals, label_events, personal_verdicts
from nbmilter.util.text import sanitize_text

type EventRow = sql.Row[Any]  # A row of `label_events`, with the column names as attributes.

LABELS: tuple[Label, ...] = ("ham", "spam")
ACTIVE_STATES: tuple[LabelEventState, ...] = ("accepted", "repeated", "replaced")
PENDING_STATES: tuple[LabelEventState, ...] = ("pending", "waiting")
# The maximum number of values in one SQL IN clause.
QUERY_BATCH_SIZE = 500

_columns = label_events.c
# The revision that the open label event transaction will commit.
_NEXT_REVISION = (
    sql.select(label_event_totals.c.value + 1)
    .where(label_event_totals.c.name == "revision")
    .scalar_subquery()
)


class LabelEvent(Struct, frozen=True):
    """One submission of a message with a label. Its strings contain no control characters.

    The encoded field names are both the JSON keys and the column names.
    """

    id: int
    time: float
    fingerprint: str = field(name="identity")
    label: Label
    submitter: str = field(name="teacher")
    source: str
    state: LabelEventState
    reason: str  # Why batch validation failed.
    subject: str
    message_id: str
    is_correction: bool  # False for a bulk import.
    is_sent: bool
    is_subject_to_validation: bool = field(name="is_guarded")
    score_before: float | None  # Set for corrections only, once a ready model has been fitted.
    score_after: float | None


class SubmitterScope(NamedTuple):
    """The submitters that equal `name` or, in lowercase, are in `addresses` or `domains`."""

    name: str
    addresses: Collection[str]
    domains: Collection[str]


class LabelEventFilter(TypedDict, total=False):
    """Selects the events that match every given key. A value of None matches any event."""

    ids: Collection[int] | None
    submitter: str | None
    source: str | None
    label: Label | None
    states: Collection[LabelEventState] | None
    message_id: str | None
    fingerprint: str | None
    since: float | None
    scope: SubmitterScope | None


def build_filter_condition(event_filter: LabelEventFilter) -> sql.ColumnElement[bool]:
    conditions: list[sql.ColumnElement[bool]] = [
        column == sanitize_text(value)
        for column, value in (
            (_columns.teacher, event_filter.get("submitter")),
            (_columns.source, event_filter.get("source")),
            (_columns.label, event_filter.get("label")),
            (_columns.identity, event_filter.get("fingerprint")),
        )
        if value is not None
    ]
    if (ids := event_filter.get("ids")) is not None:
        conditions.append(_columns.id.in_([event_id for event_id in ids if 0 < event_id < 2**63]))
    if (states := event_filter.get("states")) is not None:
        conditions.append(_columns.state.in_(states))
    if (message_id := event_filter.get("message_id")) is not None:
        unbracketed = sanitize_text(message_id).strip().strip("<>")
        conditions.append(_columns.message_id.in_([unbracketed, f"<{unbracketed}>"]))
    if (since := event_filter.get("since")) is not None:
        conditions.append(_columns.time >= since)
    if (scope := event_filter.get("scope")) is not None:
        submitter = sql.func.lower(_columns.teacher, type_=sql.Text)
        conditions.append(
            sql.or_(
                _columns.teacher == sanitize_text(scope.name),
                submitter.in_(scope.addresses),
                _columns.mailbox.in_(scope.addresses),
                *(submitter.endswith(f"@{domain}", autoescape=True) for domain in scope.domains),
            )
        )
    return sql.and_(sql.true(), *conditions)


class RankedEvent(Protocol):
    """The attributes that determine an event's precedence."""

    @property
    def id(self) -> int: ...
    @property
    def label(self) -> Label: ...
    @property
    def is_correction(self) -> bool: ...
    @property
    def mailbox(self) -> str: ...


def select_effective_event[Event: RankedEvent](events: Collection[Event]) -> Event:
    """Return the effective one of `events`, which belong to one message, in any order.

    A correction outranks an import, and the newest event of the higher rank sets the label. If
    that is a recipient's, the majority of the mailboxes sets it, and a tie means ham. The
    administrator's last correction is one vote, and voids earlier ones. The oldest event with that
    label and rank is effective, so that a repetition changes nothing.
    """
    newest = max(events, key=lambda event: (event.is_correction, event.id))
    label = _count_votes(events) if newest.mailbox else newest.label
    equivalent_events = (
        event
        for event in events
        if event.label == label and event.is_correction == newest.is_correction
    )
    return min(equivalent_events, key=lambda event: event.id)


def _count_votes(events: Collection[RankedEvent]) -> Label:
    votes: dict[str, Label] = {}
    for event in sorted(events, key=lambda event: event.id):
        if event.is_correction:
            if not event.mailbox:
                votes.clear()
            votes[event.mailbox] = event.label
    counts = Counter(votes.values())
    return "spam" if counts["spam"] > counts["ham"] else "ham"


class LabelEventTransaction:
    """One write transaction on the label events. It keeps states and totals consistent."""

    def __init__(self, connection: sql.Connection) -> None:
        self.connection = connection
        self.total_deltas: Counter[str] = Counter()

    def load_histories(self, fingerprints: Iterable[str]) -> defaultdict[str, list[EventRow]]:
        """Return each message's events by fingerprint, oldest first."""
        histories = defaultdict(list)
        for batch in batched(fingerprints, QUERY_BATCH_SIZE, strict=False):
            query = label_events.select().where(_columns.identity.in_(batch))
            for row in self.connection.execute(query.order_by(_columns.id)):
                histories[row.identity].append(row)
        return histories

    def insert_events(self, rows: Sequence[dict[str, Any]]) -> None:
        """Insert `rows`. Then call `resolve_states` for the messages that have earlier events."""
        if rows:
            self.connection.execute(label_events.insert(), rows)
            self.total_deltas["revision"] = 1
        for row in rows:
            self.total_deltas[f"{row['state']} {row['label']}"] += 1
            self.total_deltas[f"corrections {row['label']}"] += row["is_correction"]

    def insert_personal_verdicts(self, rows: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """Insert each (fingerprint, column values) for the newest event of that message."""
        for fingerprint, values in rows:
            event_id = sql.select(sql.func.max(_columns.id)).where(_columns.identity == fingerprint)
            insert = personal_verdicts.insert().values(event_id=event_id.scalar_subquery())
            self.connection.execute(
                insert.values(revision=_NEXT_REVISION, is_active=True, **values)
            )

    def transition_events(
        self, condition: sql.ColumnElement[bool], state: LabelEventState, **values: object
    ) -> int:
        """Set `state` and the column `values` on the events that match, and return their count."""
        query = sql.select(_columns.id, _columns.identity, _columns.label, _columns.state)
        rows = self.connection.execute(query.where(condition)).all()
        self._update_state(rows, state, **values)
        changes: dict[str, object] = {"is_active": state in ACTIVE_STATES + PENDING_STATES}
        if state in ("forgotten", "expired"):
            changes |= {"sender": "", "sketch": b""}
        update = personal_verdicts.update().values(revision=_NEXT_REVISION, **changes)
        for ids in batched((row.id for row in rows), QUERY_BATCH_SIZE, strict=False):
            self.connection.execute(update.where(personal_verdicts.c.event_id.in_(ids)))
        self.resolve_states({row.identity for row in rows})
        return len(rows)

    def resolve_states(self, fingerprints: Iterable[str]) -> None:
        """Mark each message's effective event "accepted", and its other active events."""
        for batch in batched(fingerprints, QUERY_BATCH_SIZE, strict=False):
            rows_by_state: defaultdict[LabelEventState, list[EventRow]] = defaultdict(list)
            for history in self.load_histories(batch).values():
                if active := [row for row in history if row.state in ACTIVE_STATES]:
                    effective = select_effective_event(active)
                    for row in active:
                        if row is effective:
                            rows_by_state["accepted"].append(row)
                        elif row.label == effective.label:
                            rows_by_state["repeated"].append(row)
                        else:
                            rows_by_state["replaced"].append(row)
            for state, rows in rows_by_state.items():
                self._update_state([row for row in rows if row.state != state], state)

    def _update_state(self, rows: Sequence[Any], state: LabelEventState, **values: object) -> None:
        for batch in batched(rows, QUERY_BATCH_SIZE, strict=False):
            update = label_events.update().where(_columns.id.in_([row.id for row in batch]))
            self.connection.execute(update.values(state=state, **values))
            self.total_deltas["revision"] = 1
        for row in rows:
            self.total_deltas[f"{row.state} {row.label}"] -= 1
            self.total_deltas[f"{state} {row.label}"] += 1


@contextmanager
def begin_label_event_transaction(database: Database) -> Iterator[LabelEventTransaction]:
    insert = database.upsert(label_event_totals)
    increment = insert.on_conflict_do_update(
        index_elements=["name"], set_={"value": label_event_totals.c.value + insert.excluded.value}
    )
    with database.begin_transaction() as connection:
        # The lock on the "revision" row serializes the writers of all hosts.
        connection.execute(increment, {"name": "revision", "value": 0})
        transaction = LabelEventTransaction(connection)
        yield transaction
        deltas = transaction.total_deltas
        if rows := [{"name": name, "value": delta} for name, delta in deltas.items() if delta]:
            connection.execute(increment, rows)
