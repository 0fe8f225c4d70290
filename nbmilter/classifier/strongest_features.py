"""A message's strongest features as hashes and weights, which are cheap to select and to store."""

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.features import FEATURE_DTYPE, Features

MAX_FEATURE_COUNT = 32


def pack_strongest_features(features: Features, weights: NDArray[np.float32]) -> bytes:
    """Return the hashes with the largest absolute `weights`, followed by those weights."""
    if len(features) > MAX_FEATURE_COUNT:
        indices = np.abs(weights).argpartition(-MAX_FEATURE_COUNT)[-MAX_FEATURE_COUNT:]
        features, weights = features.take(indices), weights.take(indices)
    return features.tobytes() + weights.astype("<f4", copy=False).tobytes()


def unpack_feature_weights(data: bytes) -> dict[int, float]:
    """Return the nonzero weights that `pack_strongest_features` stored, by feature hash."""
    features, weights = np.frombuffer(data, FEATURE_DTYPE).reshape(2, len(data) // 8)
    pairs = zip(features.tolist(), weights.view("<f4").tolist(), strict=True)
    return {feature: weight for feature, weight in pairs if weight}
