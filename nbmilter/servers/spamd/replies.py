"""Builds the verdict and the body of the reply to a scan request."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from nbmilter.enums import Action, Classification
from nbmilter.filtering.headers import build_spam_headers
from nbmilter.filtering.policy import Delivery, format_reason
from nbmilter.filtering.scan_requests import ScanReport
from nbmilter.mail.header_rewriting import rewrite_headers
from nbmilter.mail.spool import Content

_MAX_SCORE = 10.0
# Where spamc splits the original message, to append its body to a HEADERS reply.
_BODY_SEPARATOR = re.compile(rb"\r\n\r\n|\n\n")


class Verdict(NamedTuple):
    is_spam: bool
    score: float
    threshold: float


def build_verdict(report: ScanReport) -> Verdict:
    """Exim compares the score with the threshold, so a rule's action moves the score across it."""
    threshold = max(0.1, round(report.thresholds.spam or _MAX_SCORE, 1))
    if report.job.settings.mode == "shadow":
        return Verdict(False, 0.0, threshold)
    if report.level.classification is Classification.SPAM:
        return Verdict(True, max(report.result.score, threshold), threshold)
    return Verdict(False, min(report.result.score, threshold - 0.1), threshold)


def build_delivery(report: ScanReport) -> Delivery:
    """Return the edits for PROCESS. The client has the message, so spam can only be flagged."""
    result, classification = report.result, report.level.classification
    is_shadow = report.job.settings.mode == "shadow"
    is_flagged = classification is Classification.SPAM and not is_shadow
    headers = build_spam_headers(
        result.score,
        result.rule,
        classification,
        report.thresholds.spam,
        is_shadow=is_shadow,
        test_names=result.tests,
    )
    return Delivery(
        report.job.envelope.recipients,
        Action.FLAG if is_flagged else Action.DELIVER,
        classification,
        f"{format_reason(result, report.level)}; reported to a spamd client",
        result.verdict,
        headers,
        strip_headers=not is_shadow,
    )


def format_report(report: ScanReport) -> bytes:
    """Exim copies this into a header, so it has no text from the message or the access lists."""
    result = report.result
    action = "deliver" if report.job.settings.mode == "shadow" else report.level.action
    lines = [
        f"nbmilter: score={result.score:.1f} verdict={report.level.classification} action={action}",
        f"tests={','.join(result.tests)}",
        *(f"{points:+5.1f} {name}" for name, points, _ in result.adjustments),
    ]
    return "".join([f"{line}\n" for line in lines]).encode("ascii", "replace")


def iter_processed_message(
    report: ScanReport, delivery: Delivery, mbox_line: bytes
) -> Iterator[bytes]:
    """Yield the message with the edits of `delivery`, in the line ends of its first line."""
    job, content = report.job, report.job.content
    first_line_end = content.find(b"\n")
    is_crlf = first_line_end > 0 and content[first_line_end - 1] == ord("\r")
    yield mbox_line
    yield from rewrite_headers(
        content,
        job.add_check_headers(delivery.headers) if job.authserv_id else delivery.headers,
        strip=delivery.strip_headers,
        authserv_id=job.authserv_id,
        subject_tag=job.get_subject_tag(delivery),
        line_end=b"\r\n" if is_crlf else b"\n",
    )


def get_body_length(mbox_line: bytes, content: Content) -> int:
    """Return the number of bytes that spamc appends to the reply to HEADERS."""
    if mbox_line and content[:1] == b"\n":
        return len(content) - 1
    match = _BODY_SEPARATOR.search(content)
    return len(content) - match.end() if match else 0
