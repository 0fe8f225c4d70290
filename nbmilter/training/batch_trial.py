"""The trial of a batch: one fit with it and one without, compared on the other samples."""

import heapq
from collections.abc import Sequence

import numpy as np

from nbmilter.classifier.model import SPAM_SCORE
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL
from nbmilter.classifier.training_set import BoolArray
from nbmilter.storage import Store
from nbmilter.storage.training.label_events import LABELS, LabelEvent
from nbmilter.storage.training.validation import LabelEventSummary
from nbmilter.training.dataset import Dataset

# Smaller batches are individual corrections, and are always accepted.
MIN_BATCH_SIZE = 10
# A regression is at least this increase of an error rate on the baseline samples.
MIN_FALSE_POSITIVE_RATE_INCREASE = 0.02
MIN_FALSE_NEGATIVE_RATE_INCREASE = 0.05
MIN_ERROR_COUNT_INCREASE = 5
# False negatives also increase when difficult but correct samples move the threshold. Only wrong
# labels degrade the ranking too: 1 - AUC must triple, with the increase clamped to these bounds.
RANKING_ERROR_INCREASE_BOUNDS = 0.002, 0.03
# A large store first tries a batch on this many samples of each label, among which it has more
# weight. It passes if it causes less than this fraction of a regression there.
SUBSAMPLE_SIZE = 1000
SUBSAMPLE_REGRESSION_FRACTION = 0.5
MIN_EVENTS_FOR_SUBSAMPLE = 4000


def load_candidates(events: Sequence[LabelEvent], dataset: Dataset) -> list[LabelEventSummary]:
    return dataset.load_features(
        [
            LabelEventSummary(
                event.id, event.fingerprint, event.label, event.is_correction, event.is_sent
            )
            for event in events
        ]
    )


def find_regression(batch: Sequence[LabelEvent], store: Store, dataset: Dataset) -> str | None:
    """Describe the regression that `batch` causes on all other samples, or return None."""
    candidates, batch_ids = load_candidates(batch, dataset), {event.id for event in batch}
    other_events = [
        event for event in store.validation.list_active_events() if event.id not in batch_ids
    ]
    if len(other_events) >= MIN_EVENTS_FOR_SUBSAMPLE:
        subsample = _select_subsample(other_events, candidates)
        if not _compare_fits(dataset, subsample, candidates, is_subsample=True):
            return None
    return _compare_fits(dataset, other_events, candidates, is_subsample=False)


def _select_subsample(
    events: list[LabelEventSummary], candidates: list[LabelEventSummary]
) -> list[LabelEventSummary]:
    """Return the `events` of the messages of `candidates`, and of those with the lowest hashes."""
    fingerprints = {event.fingerprint for event in candidates}
    for label in LABELS:
        labeled = {event.fingerprint for event in events if event.label == label}
        fingerprints.update(heapq.nsmallest(SUBSAMPLE_SIZE, labeled))
    return [event for event in events if event.fingerprint in fingerprints]


def _compare_fits(
    dataset: Dataset,
    other_events: list[LabelEventSummary],
    candidates: list[LabelEventSummary],
    *,
    is_subsample: bool,
) -> str | None:
    baseline = dataset.select_training_events(other_events)
    is_spam = np.array([event.is_spam for event in baseline], bool)
    if min(is_spam.sum(), (~is_spam).sum()) < MIN_SAMPLES_PER_LABEL:
        return None
    errors_before, ranking_error_before = _evaluate_fit(dataset, baseline, baseline)
    combined = dataset.select_training_events(other_events + candidates)
    errors_after, ranking_error_after = _evaluate_fit(dataset, combined, baseline)
    fingerprints = {event.fingerprint for event in candidates}
    labels = {event.label for event in candidates}
    relabeled_count = sum(
        event.fingerprint in fingerprints and event.label not in labels for event in baseline
    )
    min_ranking_increase = float(np.clip(2 * ranking_error_before, *RANKING_ERROR_INCREASE_BOUNDS))
    is_mislabeling_likely = (
        is_subsample
        or ranking_error_after - ranking_error_before >= min_ranking_increase
        or relabeled_count >= MIN_BATCH_SIZE
    )
    fraction = SUBSAMPLE_REGRESSION_FRACTION if is_subsample else 1

    for mask, min_rate_increase, error_name in (
        (~is_spam, MIN_FALSE_POSITIVE_RATE_INCREASE, "false positives"),
        (is_spam & is_mislabeling_likely, MIN_FALSE_NEGATIVE_RATE_INCREASE, "false negatives"),
    ):
        before, after, total = (
            int(flags[mask].sum()) for flags in (errors_before, errors_after, mask)
        )
        if after - before >= fraction * max(MIN_ERROR_COUNT_INCREASE, min_rate_increase * total):
            return (
                f"among the earlier lessons, {error_name} would rise from {before / total:.1%} to "
                f"{after / total:.1%}"
            )
    return None


def _evaluate_fit(
    dataset: Dataset, training_events: list[LabelEventSummary], baseline: list[LabelEventSummary]
) -> tuple[BoolArray, float]:
    """Fit `training_events`. Return the mask of misclassified `baseline` events, and 1 - AUC."""
    result = dataset.fit_events(training_events)
    model = result.model
    held_out_scores = dict(
        zip((event.fingerprint for event in training_events), result.held_out_scores, strict=True)
    )
    # Either score can be an error. The final model was trained on the sample, but only it gives
    # corrections their full weight.
    is_misclassified = [
        any(
            (score >= SPAM_SCORE) != event.is_spam
            for score in (
                held_out_scores.get(event.fingerprint, SPAM_SCORE * event.is_spam),
                model.score_features(dataset.get_features(event)).score,
            )
        )
        for event in baseline
    ]
    ranking_error = model.quality.one_minus_auc if model.quality else 1.0
    return np.array(is_misclassified, np.bool_), ranking_error
