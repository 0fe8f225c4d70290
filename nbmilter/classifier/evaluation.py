"""Error rates, with their 95% confidence intervals."""

import math
from typing import NamedTuple

import numpy as np

from nbmilter.classifier.training_set import FloatArray

_Z_95 = 1.96


class Rate(NamedTuple):
    """A fraction, and the ends of its interval."""

    value: float
    low: float
    high: float


def compute_one_minus_auc(ham: FloatArray, spam: FloatArray) -> Rate:
    """Return the fraction of (ham, spam) pairs in the wrong order. A tie counts as half."""
    spam_below, ham_above = (
        _compute_fraction_below(ham, spam),
        1 - _compute_fraction_below(spam, ham),
    )
    value = float(spam_below.mean())
    if not 0 < value < 1:
        # Only as many pairs as there are messages of the scarcer kind are independent.
        pairs = min(len(ham), len(spam))
        return estimate_rate(round(value * pairs), pairs)
    # DeLong's variance, applied to the log odds so that the interval stays above zero.
    error = math.sqrt(spam_below.var() / len(ham) + ham_above.var() / len(spam))
    factor = math.exp(_Z_95 * error / (value * (1 - value)))
    odds = value / (1 - value)
    return Rate(value, odds / (odds + factor), odds * factor / (odds * factor + 1))


def estimate_rate(count: int, total: int) -> Rate:
    """Return count / total with Wilson's interval, which also holds for a count of 0."""
    center = count + _Z_95**2 / 2
    margin = _Z_95 * math.sqrt(count * (total - count) / total + _Z_95**2 / 4)
    scale = total + _Z_95**2
    return Rate(
        count / total, max(0.0, center - margin) / scale, min(1.0, (center + margin) / scale)
    )


def compute_required_ham_count(max_false_positive_rate: float) -> int:
    """Return the ham count at which 0 false positives confirm `max_false_positive_rate`."""
    return math.ceil(_Z_95**2 * (1 - max_false_positive_rate) / max_false_positive_rate)


def find_threshold(ham_scores: FloatArray, max_false_positive_rate: float) -> float | None:
    """Return the lowest score that meets `max_false_positive_rate`, or None if none does.

    With too little ham to tell, it is no lower than the calibration's own estimate.
    """
    tenths = np.arange(1, 101)
    if len(ham_scores) < compute_required_ham_count(max_false_positive_rate):
        # 5.0 stands for 1 in 1,000, and every 3.0 more for a tenth of that.
        tenths = tenths[
            tenths >= min(100, round(50 - 30 * math.log10(1000 * max_false_positive_rate)))
        ]
    false_positive_counts = len(ham_scores) - np.sort(np.rint(10 * ham_scores)).searchsorted(tenths)
    acceptable = tenths[false_positive_counts <= max_false_positive_rate * len(ham_scores)]
    return int(acceptable[0]) / 10 if len(acceptable) else None


def _compute_fraction_below(values: FloatArray, others: FloatArray) -> FloatArray:
    sorted_others = np.sort(others)
    below = sorted_others.searchsorted(values, "left") + sorted_others.searchsorted(values, "right")
    return below / (2 * len(others))
