"""Model options. Importing this module does not import numpy."""

from dataclasses import dataclass
from typing import Literal

MIN_SAMPLES_PER_LABEL = 25  # With fewer, the model is not used.
MIN_HAM_TO_QUARANTINE = 500

ModelKind = Literal["weighted", "bernoulli"]


@dataclass(frozen=True, slots=True)
class FitOptions:
    kind: ModelKind = "weighted"
    laplace_denominator: Literal[2, "vocabulary"] = 2
    vocabulary_size: int | None = None  # None is the kind's own limit.
    word_list: tuple[str, ...] | None = None
    verifier: str | None = None  # The authserv-id whose Authentication-Results are trusted.
