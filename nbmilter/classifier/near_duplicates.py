"""Finding spam samples with nearly the same words as a message, by MinHash sketches."""

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.features import FIRST_PHRASE, FIRST_WORD, Features

SKETCH_BYTES = 64
MIN_WORDS = 8
# The Jaccard similarity of the sets of words. Unrelated texts in one language reach about 0.25.
MIN_SIMILARITY = 0.5

Sketches = NDArray[np.uint8]

_BIN_STARTS = np.linspace(FIRST_WORD, FIRST_PHRASE, SKETCH_BYTES + 1).astype(np.uint32)


def compute_sketch(features: Features) -> Sketches | None:
    """Return the low byte of the first word hash in each bin, or None for too few words.

    An empty bin takes the value of the next bin that has a word.
    """
    indices = features.searchsorted(_BIN_STARTS)
    start, end = int(indices[0]), int(indices[-1])
    if end - start < MIN_WORDS:
        return None
    return features[start:end].take(indices[:-1] - start, mode="wrap").astype(np.uint8)


def has_near_duplicate(sketches: Sketches, features: Features) -> bool:
    """`sketches` has one column per spam sample."""
    sketch = compute_sketch(features)
    if sketch is None or not sketches.size:
        return False
    match_counts = np.add.reduce((sketches == sketch[:, None]).view(np.uint8), dtype=np.uint8)
    return bool(match_counts.max() >= MIN_SIMILARITY * SKETCH_BYTES)
