"""Records outgoing mail and reply samples in the background. No message waits or fails for it."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import Sequence

from nbmilter import metrics
from nbmilter.config.root import Settings
from nbmilter.enums import Classification
from nbmilter.filtering.directions import Direction, DirectionResolver, Directions, extract_domain
from nbmilter.filtering.policy import Decision
from nbmilter.filtering.reply_samples import ReplySampler
from nbmilter.filtering.scan_result import Rule, ScanResult
from nbmilter.mail.correspondence import OutgoingMessage, is_written_by_sender
from nbmilter.mail.envelope import Envelope
from nbmilter.mail.parser import ParsedMessage
from nbmilter.storage import Store
from nbmilter.storage.database import StoreError

log = logging.getLogger(__name__)

MAX_PENDING_MESSAGES = 10_000  # Bounds memory in a database outage.
WRITE_INTERVAL_SECONDS = 0.2
RETRY_INTERVAL_SECONDS = 2.0
STOP_TIMEOUT_SECONDS = 5.0
_MAX_BATCH_RECIPIENTS = 500  # Keeps SQLite's write lock short.


class CorrespondentRecorder:
    def __init__(self, store: Store, resolver: DirectionResolver) -> None:
        self.reply_sampler = ReplySampler(store)
        self._store = store
        self._resolver = resolver
        self._tasks: set[asyncio.Task[None]] = set()
        self._pending: deque[OutgoingMessage] = deque()
        self._is_failing = False
        self._stop_event = threading.Event()
        # A daemon thread, so that a stalled query does not block the process's exit.
        self._thread = threading.Thread(target=self._run_write_loop, name="outgoing", daemon=True)

    def start(self) -> None:
        self._thread.start()

    async def stop(self) -> None:
        """Write the pending messages, for up to STOP_TIMEOUT_SECONDS per step."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=STOP_TIMEOUT_SECONDS)
        self._stop_event.set()
        await asyncio.to_thread(self._thread.join, STOP_TIMEOUT_SECONDS)

    def record_filtered(
        self, envelope: Envelope, result: ScanResult, decision: Decision, settings: Settings
    ) -> None:
        """Record a message that the pipeline has committed: outgoing mail, or a reply."""
        verdicts = result.recipient_verdicts.values()
        if reply := next((each for each in verdicts if each.rule is Rule.REPLY), None):
            metrics.CORRESPONDENT_MESSAGES.add("reply")
            if settings.correspondents.learn_replies and not reply.score:
                self.reply_sampler.add_reply(result.message, envelope.sender.address)
        elif any(verdict.rule is Rule.CORRESPONDENT for verdict in verdicts):
            metrics.CORRESPONDENT_MESSAGES.add("correspondent")
        deliveries = decision.deliveries
        if any(delivery.classification is not Classification.SPAM for delivery in deliveries):
            self.record_outgoing(envelope, result.message, result.directions, settings)

    def record_outgoing(
        self, envelope: Envelope, message: ParsedMessage, directions: Directions, settings: Settings
    ) -> None:
        """Record `message` if its client logged in, or for its recipients that are OUTGOING."""
        recipients = [
            recipient.address
            for recipient in envelope.recipients
            if envelope.client.login or directions.get(recipient) is Direction.OUTGOING
        ]
        if recipients and settings.correspondents.enabled:
            sender = envelope.sender.address
            task = asyncio.create_task(self._queue_message(message, sender, recipients, settings))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _queue_message(
        self, message: ParsedMessage, sender: str, recipients: Sequence[str], settings: Settings
    ) -> None:
        author = message.sender_address
        domains = {address: extract_domain(address) for address in (author, *recipients)}
        is_own = await self._resolver.match_own_domains(set(domains.values()) - {""}, settings)
        # Forwarded mail keeps its external author.
        if is_own.get(domains[author], False) is False or not is_written_by_sender(message, sender):
            metrics.OUTGOING_MESSAGES.add("skipped")
        elif len(self._pending) >= MAX_PENDING_MESSAGES:
            metrics.OUTGOING_MESSAGES.add("dropped")
        else:
            external = (each for each in recipients if not is_own.get(domains[each], True))
            self._pending.append(
                OutgoingMessage.from_message(message, sender, external, time.time())
            )

    def _run_write_loop(self) -> None:
        is_stopping = False
        while not is_stopping:
            delay = RETRY_INTERVAL_SECONDS if self._is_failing else WRITE_INTERVAL_SECONDS
            is_stopping = self._stop_event.wait(delay)
            try:
                while self._pending:
                    self._write_batch()
                self.reply_sampler.submit_due_samples()
            except Exception as error:
                metrics.ERRORS.add("correspondents")
                if not self._is_failing:
                    is_unexpected = not isinstance(error, StoreError | OSError)
                    log.error("recording correspondents failed: %s", error, exc_info=is_unexpected)
                self._is_failing = True
            else:
                self._is_failing = False

    def _write_batch(self) -> None:
        """After a storage error the batch stays queued. Any other would recur, so it is dropped."""
        batch, recipient_count = [], 0
        while self._pending and recipient_count < _MAX_BATCH_RECIPIENTS:
            batch.append(self._pending.popleft())
            recipient_count += len(batch[-1].recipients) or 1
        try:
            self._store.correspondents.record_messages(batch)
        except StoreError, OSError:
            self._pending.extendleft(batch)
            raise
        metrics.OUTGOING_MESSAGES.add("recorded", len(batch))
