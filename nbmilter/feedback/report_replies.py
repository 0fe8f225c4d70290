"""The answer to a report: what was learned, and how the score changed."""

import re
from email.message import EmailMessage
from email.policy import SMTP, SMTPUTF8
from email.utils import formatdate, make_msgid

from msgspec import Struct

from nbmilter.storage.report_queue import ReportHeader
from nbmilter.storage.training.label_events import LabelEvent
from nbmilter.storage.training.submission import SubmissionOutcome
from nbmilter.util.text import sanitize_text

_MESSAGE_ID = re.compile(r"<?([!-;=?-~]{1,900})>?")
_MAX_SUBJECT_CHARACTERS = 120


class LearnedMessage(Struct):
    fingerprint: str
    subject: str
    outcome: SubmissionOutcome
    is_quarantined: bool


class PendingReply(Struct, kw_only=True):
    """The content of a `.reply` file."""

    header: ReportHeader
    submitter: str
    message_id: str  # Of the report.
    submitted_at: float
    messages: list[LearnedMessage]
    errors: list[str]  # Complete sentences.


def compose_reply(reply: PendingReply, events: list[LabelEvent | None]) -> bytes:
    """`events` has the new label event, if any, of each of `reply.messages`."""
    header = reply.header
    label_text = "spam" if header.labels == ["spam"] else "not spam"
    paragraphs = [
        _describe_message(message, event, label_text)
        for message, event in zip(reply.messages, events, strict=True)
    ]
    mail = EmailMessage()
    mail["From"] = f"Spam filter <{header.address}>"
    mail["To"] = header.sender
    mail["Subject"] = (
        f"Your report was received: {label_text}" if paragraphs else "Your report was not used"
    )
    mail["Date"] = formatdate(localtime=True)
    mail["Message-ID"] = make_msgid(domain=header.address.partition("@")[2])
    if match := _MESSAGE_ID.fullmatch(reply.message_id):
        mail["In-Reply-To"] = mail["References"] = f"<{match[1]}>"
    mail["Auto-Submitted"] = "auto-replied"  # RFC 3834.
    mail["X-Auto-Response-Suppress"] = "All"  # Exchange's equivalent.
    text = "\n\n".join([*paragraphs, *map(sanitize_text, reply.errors)])
    mail.set_content(f"{text}\n", cte="quoted-printable")
    return mail.as_bytes(policy=SMTP if header.sender.isascii() else SMTPUTF8)


def _describe_message(message: LearnedMessage, event: LabelEvent | None, label_text: str) -> str:
    if message.outcome == "digest":
        result = "This is a quarantine digest, which is never learned."
    elif event and event.state == "waiting":
        result = f"Recorded as {label_text}. It waits for the administrator's approval."
    elif event and event.state == "pending":
        result = f"Recorded as {label_text}. It will be learned shortly."
    elif message.outcome == "known":
        result = f"Already known as {label_text}."
    elif message.outcome == "relabelled":
        result = f"Learned as {label_text}, in place of the opposite."
    else:
        result = f"Learned as {label_text}."
    lines = [f'"{sanitize_text(message.subject, _MAX_SUBJECT_CHARACTERS)}"', result]
    if event and event.score_before is not None and event.score_after is not None:
        lines.append(
            f"Its score was {event.score_before:.1f}, and is now {event.score_after:.1f}, of 10."
        )
    if message.is_quarantined:
        lines.append("It is still in the quarantine.")
    return "\n".join(lines)
