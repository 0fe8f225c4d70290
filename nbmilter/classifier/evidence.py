"""What must back the model's score before a message is flagged or quarantined.

Cross-validation measures the model only on ham like that which it was trained on. For a sender that
the site has no samples of, a high score may only mean that the mail is of an unfamiliar kind.
"""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.features import Features
from nbmilter.classifier.history import HISTORY_DTYPE, Reputation, SourceHistory
from nbmilter.classifier.near_duplicates import SKETCH_BYTES, Sketches, has_near_duplicate
from nbmilter.classifier.reference import ReferenceWeights, compute_reference_log_odds
from nbmilter.classifier.sender import FLAG_POINTS, Source

UNSURE_SCORE = 3.0
MAX_UNFLAGGED_SCORE = 4.9
MAX_UNQUARANTINED_SCORE = 7.9
BAD_HISTORY_POINTS = 2.0
# The reference model's log odds that confirm a flag and a quarantine, and a named check's part.
MIN_LOG_ODDS_TO_FLAG = -0.25
MIN_LOG_ODDS_TO_QUARANTINE = 0.5
LOG_ODDS_PER_POINT = 0.5
# The points of named checks that corroborate a quarantine, such as those of a failed SPF and DKIM.
MIN_CORROBORATING_POINTS = 3.0


class Adjustment(NamedTuple):
    name: str  # As in `tests=`.
    points: float
    description: str


class _Step(NamedTuple):
    name: str
    score: float  # After this step.
    description: str


class Evidence(NamedTuple):
    """What a model knows beside its vocabulary."""

    history: SourceHistory
    reference_weights: ReferenceWeights
    spam_sketches: Sketches

    @classmethod
    def decode(cls, buffer: bytes | memoryview, sizes: tuple[int, int, int]) -> Evidence:
        """Use `buffer` in place. Raises ValueError if it does not have these `sizes`."""
        history, weights, sketches = (
            buffer[start:end] for start, end in pairwise(accumulate(sizes, initial=0))
        )
        return cls(
            SourceHistory(np.frombuffer(history, HISTORY_DTYPE)),
            np.frombuffer(weights, np.int8),
            np.frombuffer(sketches, np.uint8).reshape(SKETCH_BYTES, sizes[2] // SKETCH_BYTES),
        )

    def get_arrays(self) -> tuple[NDArray[Any], ...]:
        """Return the arrays whose bytes `decode` expects, in order."""
        return self.history.table, self.reference_weights, self.spam_sketches

    def get_sizes(self) -> tuple[int, int, int]:
        history, weights, sketches = self.get_arrays()
        return history.nbytes, weights.nbytes, sketches.nbytes

    def adjust_score(
        self, score: float, features: Features, source: Source, trust: float
    ) -> list[Adjustment]:
        """Return the adjustments to the model's `score`, in the order in which they apply.

        `trust`, in log odds, is how far the model is proven on new senders' mail of this kind.
        """
        if score <= UNSURE_SCORE and not source.has_decisive_check:
            return []
        reputation = self.history.get_reputation(source)
        steps: list[_Step] = []
        if score > UNSURE_SCORE and reputation is not Reputation.MIXED:
            steps += self._limit_score(score, features, source, trust, reputation)
        # Minor failures, however many, don't overrule a model or a history that says ham.
        if source.has_decisive_check or reputation is not Reputation.GOOD:
            steps += _raise_to_check_points(steps[-1].score if steps else score, source)
        return _convert_steps(score, steps)

    def _limit_score(
        self, score: float, features: Features, source: Source, trust: float, reputation: Reputation
    ) -> Iterator[_Step]:
        is_duplicate = partial(has_near_duplicate, self.spam_sketches, features)  # Only if needed.
        if reputation is Reputation.GOOD and not is_duplicate():
            reduced = math.floor(score * MAX_UNFLAGGED_SCORE) / 10
            yield _Step("GOOD_HISTORY", reduced, "this sender has sent only ham")
            return
        if is_bad := reputation is Reputation.BAD:
            score = min(10.0, score + BAD_HISTORY_POINTS)
            yield _Step("BAD_HISTORY", score, "this sender has sent only spam")
        log_odds = compute_reference_log_odds(self.reference_weights, features)
        log_odds += trust + LOG_ODDS_PER_POINT * source.check_points
        if log_odds < MIN_LOG_ODDS_TO_FLAG and not (is_bad or is_duplicate()):
            limit = math.floor(10 * (MAX_UNFLAGGED_SCORE + log_odds - MIN_LOG_ODDS_TO_FLAG)) / 10
            if score > limit:
                reason = "a new sender, and the text is no closer to spam than to ham"
                yield _Step("UNFAMILIAR", max(UNSURE_SCORE, limit), reason)
        elif score > MAX_UNQUARANTINED_SCORE and not (
            log_odds >= MIN_LOG_ODDS_TO_QUARANTINE
            and (is_bad or source.check_points >= MIN_CORROBORATING_POINTS or is_duplicate())
        ):
            reason = "too little besides the model's score to quarantine"
            yield _Step("UNCORROBORATED", MAX_UNQUARANTINED_SCORE, reason)


def adjust_untrained_score(source: Source) -> list[Adjustment]:
    """Return the adjustments to the score 0.0 of a model that is not ready."""
    return _convert_steps(0.0, _raise_to_check_points(0.0, source))


def apply_adjustments(score: float, adjustments: Iterable[Adjustment]) -> float:
    return round(score + sum(adjustment.points for adjustment in adjustments), 1)


def _raise_to_check_points(score: float, source: Source) -> list[_Step]:
    minimum = min(source.check_points, MAX_UNQUARANTINED_SCORE)
    if minimum < FLAG_POINTS or score >= minimum:
        return []
    return [_Step("CHECKS", minimum, f"the failed checks have {source.check_points:g} points")]


def _convert_steps(score: float, steps: list[_Step]) -> list[Adjustment]:
    return [
        Adjustment(step.name, round(step.score - previous, 1), step.description)
        for previous, step in zip([score, *(step.score for step in steps)], steps, strict=False)
    ]
