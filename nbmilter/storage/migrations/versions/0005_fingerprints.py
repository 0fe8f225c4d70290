"""Recompute the fingerprints of training samples, and merge the samples that become equal.

More charsets and links are read, and a former filter's wrapper and subject tag are removed.
"""

import zlib
from collections import Counter
from itertools import batched

import sqlalchemy as sql
from alembic import op

from nbmilter.storage.training.label_events import ACTIVE_STATES, select_effective_event
from nbmilter.storage.training.sample_content import TrainingSample

_BATCH_SIZE = 50
# One sample's new fingerprint may be another's old one, so all move to temporary keys first.
_TEMPORARY_PREFIX = "new:"

_messages = sql.table(
    "lesson_messages", sql.column("identity"), sql.column("compressed", sql.LargeBinary)
)
_events = sql.table(
    "teachings", *map(sql.column, ("id", "identity", "label", "state", "is_correction", "mailbox"))
)
_totals = sql.table("teaching_totals", sql.column("name"), sql.column("value"))


def upgrade() -> None:
    connection = op.get_bind()
    connection.execute(sql.table("lesson_features").delete())
    total_deltas: Counter[str] = Counter()
    for fingerprint in _recompute_samples(connection):
        _move_sample(connection, _TEMPORARY_PREFIX + fingerprint, fingerprint)
        _resolve_states(connection, fingerprint, total_deltas)
        total_deltas["revision"] = 1
    for name, delta in total_deltas.items():
        update = _totals.update().where(_totals.c.name == name)
        if delta and not connection.execute(update.values(value=_totals.c.value + delta)).rowcount:
            connection.execute(_totals.insert().values(name=name, value=delta))


def _recompute_samples(connection: sql.Connection) -> set[str]:
    """Update each sample's content, and return the new fingerprints, which have temporary keys."""
    new_fingerprints = set()
    old_fingerprints = connection.scalars(sql.select(_messages.c.identity)).all()
    for batch in batched(sorted(old_fingerprints), _BATCH_SIZE, strict=False):
        query = _messages.select().where(_messages.c.identity.in_(batch))
        for fingerprint, compressed in connection.execute(query).all():
            try:
                content = zlib.decompress(compressed)
            except zlib.error:
                continue  # A corrupt sample must not keep the store from opening.
            sample = TrainingSample.from_content(content, "ham", "")
            if sample.content != content:
                update = _messages.update().where(_messages.c.identity == fingerprint)
                connection.execute(update.values(compressed=zlib.compress(sample.content, 1)))
            if sample.fingerprint != fingerprint:
                _move_sample(connection, fingerprint, _TEMPORARY_PREFIX + sample.fingerprint)
                new_fingerprints.add(sample.fingerprint)
    return new_fingerprints


def _move_sample(connection: sql.Connection, old_key: str, new_key: str) -> None:
    """Move a sample and its events to `new_key`. A message that is already there is kept."""
    is_old = _messages.c.identity == old_key
    if connection.scalar(sql.select(_messages.c.identity).where(_messages.c.identity == new_key)):
        connection.execute(_messages.delete().where(is_old))
    else:
        connection.execute(_messages.update().where(is_old).values(identity=new_key))
    update = _events.update().where(_events.c.identity == old_key)
    connection.execute(update.values(identity=new_key))


def _resolve_states(
    connection: sql.Connection, fingerprint: str, total_deltas: Counter[str]
) -> None:
    """Leave one effective event among those of a sample, and add the changes to `total_deltas`."""
    query = _events.select().where(_events.c.identity == fingerprint)
    events = [row for row in connection.execute(query) if row.state in ACTIVE_STATES]
    if not events:
        return
    effective = select_effective_event(events)
    for event in events:
        state = "repeated" if event.label == effective.label else "replaced"
        state = "accepted" if event is effective else state
        if state != event.state:
            connection.execute(_events.update().where(_events.c.id == event.id).values(state=state))
            total_deltas[f"{event.state} {event.label}"] -= 1
            total_deltas[f"{state} {event.label}"] += 1
