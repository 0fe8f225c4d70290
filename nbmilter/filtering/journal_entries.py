"""Builds the journal entry of a disposition, with its score details and its copy."""

import json
import time

import msgspec
from msgspec.structs import replace

from nbmilter.classifier.model import Model
from nbmilter.config.web import JournalSettings
from nbmilter.enums import Action
from nbmilter.filtering.directions import Direction
from nbmilter.filtering.policy import Disposition
from nbmilter.filtering.scan_result import UNSCORED_RULES, ScanResult
from nbmilter.mail.attachments.extraction import append_attachment_record
from nbmilter.mail.envelope import Envelope
from nbmilter.mail.other_filters import is_flagged_by_other_filter
from nbmilter.mail.spool import Content
from nbmilter.mail.truncation import MAX_MESSAGE_BYTES
from nbmilter.storage.journal.records import JournalEntry, MessageCopy, ScoreDetails
from nbmilter.util.text import sanitize_text

MIN_COPIED_SCORE, MAX_COPIED_SCORE = 3.0, 8.0
_DELIVERY_ACTIONS = (Action.DELIVER, Action.FLAG)
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


def build_disposition_entry(
    envelope: Envelope,
    scan_result: ScanResult,
    disposition: Disposition,
    quarantine_id: str,
    model: Model,
    *,
    compare_filters: bool,
) -> JournalEntry:
    """With `compare_filters`, also record the verdict in another spam filter's headers."""
    message, classification = scan_result.message, disposition.classification
    is_bypassed = classification is None and disposition.action is Action.DELIVER
    is_scored = not is_bypassed and scan_result.rule not in UNSCORED_RULES
    entry = JournalEntry(
        time=time.time(),
        action=str(disposition.action),
        reason=disposition.reason,
        score=scan_result.score if is_scored else None,
        queue_id=envelope.queue_id,
        message_id=message.message_id,
        client=envelope.client.address,
        sender=envelope.sender.address,
        recipients=", ".join([recipient.address for recipient in disposition.recipients]),
        subject=message.subject,
        quarantine_id=quarantine_id,
        verdict=str(classification) if is_scored and classification else "",
        from_address=message.sender_address,
        from_name=message.sender_name,
        score_details=_encode_score_details(scan_result, model) if is_scored else None,
    )
    if envelope.check_results:
        entry.check_results = envelope.check_results.encode_json().decode()
    if compare_filters and entry.verdict:
        entry.other_verdict = "spam" if is_flagged_by_other_filter(message) else "ham"
    return entry


def build_message_copy(
    settings: JournalSettings,
    envelope: Envelope,
    content: Content,
    scan_result: ScanResult,
    disposition: Disposition,
) -> MessageCopy | None:
    """Return None unless `settings` keep a copy. Mail that may be outgoing never has one."""
    if settings.copies != "all" and (
        not MIN_COPIED_SCORE <= scan_result.score <= MAX_COPIED_SCORE or settings.copies == "none"
    ):
        return None
    if (
        disposition.action not in _DELIVERY_ACTIONS
        or envelope.client.login
        or any(direction is not Direction.INBOUND for direction in scan_result.directions.values())
    ):
        return None
    message = scan_result.message
    if len(content) <= MAX_MESSAGE_BYTES:
        truncated = content[:]
    elif message.source:
        truncated = append_attachment_record(message)
    else:
        return None
    fields = msgspec.to_builtins(replace(envelope, recipients=disposition.recipients))
    # Undecodable bytes in an SMTP command are surrogates, which msgspec rejects.
    envelope_json = _encode_json(fields).encode(errors="replace").decode()
    return MessageCopy.from_content(truncated, envelope_json)


def _encode_score_details(result: ScanResult, model: Model) -> bytes:
    details = ScoreDetails(str(result.rule), result.log_odds)
    if model.is_ready:
        details.model_score = model.metadata.calibration.compute_score(result.log_odds)
        details.features = result.strongest_features
        details.scale = model.get_length_scale(result.feature_count)
    if result.checks:
        details.checks = _sanitize_points(result.checks)
    if result.adjustments:
        details.adjustments = _sanitize_points(result.adjustments)
    return details.encode()


def _sanitize_points(
    items: tuple[tuple[str, float, str], ...],
) -> tuple[tuple[str, float, str], ...]:
    return tuple(
        [(str(name), float(points), sanitize_text(str(text), 200)) for name, points, text in items]
    )
