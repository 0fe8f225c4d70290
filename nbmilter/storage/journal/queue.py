"""Batches of journal entries that are durable, but not yet indexed.

A worker stores each batch as one value. Search terms and statistics are left to the process that
moves the batch into the journal.
"""

import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.journal.records import QueuedEntry
from nbmilter.storage.schema import journal_queue

log = logging.getLogger(__name__)

_MAX_READ_BYTES = 2**20  # Or one batch, if that is larger.
_MAX_READ_BATCHES = 100
_columns = journal_queue.c
_decode_batch = msgspec.msgpack.Decoder(list[QueuedEntry]).decode


class QueueHead(NamedTuple):
    # The id and time of each batch. SQLite reuses ids, so an id alone does not identify one.
    keys: list[tuple[int, float]]
    entries: list[QueuedEntry]
    is_whole_queue: bool


class JournalQueue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def append_batch(self, entries: Sequence[QueuedEntry]) -> None:
        row = {"queued_at": time.time(), "entries": msgspec.msgpack.encode(entries)}
        with self._database.begin_transaction() as connection:
            connection.execute(journal_queue.insert(), row)

    def read_head(self) -> QueueHead:
        """Return the oldest batches, without removing them."""
        sizes = sql.select(_columns.id, sql.func.length(_columns.entries)).order_by(_columns.id)
        ids, total_bytes, keys, entries = [], 0, [], []
        with self._database.connect() as connection:
            candidates = connection.execute(sizes.limit(_MAX_READ_BATCHES + 1)).all()
            for batch_id, size in candidates[:_MAX_READ_BATCHES]:
                if total_bytes < _MAX_READ_BYTES:
                    ids.append(batch_id)
                    total_bytes += size
            query = journal_queue.select().where(_columns.id.in_(ids)).order_by(_columns.id)
            for row in connection.execute(query) if ids else ():
                keys.append((row.id, row.queued_at))
                try:
                    entries += _decode_batch(row.entries)
                except msgspec.DecodeError as error:
                    log.error("dropping the corrupt journal batch %d: %s", row.id, error)
        return QueueHead(keys, entries, len(ids) == len(candidates))

    def remove_head(self, connection: sql.Connection, head: QueueHead) -> bool:
        """Delete `head`. Return False if another process has removed any of its batches."""
        is_in_head = sql.tuple_(_columns.id, _columns.queued_at).in_(head.keys)
        result = connection.execute(journal_queue.delete().where(is_in_head))
        return result.rowcount == len(head.keys)
