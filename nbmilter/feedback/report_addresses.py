"""Learns the queued mail to the report addresses, and answers it."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.root import Settings
from nbmilter.delivery.reinjection import send_generated_message
from nbmilter.delivery.smtp_client import EnvelopeRefusedError, MessageRefusedError
from nbmilter.errors import InvalidInputError, UserError
from nbmilter.feedback.inline_forwards import OriginalFinder, OriginalMessage
from nbmilter.feedback.report_replies import LearnedMessage, PendingReply, compose_reply
from nbmilter.feedback.stable_files import MAX_FILE_BYTES
from nbmilter.mail.correspondence import is_automatic, is_written_by_sender
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.mailboxes.detection import (
    NoAttachedMessageError,
    extract_forwarded_messages,
    get_non_mail_reason,
)
from nbmilter.mailboxes.reader import RawMessage
from nbmilter.storage import Store
from nbmilter.storage.model_file import get_reloadable_model
from nbmilter.storage.report_queue import (
    REPLY_SUFFIX,
    REPORT_SUFFIX,
    ReportHeader,
    list_queue_files,
    read_report,
)
from nbmilter.storage.training.label_events import LabelEvent
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.service import FEEDBACK_PRINCIPAL, TrainingService
from nbmilter.util.files import write_durably
from nbmilter.util.text import sanitize_text

log = logging.getLogger(__name__)

SOURCE = "report"
MAX_MESSAGES_PER_REPORT = 200
REFIT_TIMEOUT_SECONDS = 60  # How long a reply waits for the new score.
RETRY_DELAY_SECONDS = 15
_ATTACH_HINT = "Please forward the message as an attachment (Ctrl+Alt+F in classic Outlook)."


class ReportProcessor:
    """A file is removed only after its step has succeeded. One that fails blocks no other."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._failures: dict[Path, tuple[str, float]] = {}  # The error, and the retry time.

    @property
    def error(self) -> str | None:
        return next((text for path, (text, _) in self._failures.items() if path.exists()), None)

    def learn_reports(self, settings: Settings) -> bool:
        """Submit the samples of all queued reports. Blocks. Returns whether there were any."""
        paths = self._list_due_files(settings, REPORT_SUFFIX)
        for path in paths:
            with self._retry_on_error(path):
                self._learn_report(settings, path)
        return bool(paths)

    async def send_replies(self, settings: Settings) -> None:
        for path in await asyncio.to_thread(self._list_due_files, settings, REPLY_SUFFIX):
            with self._retry_on_error(path):
                reply = msgspec.json.decode(path.read_bytes(), type=PendingReply)
                events = await asyncio.to_thread(self._find_events, reply)
                is_overdue = time.time() - reply.submitted_at > REFIT_TIMEOUT_SECONDS
                if is_overdue or not await asyncio.to_thread(_is_refit_pending, settings, events):
                    await self._send_reply(settings, reply, events)
                    path.unlink()

    def _list_due_files(self, settings: Settings, suffix: str) -> list[Path]:
        return [
            path
            for path in list_queue_files(settings.state_dir, suffix)
            if path not in self._failures or self._failures[path][1] <= time.monotonic()
        ]

    @contextmanager
    def _retry_on_error(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if path not in self._failures and not isinstance(error, UserError | OSError):
                log.exception("unexpected error for %s", path)
            self._failures[path] = f"{path}: {error}", time.monotonic() + RETRY_DELAY_SECONDS
        else:
            self._failures.pop(path, None)

    def _learn_report(self, settings: Settings, path: Path) -> None:
        header, content = read_report(path)
        report = parse_message(content)
        user_name = header.login or header.sender
        mailbox = load_alias_resolver(settings).resolve_user_name(user_name, [header.sender])
        reply = PendingReply(
            header=header,
            submitter=mailbox or user_name,
            message_id=sanitize_text(report.message_id),
            submitted_at=time.time(),
            messages=[],
            errors=[],
        )
        try:
            _check_report(header, report)
            originals = self._extract_originals(settings, content, report, mailbox, reply.errors)
        except InvalidInputError as error:
            originals = []
            reply.errors.append(f"Nothing was learned: {error}.")
        service = TrainingService(settings, self._store, FEEDBACK_PRINCIPAL)
        for original in originals:
            sample = TrainingSample.from_content(
                original.content,
                header.labels[0],
                reply.submitter,
                check_results=original.check_results,
            )
            (outcome,) = service.submit_samples([sample], source=SOURCE)
            subject = sanitize_text(sample.message.subject)
            reply.messages.append(
                LearnedMessage(sample.fingerprint, subject, outcome, original.is_quarantined)
            )
        reply.errors = list(map(sanitize_text, reply.errors))
        summary = " ".join([f"{len(originals)} submitted.", *reply.errors[:1]])
        log.info("report from <%s> to <%s>: %s", reply.submitter, header.address, summary)
        # A sender outside the site's domains is "", which counts as automatic.
        if settings.report_addresses.reply and not is_automatic(report, header.sender):
            write_durably(path.with_suffix(REPLY_SUFFIX), [msgspec.json.encode(reply)])
        path.unlink()

    def _extract_originals(
        self,
        settings: Settings,
        content: bytes,
        report: ParsedMessage,
        mailbox: str,
        errors: list[str],
    ) -> list[OriginalMessage]:
        """Append a sentence to `errors` for each message that is unusable or was not found."""
        try:
            attached = extract_forwarded_messages(RawMessage("the report", content), MAX_FILE_BYTES)
        except NoAttachedMessageError:
            finder = OriginalFinder(settings, self._store, mailbox)
            if mailbox and (original := finder.find_original(report)):
                return [original]
            errors.append(f"The filter has no copy of the original message. {_ATTACH_HINT}")
            return []
        if len(attached) > MAX_MESSAGES_PER_REPORT:
            raise InvalidInputError(
                f"a report may have {MAX_MESSAGES_PER_REPORT} messages, not {len(attached):,}"
            )
        originals = []
        for message in attached:
            if reason := get_non_mail_reason(message):
                errors.append(f"Not learned: {reason}.")
            else:
                originals.append(OriginalMessage(message.content))
        return originals

    def _find_events(self, reply: PendingReply) -> list[LabelEvent | None]:
        event_lists = (
            self._store.samples.list_events(
                fingerprint=message.fingerprint,
                submitter=reply.submitter,
                since=reply.submitted_at,
                label=reply.header.labels[0],
                limit=1,
            )
            for message in reply.messages
        )
        return [events[0] if events else None for events in event_lists]

    async def _send_reply(
        self, settings: Settings, reply: PendingReply, events: list[LabelEvent | None]
    ) -> None:
        recipient, content = reply.header.sender, compose_reply(reply, events)
        try:
            # With the null sender, the reply can cause no bounce or auto-reply.
            await send_generated_message(settings, self._store, "", recipient, content)
        except (EnvelopeRefusedError, MessageRefusedError) as error:
            if error.reply.code < 500:
                raise
            log.warning("could not answer the report of <%s>: %s", recipient, error)


def _check_report(header: ReportHeader, report: ParsedMessage) -> None:
    """Raise InvalidInputError unless the message is a user's forward with one label."""
    if len(header.labels) > 1:
        raise InvalidInputError("it was sent to the addresses for both spam and not spam")
    sender = header.sender or header.login
    if is_automatic(report, sender):
        # A reporting add-in may mark its mail so. A bounce or an auto-reply is never a report.
        is_generated = "auto-generated" in report.headers.get("auto-submitted", [""])[0].lower()
        is_bounce = "multipart/report" in report.headers.get("content-type", [""])[0].lower()
        if is_bounce or not is_generated:
            raise InvalidInputError("it is a bounce or an automatic reply")
    elif not is_written_by_sender(report, sender):
        raise InvalidInputError("it was redirected. Please forward it as an attachment")


def _is_refit_pending(settings: Settings, events: list[LabelEvent | None]) -> bool:
    is_ready = get_reloadable_model(settings.model_path).get_model().is_ready
    return any(
        event.state == "pending"
        or (is_ready and event.state == "accepted" and event.score_after is None)
        for event in filter(None, events)
    )
