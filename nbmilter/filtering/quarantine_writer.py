"""Quarantine writes from the event loop: each has a timeout, and a failed one is rolled back.

A thread that is blocked in the database can't be interrupted, and a COMMIT that was sent can't be
recalled. So a write that times out is cancelled, which aborts it unless it has reached its commit,
and its id is queued for deletion, which covers the case that it has.
"""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from tenacity import RetryCallState, Retrying, wait_fixed

from nbmilter.mail.envelope import Envelope
from nbmilter.mail.parser import ParsedMessage
from nbmilter.mail.spool import Content
from nbmilter.storage import Store
from nbmilter.storage.database import StoreError
from nbmilter.storage.quarantine.pending_write import PendingWrite
from nbmilter.util.files import create_private_directory, create_private_file

log = logging.getLogger(__name__)

# Includes the time spent waiting for a thread, so it holds for any number of concurrent writes.
WRITE_TIMEOUT_SECONDS = 7.0
# Used once a write has timed out, so that waiting spam does not occupy Postfix's smtpd processes.
STALLED_TIMEOUT_SECONDS = 1.0
# A large message may exceed its timeout while its chunks are stored at most this far apart.
PROGRESS_TIMEOUT_SECONDS = 2.0
ROLLBACK_TIMEOUT_SECONDS = 2.0
_RETRY_INTERVAL_SECONDS = 0.5


class QuarantineWriter:
    def __init__(self, store: Store) -> None:
        self._quarantine = store.quarantine
        self._executor = ThreadPoolExecutor(4, "quarantine-write")
        self._is_stalled = False
        # An empty file for each queued rollback, so that it survives a restart.
        self._marker_directory = store.database.state_dir / "rollbacks"
        self._rollbacks: SimpleQueue[tuple[str, Future[None]]] = SimpleQueue()
        self._rollback_thread: threading.Thread | None = None
        for marker in self._marker_directory.glob("*.*"):
            self._queue_rollback(marker.name)

    async def write_message(
        self,
        content: Content,
        message: ParsedMessage,
        envelope: Envelope,
        *,
        listener: str,
        score: float,
        reason: str,
        max_bytes: int,
    ) -> str:
        """Store the message durably and return its id. If this raises, nothing stays stored.

        Raises QuarantineFull, OSError, or StoreError, which includes a timeout.
        """
        pending = PendingWrite()
        add_message = partial(
            self._quarantine.add_message, content, message, envelope, pending=pending
        )
        future = self._executor.submit(
            add_message, listener=listener, score=score, reason=reason, max_bytes=max_bytes
        )
        result = asyncio.wrap_future(future)
        try:
            await self._wait_for_write(result, pending)
            return result.result()
        except BaseException:
            pending.is_cancelled = True
            is_running = not future.cancel() and not future.done()
            result.cancel()
            if is_running or pending.may_be_committed:
                self._start_rollback(pending.quarantine_id)
            raise

    async def roll_back(self, quarantine_id: str) -> None:
        """Delete a message whose sender gets no 250. After a timeout, that goes on in a thread."""
        deletion = asyncio.wrap_future(self._start_rollback(quarantine_id))
        await asyncio.wait([deletion], timeout=ROLLBACK_TIMEOUT_SECONDS)

    async def _wait_for_write(self, result: asyncio.Future[str], pending: PendingWrite) -> None:
        timeout = STALLED_TIMEOUT_SECONDS if self._is_stalled else WRITE_TIMEOUT_SECONDS
        remaining = timeout
        while remaining > 0:
            await asyncio.wait([result], timeout=remaining)
            if result.done():
                self._is_stalled = self._is_stalled and result.exception() is not None
                return
            remaining = pending.last_progress_time + PROGRESS_TIMEOUT_SECONDS - time.monotonic()
        self._is_stalled = True
        raise StoreError(f"the quarantine write timed out after {timeout:g} s")

    def _start_rollback(self, quarantine_id: str) -> Future[None]:
        with suppress(OSError):  # On a full disk, the rollback is queued in memory only.
            create_private_directory(self._marker_directory)
            create_private_file(self._marker_directory / quarantine_id)
        return self._queue_rollback(quarantine_id)

    def _queue_rollback(self, quarantine_id: str) -> Future[None]:
        deletion: Future[None] = Future()
        self._rollbacks.put((quarantine_id, deletion))
        if self._rollback_thread is None:
            self._rollback_thread = threading.Thread(
                target=self._run_rollbacks, name="quarantine-rollback", daemon=True
            )
            self._rollback_thread.start()
        return deletion

    def _run_rollbacks(self) -> None:
        while True:
            quarantine_id, deletion = self._rollbacks.get()
            self._delete_with_retries(quarantine_id)
            self._is_stalled = False
            deletion.set_result(None)

    def _delete_with_retries(self, quarantine_id: str) -> None:
        def log_first_failure(state: RetryCallState) -> None:
            if state.attempt_number == 1 and state.outcome:
                error = state.outcome.exception()
                log.warning("rollback of %s failed, and is retried: %s", quarantine_id, error)

        for attempt in Retrying(wait=wait_fixed(_RETRY_INTERVAL_SECONDS), after=log_first_failure):
            with attempt:
                self._quarantine.roll_back(quarantine_id)
                (self._marker_directory / quarantine_id).unlink(missing_ok=True)
