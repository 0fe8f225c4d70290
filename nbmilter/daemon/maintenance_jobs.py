"""Maintenance jobs: digests, retention, and deletion of stale temporary files."""

import asyncio
import logging
import time

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.daemon.job_result import JobResult
from nbmilter.quarantine.digest import (
    get_last_scheduled_time,
    get_missing_digest_settings,
    send_digests,
)
from nbmilter.quarantine.digest_summary import get_summary_time, send_summary
from nbmilter.quarantine.retention import delete_excess_copies, delete_expired_data
from nbmilter.storage import Store
from nbmilter.storage.quarantine.digests import FIRST_RETRY_SECONDS
from nbmilter.storage.report_queue import get_queue_directory
from nbmilter.training.feedback_paths import SET_ASIDE_DIRECTORY, get_feedback_directory
from nbmilter.util.files import STALE_TEMPORARY_FILE_SECONDS, remove_stale_temporary_files
from nbmilter.util.text import format_count

log = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = FIRST_RETRY_SECONDS
_INDEXING_INTERVAL_SECONDS = 1.0
_INDEXING_BACKLOG_DELAY_SECONDS = 0.02  # Lets other writers take SQLite's write lock.


def get_maintenance_delay() -> float:
    """Return the seconds until the next run, aligned so that a digest due at 08:00 is on time."""
    return MAINTENANCE_INTERVAL_SECONDS - time.time() % MAINTENANCE_INTERVAL_SECONDS + 1


class MaintenanceJobs:
    """Each public coroutine method is one run of a job in `scheduler.JOBS`."""

    def __init__(self, reloadable_settings: ReloadableSettings, store: Store) -> None:
        self._settings = reloadable_settings
        self._store = store
        # By recipient. An error outlasts the runs in which its retry is not yet due.
        self._digest_errors: dict[str, str] = {}
        self._digest_time: float | None = None
        self._summary_error: str | None = None
        self._summary_time: float | None = None
        settings = reloadable_settings.current
        if settings.digest.sender and (missing_keys := get_missing_digest_settings(settings)):
            log.warning("digests are off until %s is set", " and ".join(missing_keys))

    async def send_due_digests(self) -> JobResult:
        settings = self._settings.current
        digest_error = await self._send_recipient_digests(settings)
        # After the digests, because it includes the mail of those that failed.
        summary_error = await self._send_summary(settings)
        return JobResult(get_maintenance_delay(), digest_error or summary_error)

    async def _send_summary(self, settings: Settings) -> str | None:
        if not settings.digest.summary:
            return None
        scheduled_time = get_summary_time(settings, time.time())
        if scheduled_time != self._summary_time:
            self._summary_time, self._summary_error = scheduled_time, None
        if result := await send_summary(settings, self._store, scheduled_time):
            self._summary_error = result.error and f"summary not sent: {result.error}"
            if not result.error:
                log.info("sent the summary to <%s>", result.recipient)
        return self._summary_error

    async def _send_recipient_digests(self, settings: Settings) -> str | None:
        if get_missing_digest_settings(settings) or not settings.digest.times:
            return None
        scheduled_time = get_last_scheduled_time(settings.digest.times, time.time())
        if scheduled_time != self._digest_time:
            self._digest_time, self._digest_errors = scheduled_time, {}
        results = await send_digests(settings, self._store, scheduled_time)
        for result in results:
            if result.error:
                self._digest_errors[result.recipient] = result.error
            else:
                self._digest_errors.pop(result.recipient, None)
        if sent_count := sum(not result.error for result in results):
            log.info("sent %s", format_count(sent_count, "digest"))
        return self._format_digest_errors()

    async def enforce_retention(self) -> JobResult:
        await delete_expired_data(self._settings.current, self._store)
        return JobResult(get_maintenance_delay())

    async def index_journal(self) -> JobResult:
        has_backlog = await asyncio.to_thread(self._store.journal.index_queued_entries)
        await delete_excess_copies(self._settings.current, self._store)
        return JobResult(
            _INDEXING_BACKLOG_DELAY_SECONDS if has_backlog else _INDEXING_INTERVAL_SECONDS
        )

    async def clean_directories(self) -> JobResult:
        await delete_stale_temporary_files(self._settings.current, self._store)
        return JobResult(get_maintenance_delay())

    def _format_digest_errors(self) -> str | None:
        if not self._digest_errors:
            return None
        recipient, error = next(iter(self._digest_errors.items()))
        return f"{format_count(len(self._digest_errors), 'digest')} not sent; {recipient}: {error}"


async def delete_stale_temporary_files(settings: Settings, store: Store) -> None:
    """Delete only temporary files: a quarantine file with no row may be a message's only copy."""
    cutoff = await asyncio.to_thread(
        store.retention_clock.compute_cutoff, STALE_TEMPORARY_FILE_SECONDS
    )
    for directory in (
        settings.state_dir,
        settings.state_dir / "quarantine" / "tmp",
        get_queue_directory(settings.state_dir),
        get_feedback_directory(settings) / SET_ASIDE_DIRECTORY,
    ):
        await asyncio.to_thread(remove_stale_temporary_files, directory, cutoff)
