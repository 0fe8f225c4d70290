"""The reference model: a second naive Bayes, for mail of a kind that the site's ham lacks.

The main model learns whatever separates the site's samples. If the ham is all discussion, that is
"HTML and commerce mean spam". Here a feature of the text is evidence of spam only if it is more
frequent in the site's spam than in both the site's ham and the bundled, model-written reference
ham. Frequencies are relative to each set's size, so an unknown feature has the weight 0.
"""

import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.features import (
    FEATURE_DTYPE,
    Features,
    extract_features,
    select_text_features,
)
from nbmilter.mail.parser import ParsedMessage
from nbmilter.mail.text import collapse_whitespace

# Features share the buckets of a table with no keys. Only frequent features have a weight that
# matters, and few of those collide.
BUCKET_COUNT = 1 << 20
# Added to each frequency, as a fraction of all feature occurrences.
SMOOTHING = 1e-5
LENGTH_EXPONENT = 0.6
WEIGHT_UNIT = 1 / 16

Frequencies = NDArray[np.float32]
ReferenceWeights = NDArray[np.int8]


def count_buckets(feature_sets: Sequence[Features]) -> Frequencies:
    features = np.concatenate(
        [np.zeros(0, FEATURE_DTYPE), *map(select_text_features, feature_sets)]
    )
    return np.bincount(_find_buckets(features), minlength=BUCKET_COUNT).astype(np.float32)


def fit_reference_weights(ham_counts: Frequencies, spam_counts: Frequencies) -> ReferenceWeights:
    ham = np.maximum(_normalize_counts(ham_counts), _load_reference_frequencies())
    weights = np.log(_normalize_counts(spam_counts) / ham) / np.float32(WEIGHT_UNIT)
    return np.asarray(weights.round().clip(-127, 127), np.int8)


def compute_reference_log_odds(weights: ReferenceWeights, features: Features) -> float:
    text_features = select_text_features(features)
    if not len(weights) or not len(text_features):
        return 0.0
    total = int(weights.take(_find_buckets(text_features)).sum())
    return float(total * WEIGHT_UNIT / (len(text_features) + 10) ** LENGTH_EXPONENT)


def _find_buckets(features: Features) -> NDArray[np.intp]:
    return (features & np.uint32(BUCKET_COUNT - 1)).astype(np.intp)


def _normalize_counts(counts: Frequencies) -> Frequencies:
    return counts / np.float32(max(1.0, float(counts.sum()))) + np.float32(SMOOTHING)


@cache
def _load_reference_frequencies() -> Frequencies:
    messages = [
        ParsedMessage(subject=entry["subject"], text=collapse_whitespace(entry["body"], 4000))
        for path in files(__package__).joinpath("reference_ham").iterdir()
        for entry in tomllib.loads(path.read_text("utf-8"))["message"]
    ]
    return _normalize_counts(count_buckets([extract_features(message) for message in messages]))
