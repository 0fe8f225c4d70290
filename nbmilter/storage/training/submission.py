"""The rules for what submitting a sample does, given its source and its earlier label events."""

import time
from collections.abc import Sequence
from typing import Literal

from nbmilter.storage.training.label_events import (
    ACTIVE_STATES,
    PENDING_STATES,
    EventRow,
    select_effective_event,
)
from nbmilter.storage.training.sample_content import TrainingSample

SubmissionOutcome = Literal[
    "learned",
    "relabelled",
    "known",
    "outranked",  # An import that contradicts a correction.
    "forgotten",
    "flagged",  # Found by a scan, and flagged by nbmilter, which never trains on its own output.
    "digest",
]

# Sources subject to batch validation. "digest" is a recipient's release or spam confirmation;
# the administrator's have the sources "release" and "confirm".
VALIDATED_SOURCES = ("reply", "feedback", "watched", "dovecot", "report", "spamd", "api", "digest")
PERSONAL_SOURCE = "api-domain"  # Its events have no effect on those of other sources.
_SCAN_SOURCES = ("reply", "watched", "init")
# Digests are never quarantined, so a digest header on a quarantined message is forged.
_QUARANTINE_SOURCES = ("release", "confirm", "digest")


def get_skip_outcome(sample: TrainingSample, source: str) -> SubmissionOutcome | None:
    """Return why `sample` is skipped whatever its history, or None if it may be stored."""
    if sample.is_digest and source not in _QUARANTINE_SOURCES:
        return "digest"
    if source in _SCAN_SOURCES and sample.is_flagged_by_nbmilter:
        return "flagged"
    return None


def classify_submission(
    sample: TrainingSample, history: Sequence[EventRow], source: str
) -> tuple[SubmissionOutcome, bool]:
    """Return the outcome of submitting `sample`, and whether to record a label event for it.

    `history` has the earlier events of the same message, oldest first.
    """
    history = [row for row in history if row.source != PERSONAL_SOURCE]
    if not history:
        return "learned", True
    active = [row for row in history if row.state in ACTIVE_STATES]
    active_or_pending = [row for row in history if row.state in ACTIVE_STATES + PENDING_STATES]
    same_label = [row for row in history if row.label == sample.label]
    duplicates = [row for row in same_label if row.teacher == sample.submitter]
    if source in _SCAN_SOURCES:
        if history[-1].state == "forgotten":
            return "forgotten", False
        if source == "watched" and any(row.state in ("undone", "expired") for row in same_label):
            return "forgotten", False
        # A message that is in both a ham and a spam folder must not be relabeled by every scan.
        current = active_or_pending if source == "watched" else active
        is_duplicate = any(row in current for row in duplicates)
        if is_duplicate and not _is_moved_back(sample, active_or_pending):
            return "known", False

    outcome: SubmissionOutcome = "learned"
    if active:
        effective = select_effective_event(active)
        if effective.label == sample.label:
            outcome = "known"
        elif effective.is_correction and not sample.is_correction:
            outcome = "outranked"
        else:
            outcome = "relabelled"
    if sample.mailbox:
        # Other recipients' labels can outvote this one, so only the mailbox's own are compared.
        own = [row for row in active_or_pending if row.mailbox == sample.mailbox]
        is_overruled = own and any(
            row.id > own[-1].id
            and row.is_correction
            and not row.mailbox
            and row.label != sample.label
            for row in active
        )
        is_repeated = own and own[-1].label == sample.label and not is_overruled
        return ("known", False) if is_repeated else (outcome, True)
    competing = active_or_pending if source in VALIDATED_SOURCES else active
    if any(row in competing and row.is_correction >= sample.is_correction for row in duplicates):
        if outcome == "outranked":
            return outcome, False
        if all(
            select_effective_event(rows).label == sample.label
            for rows in (competing, active_or_pending)
        ):
            return "known", False
    return outcome, True


def _is_moved_back(sample: TrainingSample, events: Sequence[EventRow]) -> bool:
    """Return whether the submitter moved `sample` here from a watched folder of the other label."""
    own = [row for row in events if row.source == "watched" and row.teacher == sample.submitter]
    if not own or own[-1].label == sample.label or not sample.filed_at:
        return False
    # A timestamp in the future was written before the clock was set back.
    submitted_at: float = own[-1].time
    return submitted_at < sample.filed_at or submitted_at > time.time()
