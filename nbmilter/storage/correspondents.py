"""The table of correspondents' keyed hashes, which workers read incrementally."""

import secrets
from array import array
from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sql

from nbmilter.storage.correspondent_hashes import iter_message_hashes
from nbmilter.storage.database import Database
from nbmilter.storage.key_values import KeyValueStore, read_value, write_value
from nbmilter.storage.schema import correspondent_hashes, key_values
lazy from nbmilter.mail.correspondence import OutgoingMessage

_STATE_KEY = "correspondents"
_KEY_BYTES = 32
_columns = correspondent_hashes.c


class CorrespondentState(NamedTuple):
    key: str  # Hexadecimal.
    revision: int = 0  # Incremented by each transaction that adds rows.
    generation: int = 0  # Incremented by each transaction that deletes rows.


class CorrespondentRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._key_values = KeyValueStore(database)

    def get_state(self) -> CorrespondentState | None:
        """Return None if nothing was ever recorded."""
        stored = self._key_values.get(_STATE_KEY)
        return CorrespondentState(*stored) if stored else None

    def record_messages(self, messages: Iterable[OutgoingMessage]) -> None:
        """Add or renew the hashes of `messages`, in one transaction. Idempotent."""
        initial_state = CorrespondentState(secrets.token_hex(_KEY_BYTES))
        state = self.get_state() or self._key_values.setdefault(_STATE_KEY, initial_state)
        key = bytes.fromhex(state[0])
        rows = {
            value: {"hash": value, "is_message_id": is_message_id, "sent_at": message.timestamp}
            for message in sorted(messages, key=lambda message: message.timestamp)
            for value, is_message_id in iter_message_hashes(key, message)
        }
        if not rows:
            return
        insert = self._database.upsert(correspondent_hashes)
        upsert = insert.on_conflict_do_update(
            index_elements=["hash"],
            set_={"sent_at": insert.excluded.sent_at},
            where=_columns.sent_at < insert.excluded.sent_at,
        )
        with self._database.begin_transaction() as connection:
            state = _lock_state(connection)
            revision = state.revision + 1
            connection.execute(upsert, [row | {"revision": revision} for row in rows.values()])
            write_value(connection, _STATE_KEY, state._replace(revision=revision))

    def read_hashes(self, after_revision: int = 0) -> array[int]:
        """Return the hashes that were added after `after_revision`, in arbitrary order."""
        query = sql.select(_columns.hash).where(_columns.revision > after_revision)
        with self._database.connect() as connection:
            return array("q", connection.scalars(query.execution_options(yield_per=5000)))

    def delete_before(self, cutoff: float, *, is_message_id: bool, limit: int) -> int:
        """Delete up to `limit` rows that were last renewed before `cutoff`. Return their count."""
        is_expired = (_columns.is_message_id == is_message_id) & (_columns.sent_at < cutoff)
        expired_hashes = sql.select(_columns.hash).where(is_expired).limit(limit)
        with self._database.connect() as connection:
            if connection.scalar(expired_hashes.limit(1)) is None:
                return 0
        with self._database.begin_transaction() as connection:
            state = _lock_state(connection)
            delete = correspondent_hashes.delete().where(_columns.hash.in_(expired_hashes))
            write_value(connection, _STATE_KEY, state._replace(generation=state.generation + 1))
            return connection.execute(delete).rowcount


def _lock_state(connection: sql.Connection) -> CorrespondentState:
    """Serialize writers, so that revisions commit in ascending order and readers miss none."""
    connection.execute(key_values.select().where(key_values.c.name == _STATE_KEY).with_for_update())
    return CorrespondentState(*read_value(connection, _STATE_KEY))
