"""The model's cross-validated error rates and the gaps in its ham, as sentences."""

from nbmilter.classifier.evaluation import estimate_rate
from nbmilter.classifier.model import SPAM_SCORE, ErrorCounts, Model
from nbmilter.classifier.sender import MailKind

# From this many senders without a false positive, the model is fully trusted on a kind of mail.
MIN_SOURCES_PER_KIND = 23

_KIND_NAMES = {
    MailKind.AUTOMATED_HTML: "newsletters, receipts and other HTML from companies",
    MailKind.AUTOMATED_TEXT: "codes and notifications in plain text",
    MailKind.PERSONAL_HTML: "personal mail in HTML",
    MailKind.PERSONAL_TEXT: "personal mail in plain text",
}


def describe_estimates(model: Model) -> list[str]:
    """Return complete sentences, or none if `model` is not ready."""
    if not (quality := model.quality):
        return []
    sentences = [
        f"Cross-validated at a score of {SPAM_SCORE}, with 95% intervals:",
        *describe_error_counts(quality.known_senders, quality.new_senders),
    ]
    if missing_kinds := find_missing_ham_kinds(model):
        sentences.append(
            f"There is too little ham from different senders of: {'; '.join(missing_kinds)}. "
            "Until there is more, such mail is flagged only on further evidence, and more spam "
            "is missed."
        )
    return sentences


def describe_error_counts(known_senders: ErrorCounts, new_senders: ErrorCounts) -> list[str]:
    return [
        f"{title}: {_format_rate(counts.false_positives, counts.ham, 'ham', 'flagged')}; "
        f"{_format_rate(counts.false_negatives, counts.spam, 'spam', 'missed')}."
        for title, counts in (("Known senders", known_senders), ("New senders", new_senders))
    ]


def find_missing_ham_kinds(model: Model) -> list[str]:
    coverage = model.metadata.coverage
    return [
        name
        for kind, name in _KIND_NAMES.items()
        if coverage and coverage[kind].source_count < MIN_SOURCES_PER_KIND
    ]


def _format_rate(error_count: int, total: int, label: str, outcome: str) -> str:
    if not total:
        return f"no {label} to measure"
    value, low, high = (
        f"{fraction:.{1 + (fraction < 0.01)}%}" for fraction in estimate_rate(error_count, total)
    )
    return f"{value} of {total:,} {label} {outcome} ({low} to {high})"
