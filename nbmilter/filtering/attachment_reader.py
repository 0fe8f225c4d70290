"""Extraction of attachment content in threads, so that other mail does not wait for a parser."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

from nbmilter.mail.attachments.content import AttachmentContent
from nbmilter.mail.attachments.detection import PendingAttachments
from nbmilter.mail.attachments.extraction import extract_content
from nbmilter.mail.attachments.parser_process import stop_idle_processes
from nbmilter.mail.parser import ParsedMessage

log = logging.getLogger(__name__)

THREAD_COUNT = 3  # Also the maximum number of parser processes of a worker.
TIMEOUT_SECONDS = 20.0  # Includes the time in the executor's queue.
# A parser process costs 20 MB and 0.2 s of CPU to start, so a message first waits for a busy one.
MAX_WAIT_SECONDS = 1.0
IDLE_TIMEOUT_SECONDS = 60.0


class AttachmentReader:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(THREAD_COUNT, "attachments")
        self._lock = threading.Lock()
        self._idle_timer: asyncio.TimerHandle | None = None

    async def load_content(self, message: ParsedMessage) -> None:
        """Set `message.attachment_content`, so that scanning `message` does not block."""
        pending, message.pending_attachments = message.pending_attachments, None
        if pending is None:
            return
        message.attachment_content = pending.known_content
        if not pending.documents:
            return
        future = asyncio.wrap_future(self._executor.submit(self._extract_content, pending))
        try:
            message.attachment_content = await asyncio.wait_for(future, TIMEOUT_SECONDS)
        except TimeoutError:
            log.warning("skipped attachments that were not parsed within %g s", TIMEOUT_SECONDS)
        except Exception:
            log.exception("skipped attachments after an internal error")
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = asyncio.get_running_loop().call_later(
            IDLE_TIMEOUT_SECONDS, self._executor.submit, stop_idle_processes
        )

    def _extract_content(self, pending: PendingAttachments) -> AttachmentContent:
        is_locked = self._lock.acquire(timeout=MAX_WAIT_SECONDS)
        try:
            return extract_content(pending)
        finally:
            if is_locked:
                self._lock.release()
