"""The quarantine's message count and storage use, which `quarantine.max_size` limits.

They are kept in one row, so that checking the limit does not sum the whole quarantine.
"""

import sqlalchemy as sql

from nbmilter.storage.schema import held_totals

# The storage of a message's row and search terms, apart from what grows with its envelope.
_MESSAGE_OVERHEAD_BYTES = 2048
# Each recipient is in the envelope's JSON, in the search terms, in a row of `held_recipients` and
# in their indexes. Together they take about this multiple of the JSON's length.
_ENVELOPE_FACTOR = 7
# A row with another id counts message content only, and is replaced by `recount_usage`.
_ROW_ID = 2

# Textual SQL, because SQLAlchemy would recompile an upsert for every message.
_SELECT_USAGE = sql.text("SELECT id, messages, bytes FROM held_totals")
_ADD_USAGE = sql.text(
    f"INSERT INTO held_totals (id, messages, bytes) VALUES ({_ROW_ID}, :messages, :bytes) "
    "ON CONFLICT (id) DO UPDATE SET messages = held_totals.messages + excluded.messages, "
    "bytes = held_totals.bytes + excluded.bytes RETURNING bytes"
)
_SUM_MESSAGES = sql.text(
    "SELECT count(*), coalesce(sum(size), 0), coalesce(sum(length(envelope)), 0) FROM held_messages"
)


def estimate_storage_bytes(content_size: int, envelope_length: int, message_count: int = 1) -> int:
    """`envelope_length` is that of the envelope's JSON, which is ASCII and never changes."""
    overhead = message_count * _MESSAGE_OVERHEAD_BYTES
    return content_size + _ENVELOPE_FACTOR * envelope_length + overhead


def read_usage(connection: sql.Connection) -> tuple[int, int] | None:
    """Return the message count and the bytes used, or None if `recount_usage` is needed."""
    rows = connection.execute(_SELECT_USAGE).all()
    if any(row.id != _ROW_ID for row in rows):
        return None
    return (rows[0].messages, rows[0].bytes) if rows else (0, 0)


def add_usage(connection: sql.Connection, message_count: int, byte_count: int) -> int:
    """Return the new number of bytes used. The row stays locked until the transaction ends."""
    result = connection.execute(_ADD_USAGE, {"messages": message_count, "bytes": byte_count})
    return int(result.scalar_one())


def recount_usage(connection: sql.Connection) -> tuple[int, int]:
    """Recompute the row from `held_messages`, and return the message count and the bytes used."""
    add_usage(connection, 0, 0)  # Concurrent writers then add their changes after this commit.
    message_count, content_size, envelope_length = map(int, connection.execute(_SUM_MESSAGES).one())
    byte_count = estimate_storage_bytes(content_size, envelope_length, message_count)
    connection.execute(held_totals.delete().where(held_totals.c.id != _ROW_ID))
    connection.execute(held_totals.update().values(messages=message_count, bytes=byte_count))
    return message_count, byte_count
