"""Finds the spam reports that stay personal, because other recipients may want that mail.

Such a report is left out of the fit, so it affects no feature weight, no sender history and no
near-duplicate sketch. The result depends only on the active label events.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from nbmilter.classifier.evidence import MIN_LOG_ODDS_TO_QUARANTINE
from nbmilter.classifier.evidence_fitting import MAX_REFERENCE_SAMPLES
from nbmilter.classifier.reference import (
    ReferenceWeights,
    compute_reference_log_odds,
    count_buckets,
    fit_reference_weights,
)
from nbmilter.classifier.sender import Authentication, Source
from nbmilter.classifier.training_set import Example
from nbmilter.storage.training.validation import LabelEventSummary

# The mailboxes that must report a subscription that nobody is known to want.
MIN_REPORTER_COUNT = 3

type ExampleBuilder = Callable[[LabelEventSummary], Example]


def find_disputed_reports(
    events: Sequence[LabelEventSummary],
    subscription_ids: Collection[int],
    build_example: ExampleBuilder,
    reference_weights: ReferenceWeights | None = None,
) -> set[int]:
    """Return the ids of the recipients' spam reports in `events`, sorted by id, to leave out.

    Without `reference_weights`, those are fitted to the undisputed `events`.
    """
    reports = [event for event in events if event.mailbox and event.is_spam]
    if not reports:
        return set()
    sources = {event.id: build_example(event).source for event in events}
    reporters: defaultdict[int, set[str]] = defaultdict(set)
    ham_by_source: defaultdict[int, list[LabelEventSummary]] = defaultdict(list)
    reported = {event.fingerprint for event in reports}
    # A recipient who relabels a message withdraws the earlier label.
    for event in {(event.fingerprint, event.mailbox): event for event in events}.values():
        if event.is_spam:
            reporters[sources[event.id].key].add(event.mailbox)
        # An import of a reported message only shows that it had been delivered to an inbox.
        elif not event.is_sent and (event.is_correction or event.fingerprint not in reported):
            ham_by_source[sources[event.id].key].append(event)

    disputed_ids, doubtful = set(), []
    for report in reports:
        source, is_subscription = sources[report.id], report.id in subscription_ids
        ham = [
            event
            for event in ham_by_source[source.key]
            if event.mailbox != report.mailbox and not _is_forgery(source, sources[event.id])
        ]
        if is_subscription and any(event.is_correction for event in ham):
            disputed_ids.add(report.id)
        elif ham:
            # On a discussion list, spam and ham have the same source.
            if is_subscription or not source.is_discussion_list:
                doubtful.append(report)
        elif (
            is_subscription
            and source.authentication is not Authentication.FAILED
            and not source.has_decisive_check
            and len(reporters[source.key]) < MIN_REPORTER_COUNT
        ):
            doubtful.append(report)
    if doubtful:
        if reference_weights is None:
            excluded_ids = disputed_ids | {report.id for report in doubtful}
            undisputed = [event for event in events if event.id not in excluded_ids]
            reference_weights = _fit_reference(undisputed, build_example)
        # These are the reports whose text is not clearly like the undisputed spam.
        disputed_ids.update(
            report.id
            for report in doubtful
            if compute_reference_log_odds(reference_weights, build_example(report).features)
            < MIN_LOG_ODDS_TO_QUARANTINE
        )
    return disputed_ids


def _is_forgery(reported: Source, ham: Source) -> bool:
    return reported.authentication is Authentication.FAILED and (
        ham.authentication is Authentication.PASSED
    )


def _fit_reference(
    undisputed: Sequence[LabelEventSummary], build_example: ExampleBuilder
) -> ReferenceWeights:
    ham_counts, spam_counts = (
        count_buckets([build_example(event).features for event in events[-MAX_REFERENCE_SAMPLES:]])
        for events in (
            [event for event in undisputed if not event.is_spam],
            [event for event in undisputed if event.is_spam],
        )
    )
    return fit_reference_weights(ham_counts, spam_counts)
