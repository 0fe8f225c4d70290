"""A fitted model, its file format, and scoring."""

import math
import mmap
import struct
import zlib
from bisect import bisect_right
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.evidence import (
    Adjustment,
    Evidence,
    adjust_untrained_score,
    apply_adjustments,
)
from nbmilter.classifier.features import FEATURE_VERSION, Features
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL, ModelKind
from nbmilter.classifier.sender import MailKind, Source
from nbmilter.classifier.vocabulary import ENTRY_DTYPE, Vocabulary
from nbmilter.mail.parser import ParsedMessage

FORMAT_VERSION = 1
SPAM_SCORE = 5.0
# The false positive rates on new senders' ham between which the trust in the model grows.
UNTRUSTED_RATE, TRUSTED_RATE = 0.2, 0.04
MAX_TRUST = 4.0

_MAGIC = b"nbmilter"
# Magic, format version, feature version, size of the metadata, CRC-32 of all that follows.
_PREAMBLE = struct.Struct("<8sIIII")
_ALIGNMENT = 64


class ModelFormatError(ValueError):
    """The bytes are not a model that this version can use. Fitting again makes one."""


class FeatureVersionError(ModelFormatError):
    """The model is intact, but another version of nbmilter fitted it."""


class Score(NamedTuple):
    log_odds: float
    score: float  # Includes `adjustments`.
    adjustments: tuple[Adjustment, ...] = ()


class ErrorCounts(msgspec.Struct, frozen=True):
    ham: int = 0
    false_positives: int = 0
    spam: int = 0
    false_negatives: int = 0

    @classmethod
    def tally(cls, is_spam: NDArray[np.bool_], is_flagged: NDArray[np.bool_]) -> ErrorCounts:
        masks = ~is_spam, ~is_spam & is_flagged, is_spam, is_spam & ~is_flagged
        return cls(*(int(mask.sum()) for mask in masks))


class KindCoverage(msgspec.Struct, frozen=True):
    """The cross-validated ham of one MailKind whose source the model had not seen."""

    source_count: int = 0
    flagged_count: float = 0.0

    @property
    def trust(self) -> float:
        """The reference model's log odds by which the main model may overrule it."""
        false_positive_rate = (self.flagged_count + 1) / (self.source_count + 2)
        fraction = math.log(UNTRUSTED_RATE / false_positive_rate, UNTRUSTED_RATE / TRUSTED_RATE)
        return MAX_TRUST * min(max(fraction, 0.0), 1.0)


class Quality(msgspec.Struct, frozen=True):
    """Cross-validated error rates, as fractions. The threshold is a score of 5.0."""

    one_minus_auc: float
    false_positive_rate: float = msgspec.field(name="ham_flagged")
    false_negative_rate: float = msgspec.field(name="spam_missed")
    known_senders: ErrorCounts = ErrorCounts()
    new_senders: ErrorCounts = ErrorCounts()


class Calibration(msgspec.Struct, frozen=True):
    """A monotonic, piecewise linear map from log odds to the scores from 0 to 10."""

    log_odds: tuple[float, ...] = (-10.0, 0.0, 5.0, 10.0, 15.0)
    scores: tuple[float, ...] = (0.0, 3.0, SPAM_SCORE, 8.0, 10.0)

    def compute_score(self, log_odds: float) -> float:
        """Return the score, truncated (never rounded up) to one decimal."""
        upper = bisect_right(self.log_odds, log_odds)
        if upper == 0:
            return self.scores[0]
        if upper == len(self.scores):
            return self.scores[-1]
        start, end = self.log_odds[upper - 1 : upper + 1]
        low, high = self.scores[upper - 1 : upper + 1]
        return math.floor(10 * (low + (high - low) * (log_odds - start) / (end - start))) / 10


class ModelMetadata(msgspec.Struct, frozen=True):
    """Everything in a model but its vocabulary."""

    kind: ModelKind = "weighted"
    ham_count: int = msgspec.field(default=0, name="ham_lessons")
    spam_count: int = msgspec.field(default=0, name="spam_lessons")
    vocabulary_size: int = 0
    verifier: str | None = None
    bias: float = 0.0
    length_exponent: float = 0.0
    calibration: Calibration = Calibration()
    quality: Quality | None = None
    coverage: tuple[KindCoverage, ...] = ()  # Indexed by MailKind.
    # The bytes of the sender history, the reference weights and the spam sketches.
    evidence_sizes: tuple[int, int, int] = (0, 0, 0)


class Model:
    """log odds = bias + (sum of the present features' weights) / (their number) ** exponent."""

    def __init__(
        self, metadata: ModelMetadata, vocabulary: Vocabulary, evidence: Evidence | None = None
    ) -> None:
        self.evidence = evidence = evidence or Evidence.decode(b"", (0, 0, 0))
        self.metadata = msgspec.structs.replace(metadata, evidence_sizes=evidence.get_sizes())
        self.vocabulary = vocabulary
        self.kind = metadata.kind
        self.ham_count = metadata.ham_count
        self.spam_count = metadata.spam_count
        self.vocabulary_size = metadata.vocabulary_size
        self.verifier = metadata.verifier
        self.quality = metadata.quality
        self._trust = [kind.trust for kind in metadata.coverage] or [0.0] * len(MailKind)
        self.is_ready = min(self.ham_count, self.spam_count) >= MIN_SAMPLES_PER_LABEL

    @classmethod
    def empty(cls) -> Model:
        return cls(ModelMetadata(), Vocabulary(np.zeros(4, ENTRY_DTYPE)))

    @classmethod
    def from_buffer(cls, buffer: bytes | memoryview | mmap.mmap) -> Model:
        """Use a model file in place, without copying it. Raises ModelFormatError."""
        if len(buffer) < _PREAMBLE.size or buffer[: len(_MAGIC)] != _MAGIC:
            raise ModelFormatError("this is not an nbmilter model file")
        _, version, feature_version, metadata_size, checksum = _PREAMBLE.unpack_from(buffer)
        if version != FORMAT_VERSION:
            raise ModelFormatError(
                f"the model file has format version {version}, and {FORMAT_VERSION} is needed"
            )
        if feature_version != FEATURE_VERSION:
            raise FeatureVersionError(
                f"the model has feature version {feature_version}, and {FEATURE_VERSION} is needed"
            )
        if zlib.crc32(memoryview(buffer)[_PREAMBLE.size :]) != checksum:
            raise ModelFormatError("the model file is damaged: its checksum is wrong")
        table_start = _PREAMBLE.size + metadata_size
        try:
            metadata_json = bytes(buffer[_PREAMBLE.size : table_start])
            metadata = msgspec.json.decode(metadata_json, type=ModelMetadata)
            body = memoryview(buffer)[table_start:]
            table_size = len(body) - sum(metadata.evidence_sizes)
            table = np.frombuffer(body[:table_size], ENTRY_DTYPE)
            evidence = Evidence.decode(body[table_size:], metadata.evidence_sizes)
        except (ValueError, msgspec.DecodeError) as error:
            raise ModelFormatError(f"the model file is damaged: {error}") from error
        if len(table) < 4 or len(table).bit_count() != 1:
            raise ModelFormatError("the model file is damaged: its table has a wrong size")
        return cls(metadata, Vocabulary(table), evidence)

    def to_bytes(self) -> bytes:
        metadata_json = msgspec.json.encode(self.metadata)
        metadata_json += b" " * (-(_PREAMBLE.size + len(metadata_json)) % _ALIGNMENT)
        arrays = self.vocabulary.table, *self.evidence.get_arrays()
        chunks = [
            memoryview(metadata_json),
            *(array.ravel().view(np.uint8).data for array in arrays),
        ]
        checksum = 0
        for chunk in chunks:
            checksum = zlib.crc32(chunk, checksum)
        fields = (_MAGIC, FORMAT_VERSION, FEATURE_VERSION, len(metadata_json), checksum)
        return b"".join([_PREAMBLE.pack(*fields), *chunks])

    def score_message(self, message: ParsedMessage) -> Score:
        analysis = analyze_message(message, self.verifier)
        return self.score_features(analysis.features, analysis.source)

    def score_features(
        self,
        features: Features,
        source: Source | None = None,
        weights: NDArray[np.float32] | None = None,
    ) -> Score:
        """Without `source`, the score is that of the log odds alone, with no adjustments.

        `weights` is `vocabulary.get_weights(features)`, if the caller has it.
        """
        if not self.is_ready:
            adjustments = adjust_untrained_score(source) if source else []
            return Score(0.0, apply_adjustments(0.0, adjustments), tuple(adjustments))
        metadata = self.metadata
        if weights is None:
            weights = self.vocabulary.get_weights(features)
        total = float(np.add.reduce(weights, dtype=np.float64))
        log_odds = metadata.bias + total * self.get_length_scale(len(features))
        score = metadata.calibration.compute_score(log_odds)
        if source is None:
            return Score(log_odds, score)
        adjustments = self.evidence.adjust_score(score, features, source, self._trust[source.kind])
        return Score(log_odds, apply_adjustments(score, adjustments), tuple(adjustments))

    def get_length_scale(self, feature_count: int) -> float:
        """Return the factor on each weight in a message with `feature_count` features."""
        return math.pow(max(feature_count, 1), -self.metadata.length_exponent)
