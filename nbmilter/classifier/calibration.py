"""The map from log odds to scores, fitted to the cross-validated log odds of the site's ham.

Few sites have enough ham to measure a false positive rate of 1 in 1,000, and none 1 in 10,000. So a
normal distribution is fitted to the upper tail of the ham, and extrapolated.
"""

import math
from statistics import NormalDist

import numpy as np

from nbmilter.classifier.model import Calibration
from nbmilter.classifier.training_set import FloatArray, TrainingSet

TARGET_FALSE_POSITIVE_RATE = 0.001
# The prior never lowers the threshold below the point that the tail gives for this rate.
MAX_FALSE_POSITIVE_RATE = 0.01
TAIL_FRACTION = 0.02
MIN_TAIL_SAMPLES = 10
PRIOR_TAIL_SAMPLES = 50
# The prior for the log odds of the score 5.0, in standard deviations, and its weight in samples.
# With less ham than this, extrapolating its tail adds more noise than information.
PRIOR_THRESHOLD = 0.5
PRIOR_THRESHOLD_SAMPLES = 500
UNCERTAINTY_SAMPLES = 4
MAX_MISLABELED_FRACTION = 0.02
# In standard deviations. Future mail is slightly harder than held-out samples.
DRIFT = 0.1
# Even when no ham comes near it, the score 5.0 is at least this many standard deviations above 0.
MIN_EVIDENCE = 0.3
# Standard deviations from 5.0 to 8.0. A normal tail would need 0.63; real tails are heavier.
STEP = 0.8

_TAIL_POINTS = (np.arange(200) + 0.5) / 200


def fit_calibration(samples: TrainingSet, held_out: FloatArray, prior_std: float) -> Calibration:
    """Return the map to scores. `prior_std` is the tail's standard deviation a priori."""
    ham, weights = _select_ham(samples, held_out)
    if not len(ham):
        return Calibration()
    total = weights.sum()
    tail_size = min(max(TAIL_FRACTION * total, MIN_TAIL_SAMPLES), total / 2)
    ranks = tail_size * _TAIL_POINTS
    mislabeled_count = _estimate_mislabeled_count(ham, weights, held_out[samples.is_spam])
    # Interpolated, so that no single sample entering or leaving the tail makes a jump.
    tail = np.interp(mislabeled_count + ranks, weights.cumsum() - weights / 2, ham)
    z_scores = np.array([_compute_z_score(fraction) for fraction in (ranks / total).tolist()])
    observed_std = (tail.mean() - tail[-1]) / (z_scores.mean() - z_scores[-1])
    std = np.average([observed_std, prior_std], weights=[tail_size, PRIOR_TAIL_SAMPLES])

    def extrapolate_tail(false_positive_rate: float) -> float:
        return float(tail.mean() + std * (_compute_z_score(false_positive_rate) - z_scores.mean()))

    target = extrapolate_tail(TARGET_FALSE_POSITIVE_RATE) + DRIFT * std
    # More spam than ham among the samples raises the log odds of all mail.
    spam_count = int(samples.is_spam.sum())
    imbalance = math.log(max(1.0, spam_count / (len(samples) - spam_count)))
    prior = PRIOR_THRESHOLD * prior_std + imbalance
    spam = max(
        float(np.average([target, prior], weights=[total, PRIOR_THRESHOLD_SAMPLES])),
        extrapolate_tail(MAX_FALSE_POSITIVE_RATE),
        float(std * max(MIN_EVIDENCE, min(_compute_uncertainty_margin(samples, total), 1.0))),
    )
    step = STEP * std
    # Log odds of 0 mean no evidence, which is never called ham.
    unsure = min(spam - step, 0.0)
    points = (unsure - 2 * step, unsure, spam, spam + step, spam + 2 * step)
    return Calibration(tuple(map(float, points)))


def _compute_uncertainty_margin(samples: TrainingSet, distinct_ham: float) -> float:
    """Return a margin, in standard deviations, for ham that is scarce, sent or outnumbered."""
    is_ham = ~samples.is_spam
    received_count = min(distinct_ham, int((is_ham & ~samples.is_sent).sum()))
    imbalance = max(1.0, samples.is_spam.sum() / is_ham.sum() / 2)
    return math.sqrt(UNCERTAINTY_SAMPLES * imbalance / max(received_count, UNCERTAINTY_SAMPLES))


def _compute_z_score(fraction: float) -> float:
    """Return the z-score that leaves `fraction` of a normal distribution above it."""
    return -NormalDist().inv_cdf(fraction)


def _select_ham(samples: TrainingSet, held_out: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the ham's log odds, highest first, and weights by which near-duplicates count once."""
    is_selected = ~samples.is_spam
    # Corrections are picked for being hard, and sent mail is easy: neither is typical of the mail
    # that arrives. They stand in only where there is little else.
    for is_atypical in (samples.is_sent, samples.is_correction):
        if (is_selected & ~is_atypical).sum() >= min(
            is_selected.sum() / 2, MIN_TAIL_SAMPLES / TAIL_FRACTION
        ):
            is_selected &= ~is_atypical
    _, group, group_sizes = np.unique(
        samples.groups[is_selected], return_inverse=True, return_counts=True
    )
    order = np.argsort(-held_out[is_selected], kind="stable")
    return held_out[is_selected][order], 1 / group_sizes[group][order]


def _estimate_mislabeled_count(ham: FloatArray, weights: FloatArray, spam: FloatArray) -> float:
    """Estimate how much of the ham is spam that was left in an inbox.

    Half of that scores above the median spam, where real ham hardly ever does if the classes are
    otherwise well apart. Left in, 1% of it would put the score 5.0 above most spam.
    """
    if not len(spam):
        return 0.0
    low_spam, median_spam = np.quantile(spam, [0.1, 0.5])
    total = weights.sum()
    if weights[ham > low_spam].sum() > MAX_MISLABELED_FRACTION * total:
        return 0.0
    # Two such samples may be chance.
    return float(
        np.clip(2 * (weights[ham > median_spam].sum() - 2), 0, MAX_MISLABELED_FRACTION * total)
    )
