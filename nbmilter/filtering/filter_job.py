"""Runs the scan and decide steps for one message, and applies the decision.

A listener drives one `FilterJob` per message, and is never called back:

    job = pipeline.create_job(envelope, profile)
    spool = job.create_spool()  # The listener writes the content to it.
    try:
        for delivery in await job.prepare(spool):
            job.record_reply(delivery, await send(job.content, delivery))
        return await job.commit()
    except Exception as error:
        return await job.roll_back(error)
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from nbmilter import metrics
from nbmilter.config.root import Settings
from nbmilter.enums import SCORED_ACTIONS, Action
from nbmilter.filtering import report_intake
from nbmilter.filtering.access_lists import DNS_FAILURE_RESTRICTION
from nbmilter.filtering.alias_lookups import query_recipient_aliases
from nbmilter.filtering.directions import Directions
from nbmilter.filtering.error_guard import ErrorGuard
from nbmilter.filtering.failures import TransactionAbortedError, report_failure
from nbmilter.filtering.headers import add_check_headers
from nbmilter.filtering.journal_entries import build_disposition_entry, build_message_copy
from nbmilter.filtering.message_checks import MessageChecks
from nbmilter.filtering.policy import (
    Decision,
    Delivery,
    Disposition,
    decide_actions,
    get_size_limit,
)
from nbmilter.filtering.probes import report_probe_message
from nbmilter.filtering.scan_result import Rule, ScanResult
from nbmilter.filtering.scanner import Scanner
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.header_rewriting import Header
from nbmilter.mail.inferred_envelope import has_unknown_client
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.mail.signed_results import restore_results
from nbmilter.mail.spool import MAX_BYTES_IN_MEMORY, Content, Spool, release_pages
from nbmilter.protocol import smtp_replies as replies
from nbmilter.protocol.smtp_replies import Reply
from nbmilter.storage.quarantine.messages import QuarantineFullError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.filtering.pipeline import Pipeline

log = logging.getLogger(__name__)

OVER_SIZE_LIMIT_REASON = "over the size limit"
_NOT_SCANNED = ScanResult(parse_message(b""), 0.0, Rule.NOT_SCORED)
_NO_DECISION = Decision()


class ListenerProfile(Struct, frozen=True):
    """The properties of a listener that affect filtering."""

    name: str  # Stored with a quarantined message. It selects the reinjection route.
    may_refuse: bool = True  # False after the queue, where a refusal would cause a bounce.
    max_bytes: int | None = None  # A size limit in addition to `limits.message_size`.

    def get_size_limit(self, settings: Settings) -> int | None:
        limits = self.max_bytes, get_size_limit(settings, may_refuse=self.may_refuse)
        return min(filter(None, limits), default=None)


class FilterJob:
    """The state of one message, from MAIL FROM to the reply to its content.

    The reply is 250 only once Postfix or the quarantine has the message for every recipient.
    """

    def __init__(
        self, pipeline: Pipeline, scanner: Scanner, envelope: Envelope, listener: ListenerProfile
    ) -> None:
        self.settings = scanner.settings
        self.envelope = envelope
        self.listener = listener
        self.size_limit = listener.get_size_limit(scanner.settings)
        self.content: Content = b""  # Set by `prepare`.
        self._pipeline = pipeline
        self.scanner = scanner
        self._scan_result = _NOT_SCANNED
        self._decision = _NO_DECISION
        self._quarantine_ids: list[str] = []  # In the order of `Decision.quarantines`.
        self._report: Disposition | None = None  # Set once a report is stored.
        self._incoming_queue_id = ""
        self._start_time = 0.0
        self._is_counted = False  # Whether a journal entry counts this message in the statistics.
        self._reply = replies.ACCEPTED
        self._refusals: list[tuple[Delivery, Reply]] = []
        self.authserv_id = self.settings.authserv_id  # Incoming results with it are removed.
        self._checks: MessageChecks | None = None
        is_checkable = not envelope.client.login and not has_unknown_client(envelope)
        if pipeline.checkers and self.settings.checks.enabled and is_checkable:
            with ErrorGuard("the sender checks"):
                checker = pipeline.checkers.get_checker(self.settings.checks)
                sites = pipeline.direction_resolver
                self._checks = MessageChecks(checker, sites, self.settings, envelope)

    def start_checks(self) -> None:
        """Call after adding a recipient, so that DNS look-ups overlap the transfer."""
        if self._checks:
            with ErrorGuard("the early DNS queries"):
                self._checks.start_if_inbound()

    def start_header_checks(self, spool: Spool) -> None:
        """Call once, when `spool` has the whole header."""
        if self._checks and spool.size <= MAX_BYTES_IN_MEMORY:
            with ErrorGuard("the early DNS queries"):
                self._checks.set_header(spool.get_content())

    def close(self) -> None:
        """End the look-ups of an aborted transaction."""
        if self._checks:
            self._checks.close()

    def create_spool(self) -> Spool:
        return Spool(self.settings.state_dir, self.size_limit)

    async def prepare(self, spool: Spool) -> Sequence[Delivery]:
        """Close `spool`, scan, decide and quarantine. Return the deliveries to make, in order."""
        envelope, content = self.envelope, self._read_spool(spool)
        if not envelope.sender.address and report_probe_message(content, self.scanner):
            return ()
        recipients, may_reject = envelope.recipients, self.listener.may_refuse
        if report_recipients := report_intake.select_report_recipients(envelope, self.settings):
            recipients = [each for each in recipients if each not in report_recipients]
            await self._store_report(report_recipients, may_refuse=may_reject and not recipients)
            if self._report and not recipients:
                self.close()
                return ()
            may_reject = False
        resolver = self._pipeline.direction_resolver
        directions = await resolver.resolve_directions(envelope, self.settings)
        scan_result = await self.scan_content(content, directions)
        decision = decide_actions(scan_result, recipients, self.scanner, may_reject=may_reject)
        if decision.quarantines:
            try:
                for disposition in decision.quarantines:
                    self._quarantine_ids.append(await self._write_to_quarantine(disposition))
            except QuarantineFullError:
                await self._roll_back_quarantines()
                metrics.NOT_QUARANTINED.add("quarantine_full")
                decision = decide_actions(
                    scan_result, recipients, self.scanner, is_quarantine_full=True
                )
        elif scan_result.quarantine_restriction and decision.note and not decision.is_shadow:
            is_dns_failure = scan_result.quarantine_restriction == DNS_FAILURE_RESTRICTION
            metrics.NOT_QUARANTINED.add("dns_failure" if is_dns_failure else "few_lessons")
        if report_recipients and not self._report:
            disposition = Disposition(
                report_recipients, Action.QUARANTINE, None, report_intake.UNAUTHORIZED_REASON
            )
            self._quarantine_ids.append(await self._quarantine_or_defer(disposition))
            decision = replace(decision, quarantines=[*decision.quarantines, disposition])
        if envelope.check_results:
            with ErrorGuard("the headers with the check results"):
                decision = self._add_check_headers(decision)
        self._decision = decision
        return decision.deliveries

    async def store_report_only(self, spool: Spool) -> Reply:
        """Store a report and return the reply, for a listener that filters no mail."""
        try:
            self._read_spool(spool)
            recipients = report_intake.select_report_recipients(self.envelope, self.settings)
            await self._store_report(recipients, may_refuse=True)
            return await self.commit()
        except Exception as error:
            return await self.roll_back(error)

    async def scan_content(self, content: Content, directions: Directions) -> ScanResult:
        """Run the scan step, with the I/O that it needs. Nothing is stored."""
        self.content, envelope = content, self.envelope
        if self.scanner.snapshot.aliases.has_unlisted_tables:
            with ErrorGuard("the alias queries"):
                await query_recipient_aliases(self.scanner, envelope)
        message = await self.run_scan_step(self._parse_content)
        if self._checks:
            links = message.links if message else ()
            envelope.check_results = await self._checks.finish(content, directions, links)
        if message and self._checks and self._checks.is_local_origin(message):
            envelope.check_results = None
        if message and has_unknown_client(envelope):
            restore_results(message, self.scanner.snapshot.results_key.value)
            envelope.check_results = message.check_results
        if message and message.pending_attachments and self.scanner.is_scored(envelope, directions):
            await self._pipeline.attachment_reader.load_content(message)
        scan_result = await self.run_scan_step(lambda: self._scan_content(message, directions))
        self._scan_result = scan_result
        if scan_result.rule is Rule.BAYES:
            metrics.SCORES.observe(scan_result.score)
        return scan_result

    def get_subject_tag(self, delivery: Delivery) -> str:
        return (delivery.action is Action.FLAG and self.settings.subject_tag) or ""

    def record_reply(self, delivery: Delivery, reply: Reply) -> None:
        """Record Postfix's `reply` to `delivery`. Raises if no further delivery may be made.

        A temporary failure defers the message, so its retry repeats the earlier deliveries.
        """
        if reply.ok:
            self._reply = reply
            self.envelope.queue_id = self._incoming_queue_id or reply.queue_id
            self.record_disposition(delivery)
        elif reply.code < 500 or len(self._decision.deliveries) == 1:
            raise TransactionAbortedError(reply)
        else:
            self._refusals.append((delivery, reply))

    async def commit(self) -> Reply:
        """Journal the recipients that got no delivery, and return the reply for the sender."""
        decision = self._decision
        if self._refusals:
            await self._quarantine_refused_deliveries()
        if self._report:
            self.record_disposition(self._report)
        for index, disposition in enumerate(decision.quarantines):
            self.record_disposition(disposition, self._quarantine_ids[index])
        for disposition in decision.rejections:
            self.record_disposition(disposition)
            self._reply = replies.SPAM
        result = self._scan_result
        if result.directions or result.recipient_verdicts or self.envelope.client.login:
            recorder = self._pipeline.correspondent_recorder
            with ErrorGuard("recording correspondents"):
                recorder.record_filtered(self.envelope, result, decision, self.settings)
        metrics.LATENCY.observe(time.perf_counter() - self._start_time)
        return self._reply

    async def roll_back(self, error: Exception) -> Reply:
        """Return the reply for `error`. The sender keeps the message, so undo its quarantining."""
        reply, reason = report_failure(error)
        await self._roll_back_quarantines()
        self.record_failure(reply, reason)
        metrics.LATENCY.observe(time.perf_counter() - self._start_time)
        return reply

    def record_failure(self, reply: Reply, reason: str) -> None:
        """Journal that the sender got the error `reply`, which may be before `prepare`."""
        action = Action.DEFER if reply.code < 500 else Action.REFUSE
        self.record_disposition(Disposition(self.envelope.recipients, action, None, reason))

    def add_check_headers(self, headers: tuple[Header, ...]) -> tuple[Header, ...]:
        return add_check_headers(
            headers,
            self._scan_result.message,
            self.authserv_id,
            self.scanner.snapshot.results_key.value,
            is_shadow=self.settings.mode == "shadow",
        )

    def _read_spool(self, spool: Spool) -> Content:
        self._start_time = time.perf_counter()
        self._incoming_queue_id = self.envelope.queue_id
        try:
            if spool.is_over_limit:
                raise TransactionAbortedError(replies.TOO_LARGE, OVER_SIZE_LIMIT_REASON)
            self.content = spool.get_content()
        finally:
            spool.close()
        return self.content

    async def _store_report(self, recipients: list[EnvelopeAddress], *, may_refuse: bool) -> None:
        """Set `_report` if the client is authorized. Otherwise raise if `may_refuse`."""
        if message := await self.run_scan_step(self._parse_content):
            self._scan_result = replace(_NOT_SCANNED, message=message)  # For the journal.
        resolver = self._pipeline.direction_resolver
        match await report_intake.accept_report(
            self.envelope, self.content, self.settings, resolver
        ):
            case report_intake.IntakeResult.STORED:
                reason = report_intake.STORED_REASON
                self._report = Disposition(recipients, Action.REPORT, None, reason)
            case report_intake.IntakeResult.UNKNOWN_SITE:
                reason = report_intake.UNKNOWN_SITE_REASON
                raise TransactionAbortedError(replies.LOCAL_ERROR, reason)
            case report_intake.IntakeResult.UNAUTHORIZED if may_refuse:
                reason = report_intake.UNAUTHORIZED_REASON
                raise TransactionAbortedError(report_intake.UNAUTHORIZED_REPLY, reason)

    def _add_check_headers(self, decision: Decision) -> Decision:
        deliveries = [
            replace(each, headers=self.add_check_headers(each.headers))
            for each in decision.deliveries
        ]
        return replace(decision, deliveries=deliveries)

    async def run_scan_step[Result](self, step: Callable[[], Result]) -> Result:
        """Call `step`, in a thread if the message is large."""
        if isinstance(self.content, bytes):
            return step()
        executor = self._pipeline.large_message_executor
        return await asyncio.get_running_loop().run_in_executor(executor, step)

    def _parse_content(self) -> ParsedMessage | None:
        try:
            return parse_message(self.content)
        except Exception:
            return None  # `_scan_content` parses again, and reports the error.
        finally:
            release_pages(self.content)

    def _scan_content(self, message: ParsedMessage | None, directions: Directions) -> ScanResult:
        try:
            site = self._pipeline.direction_resolver.get_site_profile(self.settings)
            return self.scanner.scan(
                self.envelope, self.content, message=message, directions=directions, site=site
            )
        except Exception:
            # A retry would fail in the same way, so the message is delivered unscored.
            metrics.ERRORS.add("scoring")
            log.exception("delivering a message unscored after an internal error")
            message = message or _NOT_SCANNED.message
            reason = "not scored: internal error"
            return ScanResult(message, 0.0, Rule.NOT_SCORED, reason, directions=directions)
        finally:
            release_pages(self.content)

    async def _roll_back_quarantines(self) -> None:
        while self._quarantine_ids:
            await self._pipeline.quarantine_writer.roll_back(self._quarantine_ids.pop())

    async def _quarantine_refused_deliveries(self) -> None:
        refusals = self._refusals
        if len(refusals) == len(self._decision.deliveries) and self.listener.may_refuse:
            raise TransactionAbortedError(refusals[-1][1])  # No copy was delivered.
        # A 5xx would bounce the delivered copies too, and a 4xx would repeat them on every retry.
        recipients = [recipient for delivery, _ in refusals for recipient in delivery.recipients]
        reason = f"Postfix refused this copy: {refusals[0][1]}"
        disposition = Disposition(
            recipients, Action.QUARANTINE, None, reason, refusals[0][0].verdict
        )
        self.record_disposition(disposition, await self._quarantine_or_defer(disposition))

    async def _quarantine_or_defer(self, disposition: Disposition) -> str:
        try:
            return await self._write_to_quarantine(disposition)
        except QuarantineFullError:
            raise TransactionAbortedError(replies.STORAGE_ERROR) from None

    async def _write_to_quarantine(self, disposition: Disposition) -> str:
        """Store the message for the recipients of `disposition`, and return its quarantine ID."""
        return await self._pipeline.quarantine_writer.write_message(
            self.content,
            self._scan_result.message,
            replace(self.envelope, recipients=disposition.recipients),
            listener=self.listener.name,
            score=self._scan_result.apply_verdict(disposition.verdict).score,
            reason=sanitize_text(disposition.reason),
            max_bytes=self.settings.quarantine.max_size,
        )

    def record_disposition(self, disposition: Disposition, quarantine_id: str = "") -> None:
        scan_result = self._scan_result.apply_verdict(disposition.verdict)
        entry = build_disposition_entry(
            self.envelope,
            scan_result,
            disposition,
            quarantine_id,
            self.scanner.model,
            compare_filters=self._decision.is_shadow,
        )
        copy = None
        with ErrorGuard("the journal's copy"):
            copy = build_message_copy(
                self.settings.journal, self.envelope, self.content, scan_result, disposition
            )
        is_counted = True
        if disposition.action in SCORED_ACTIONS:
            # A message counts once, under its strictest action. Flagged copies are delivered first.
            is_counted = not self._is_counted and bool(
                quarantine_id or not self._decision.quarantines
            )
            self._is_counted |= is_counted
        self._pipeline.journal_writer.record_entry(entry, copy, is_counted=is_counted)
