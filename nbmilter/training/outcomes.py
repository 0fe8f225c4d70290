"""Formats the results of submitting samples, for command output and the log."""

from collections.abc import Mapping

from nbmilter.storage.training.submission import SubmissionOutcome

_DESCRIPTIONS: dict[SubmissionOutcome, str] = {
    "learned": "new",
    "relabelled": "relabelled",
    "known": "already known",
    "outranked": "left as a person had corrected them",
    "forgotten": "skipped as forgotten",
    "flagged": "skipped as flagged by nbmilter itself",
    "digest": "skipped as nbmilter's own digests",
}


def format_outcomes(counts: Mapping[SubmissionOutcome, int]) -> str:
    parts = [
        f"{counts[outcome]:,} {description}"
        for outcome, description in _DESCRIPTIONS.items()
        if counts.get(outcome)
    ]
    return ", ".join(parts) or "nothing"


def format_score_change(before: float | None, after: float | None) -> str:
    return " -> ".join("none" if score is None else f"{score:.1f}" for score in (before, after))
