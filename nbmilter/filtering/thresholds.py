"""Which threshold a score reaches, and the action and classification that follow from it."""

from typing import NamedTuple

from nbmilter.config.policy import Thresholds
from nbmilter.enums import Action, Classification


class ThresholdLevel(NamedTuple):
    name: str  # The field of `Thresholds`.
    action: Action
    classification: Classification


REJECT = ThresholdLevel("reject", Action.REJECT, Classification.SPAM)
QUARANTINE = ThresholdLevel("quarantine", Action.QUARANTINE, Classification.SPAM)
SPAM = ThresholdLevel("spam", Action.FLAG, Classification.SPAM)
UNSURE = ThresholdLevel("unsure", Action.DELIVER, Classification.UNSURE)
BELOW_THRESHOLDS = ThresholdLevel("", Action.DELIVER, Classification.HAM)
_LEVELS = (REJECT, QUARANTINE, SPAM, UNSURE)  # In order of precedence.
LEVELS_BY_ACTION = frozendict(
    deliver=BELOW_THRESHOLDS, flag=SPAM, quarantine=QUARANTINE, reject=REJECT
)


def find_reached_level(score: float, thresholds: Thresholds) -> ThresholdLevel:
    for level in _LEVELS:
        threshold = getattr(thresholds, level.name)
        if threshold is not None and score >= threshold:
            return level
    return BELOW_THRESHOLDS


def classify_score(score: float, thresholds: Thresholds) -> Classification:
    return find_reached_level(score, thresholds).classification


def list_enabled_thresholds(thresholds: Thresholds) -> dict[str, float]:
    """Return the value of each threshold that is not null, by name, in order of precedence."""
    values = {level.name: getattr(thresholds, level.name) for level in _LEVELS}
    return {name: value for name, value in values.items() if value is not None}
