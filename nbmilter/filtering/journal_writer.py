"""Records each message's outcome: a metric immediately, a log line and a journal row in batches."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

from nbmilter import metrics
from nbmilter.storage import Store
from nbmilter.storage.database import StoreError
from nbmilter.storage.journal.records import JournalEntry, MessageCopy, QueuedEntry
from nbmilter.storage.search.terms import sanitize_searchable_text
from nbmilter.util.text import sanitize_text

log = logging.getLogger("nbmilter.mail")

MAX_PENDING_ROWS = 50_000  # Bounds memory in a database outage. Excess rows are only logged.
FLUSH_TIMEOUT_SECONDS = 5.0
MAX_PENDING_COPY_BYTES = 16 * 2**20  # Above it, rows are stored without their copies.
_BATCH_ROWS = 2000
_LOG_DELAY_SECONDS = 0.1
_LINES_PER_WRITE = 10  # Keeps a write to a pipe atomic, so workers' lines don't interleave.


class JournalWriter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unlogged_entries: list[QueuedEntry] = []
        self._pending_rows: list[QueuedEntry] = []
        self._pending_copy_bytes = 0
        self._is_failing = False
        self._executor = ThreadPoolExecutor(1, "journal")
        self._write_task: asyncio.Task[None] | None = None

    def record_entry(
        self, entry: JournalEntry, copy: MessageCopy | None = None, *, is_counted: bool = True
    ) -> None:
        """Queue `entry`. Its text fields may be unsanitized."""
        metrics.MESSAGES.add(entry.action)
        if not self._unlogged_entries:
            asyncio.get_running_loop().call_later(_LOG_DELAY_SECONDS, self._write_log)
        if copy and self._pending_copy_bytes < MAX_PENDING_COPY_BYTES:
            self._pending_copy_bytes += len(copy.compressed)
        else:
            copy = None
        self._unlogged_entries.append(QueuedEntry(entry, is_counted, copy))

    def _write_log(self) -> None:
        entries, self._unlogged_entries = self._unlogged_entries, []
        for item in entries:
            _sanitize_entry(item.entry)
        for batch in batched([item.entry for item in entries], _LINES_PER_WRITE, strict=False):
            log.info("\n".join(map(_format_log_line, batch)), extra={"journal_entries": batch})
        free_row_count = MAX_PENDING_ROWS - len(self._pending_rows)
        self._pending_rows += entries[:free_row_count]
        self._pending_copy_bytes -= _sum_copy_bytes(entries[free_row_count:])
        metrics.ERRORS.add("journal", len(entries[free_row_count:]))

    async def flush(self) -> None:
        """Write the pending rows in a thread. After a failure they stay queued for the next call.

        A write that times out continues in the background, since repeating it could duplicate rows.
        """
        self._write_log()
        if not self._pending_rows:
            return
        if self._write_task is None or self._write_task.done():
            self._write_task = asyncio.create_task(self._write_rows())
        await asyncio.wait([self._write_task], timeout=FLUSH_TIMEOUT_SECONDS)
        if not self._write_task.done():
            self._report_failure(f"the write timed out after {FLUSH_TIMEOUT_SECONDS:g} s")

    def _report_failure(self, cause: str) -> None:
        metrics.ERRORS.add("journal")
        if not self._is_failing:
            log.error("journal write failed, and will be retried: %s", cause)
        self._is_failing = True

    async def _write_rows(self) -> None:
        loop = asyncio.get_running_loop()
        while batch := self._pending_rows[:_BATCH_ROWS]:
            try:
                await loop.run_in_executor(
                    self._executor, self._store.journal.queue.append_batch, batch
                )
            except (StoreError, OSError) as error:
                self._report_failure(str(error))
                return
            except Exception:
                # It would fail again, and must neither block later rows nor stop the mail.
                metrics.ERRORS.add("journal", len(batch))
                log.exception("dropped %d journal rows after an internal error", len(batch))
            was_failing, self._is_failing = self._is_failing, False
            del self._pending_rows[: len(batch)]
            self._pending_copy_bytes -= _sum_copy_bytes(batch)
            if len(batch) < _BATCH_ROWS and not was_failing:
                return


def _sum_copy_bytes(items: list[QueuedEntry]) -> int:
    return sum([len(item.copy.compressed) for item in items if item.copy])


def _sanitize_entry(entry: JournalEntry) -> None:
    entry.reason = sanitize_text(entry.reason)
    entry.queue_id = sanitize_text(entry.queue_id, 40)
    entry.message_id = sanitize_text(entry.message_id)
    entry.client = sanitize_text(entry.client, 50)
    entry.sender = sanitize_text(entry.sender)
    entry.recipients = sanitize_text(entry.recipients, 50_000)
    entry.subject = sanitize_searchable_text(entry.subject)
    entry.from_address = sanitize_text(entry.from_address, 320)
    entry.from_name = sanitize_searchable_text(entry.from_name, 200)


def _format_log_line(entry: JournalEntry) -> str:
    return (
        f"action={entry.action} score={'-' if entry.score is None else entry.score} "
        f"queue_id={entry.queue_id or '-'} quarantine_id={entry.quarantine_id or '-'} "
        f"client={entry.client or '-'} from={entry.sender!r} to={entry.recipients[:500]!r} "
        f"message_id={entry.message_id!r} reason={entry.reason!r}"
    )
