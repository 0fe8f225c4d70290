"""The contribution of each feature to a message's log odds."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from nbmilter.classifier.features import FEATURE_DTYPE, FeatureName, extract_feature_names
from nbmilter.classifier.model import Model
from nbmilter.mail.parser import ParsedMessage


@dataclass(frozen=True, slots=True)
class FeatureContribution:
    text: str  # The sender's own characters, so not safe to show as they are.
    kind: str  # "word", "pair", or the field that it was in, such as "from" or "link host".
    weight: float  # Its part of the log odds. Positive is toward spam.


@dataclass(frozen=True, slots=True)
class Explanation:
    """The bias and the weights of all contributions add up to the log odds."""

    contributions: list[FeatureContribution]  # Strongest first.
    bias: float
    log_odds: float


def get_feature_weights(model: Model, message: ParsedMessage) -> list[tuple[FeatureName, float]]:
    """Return each of the message's features with its weight, before any scaling for length."""
    feature_names = extract_feature_names(message, model.verifier)
    weights = model.vocabulary.get_weights(np.fromiter(feature_names, FEATURE_DTYPE))
    return list(zip(feature_names.values(), weights.tolist(), strict=True))


def explain_log_odds(model: Model, message: ParsedMessage) -> Explanation:
    """Split the log odds into contributions. A word's includes its byte n-grams and position."""
    if not model.is_ready:
        return Explanation([], 0.0, 0.0)
    feature_weights = get_feature_weights(model, message)
    scale = model.get_length_scale(len(feature_weights))
    totals: defaultdict[tuple[str, str], float] = defaultdict(float)
    for (kind, text, word), weight in feature_weights:
        totals[(word, "word") if word else (text, kind)] += weight * scale
    contributions = [
        FeatureContribution(text, kind, total) for (text, kind), total in totals.items() if total
    ]
    contributions.sort(
        key=lambda contribution: (-abs(contribution.weight), contribution.kind, contribution.text)
    )
    return Explanation(contributions, model.metadata.bias, model.score_message(message).log_odds)
