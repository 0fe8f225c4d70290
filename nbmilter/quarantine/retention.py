"""Deletion of quarantined messages and journal data whose retention period has passed."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

from nbmilter.config.root import Settings
from nbmilter.storage import Store
from nbmilter.storage.journal.hourly_statistics import DAY
from nbmilter.storage.quarantine.trash import UNDO_PERIOD_SECONDS

# Small, because quarantine writes wait for SQLite's write lock while a batch holds it.
QUARANTINE_BATCH_SIZE = 20
JOURNAL_BATCH_SIZE = 500
COPY_BATCH_SIZE = 100
CORRESPONDENT_BATCH_SIZE = 5000
# The console's overview covers this period even if the journal does not. Hourly statistics
# contain no personal data.
MIN_STATISTICS_RETENTION_SECONDS = 31 * DAY
# SQLite's blocked writers poll for the lock, so it must be free most of the time.
_DELAY_PER_BATCH_SECOND = 3


async def delete_expired_data(settings: Settings, store: Store) -> None:
    """Delete expired quarantined messages, journal entries, correspondents and statistics."""

    async def compute_cutoff(max_age: float) -> float:
        return await asyncio.to_thread(store.retention_clock.compute_cutoff, max_age)

    quarantine, journal_max_age = settings.quarantine, settings.journal.max_age
    retention_period = quarantine.max_age or quarantine.keep_after_seen
    # `expire_messages` subtracts the retention period from `now` again.
    now = await compute_cutoff(retention_period) + retention_period
    await _delete_in_batches(
        lambda: store.review.expire_messages(quarantine, now, limit=QUARANTINE_BATCH_SIZE)
    )
    trash_cutoff = await compute_cutoff(UNDO_PERIOD_SECONDS)
    await _delete_in_batches(
        lambda: store.trash.purge_before(trash_cutoff, limit=QUARANTINE_BATCH_SIZE)
    )
    journal_cutoff = await compute_cutoff(journal_max_age)
    await _delete_in_batches(
        lambda: store.journal.delete_before(journal_cutoff, limit=JOURNAL_BATCH_SIZE)
    )
    copy_cutoff = await compute_cutoff(settings.journal.copy_max_age)
    await _delete_in_batches(
        lambda: store.journal.copies.delete_before(copy_cutoff, limit=COPY_BATCH_SIZE)
    )
    for is_message_id, max_age in (
        (False, settings.correspondents.max_age),
        (True, settings.correspondents.reply_max_age),
    ):
        cutoff = await compute_cutoff(max_age)
        # Rounded down, because each deletion makes the workers reload all hashes.
        cutoff -= cutoff % min(max_age / 100, DAY)
        await _delete_in_batches(
            partial(
                store.correspondents.delete_before,
                cutoff,
                is_message_id=is_message_id,
                limit=CORRESPONDENT_BATCH_SIZE,
            )
        )
    statistics_cutoff = await compute_cutoff(
        max(journal_max_age + DAY, MIN_STATISTICS_RETENTION_SECONDS)
    )
    await asyncio.to_thread(store.journal.hourly_statistics.delete_before, statistics_cutoff)


async def delete_excess_copies(settings: Settings, store: Store) -> None:
    """Delete the oldest copies of delivered mail, until the rest fit the settings."""
    max_bytes = 0 if settings.journal.copies == "none" else settings.journal.copy_max_size
    await _delete_in_batches(
        lambda: store.journal.copies.delete_excess(max_bytes, limit=COPY_BATCH_SIZE)
    )


async def _delete_in_batches(delete_batch: Callable[[], int]) -> None:
    """Call `delete_batch` until it returns a row count of 0."""
    while True:
        started_at = time.monotonic()
        if not await asyncio.to_thread(delete_batch):
            return
        await asyncio.sleep(_DELAY_PER_BATCH_SECOND * (time.monotonic() - started_at))
