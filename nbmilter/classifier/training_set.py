"""The training samples as arrays: in canonical order, split into folds, and read in batches."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.features import FIRST_PHRASE, FIRST_WORD, Features, select_text_features
from nbmilter.classifier.sender import Source

FOLD_COUNT = 5
BATCH_SIZE = 128

IndexArray = NDArray[np.intp]
FloatArray = NDArray[np.float64]
BoolArray = NDArray[np.bool_]


@dataclass(frozen=True, slots=True)
class Example:
    fingerprint: str
    features: Features
    is_spam: bool
    is_correction: bool = False
    is_sent: bool = False  # Ham from a Sent folder.
    source: Source = field(default_factory=Source)


class FeatureBatch(NamedTuple):
    """The concatenated features of the samples at `sample_indices`."""

    sample_indices: IndexArray
    sizes: IndexArray
    features: Features

    def sum_by_sample(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """Sum `values`, which has one entry per feature, over each sample."""
        return np.add.reduceat(values, self.sizes.cumsum() - self.sizes)


class TrainingSet:
    """Examples sorted by fingerprint. Each one's random draws are seeded by its own content."""

    def __init__(self, examples: Sequence[Example], *, is_balanced: bool = True) -> None:
        self.order = sorted(range(len(examples)), key=lambda index: _get_sort_key(examples[index]))
        examples = [examples[index] for index in self.order]
        self.is_spam = np.array([example.is_spam for example in examples], np.bool_)
        self.is_correction = np.array([example.is_correction for example in examples], np.bool_)
        self.is_sent = np.array([example.is_sent for example in examples], np.bool_) & ~self.is_spam
        digests = (
            hashlib.blake2b(e.fingerprint.encode(), digest_size=8).digest() for e in examples
        )
        self._seeds = np.frombuffer(b"".join(digests), "<u8")
        self.features = [example.features for example in examples]
        self.sources = [example.source for example in examples]
        self.lengths = np.array([len(features) for features in self.features], np.intp)
        self.groups = np.array([_compute_group(features) for features in self.features], np.uint64)
        self.folds = (_generate_uniform(self.groups, 0) * FOLD_COUNT).astype(np.intp)
        if is_balanced:
            self._balance_sent_mail()
            self._balance_check_results()
        self.sizes = np.array([len(features) for features in self.features], np.intp)

    def __len__(self) -> int:
        return len(self.features)

    def draw_uniform(self, step: int) -> FloatArray:
        """Return a draw in [0, 1) per sample, independent of the other samples in the set."""
        return _generate_uniform(self._seeds, step)

    def iterate_batches(self, indices: IndexArray) -> Iterator[FeatureBatch]:
        """Yield the samples at `indices`, BATCH_SIZE at a time. Empty samples are skipped."""
        indices = indices[self.sizes[indices] > 0]
        for start in range(0, len(indices), BATCH_SIZE):
            sample_indices = indices[start : start + BATCH_SIZE]
            features = np.concatenate(
                [self.features[sample_index] for sample_index in sample_indices.tolist()]
            )
            yield FeatureBatch(sample_indices, self.sizes[sample_indices], features)

    def _balance_sent_mail(self) -> None:
        """Drop the header features of sent mail, and of an equal fraction of the spam.

        Sent mail lacks the headers of inbound mail. If all spam kept its headers, they would become
        evidence of spam.
        """
        if self.is_sent.any():
            fraction = self.is_sent.sum() / (~self.is_spam).sum()
            for index in np.flatnonzero(
                self.is_sent | (self.is_spam & (self.draw_uniform(1) < fraction))
            ):
                self.features[index] = select_text_features(self.features[index])

    def _balance_check_results(self) -> None:
        """Drop check results from samples of one label, until both have them equally often.

        Imported mail has none. If only the spam had been reported since, every result that
        arriving mail has, a DMARC pass too, would become evidence of spam.
        """
        has_results = np.array(
            [len(row) and row[0] < FIRST_WORD for row in self.features], np.bool_
        )
        fractions = np.array(
            [
                has_results[label].sum() / max(1, label.sum())
                for label in (~self.is_spam, self.is_spam)
            ]
        )
        if fractions.any():
            retained = (fractions.min() / fractions.clip(min=1e-9))[self.is_spam.astype(np.intp)]
            for index in np.flatnonzero(has_results & (self.draw_uniform(0) >= retained)):
                features = self.features[index]
                self.features[index] = features[features.searchsorted(FIRST_WORD) :]


def _get_sort_key(example: Example) -> tuple[str, bool, bool, bool]:
    return example.fingerprint, example.is_spam, example.is_correction, example.is_sent


def _compute_group(features: Features) -> int:
    """Return a min-hash of the text, which assigns most near-duplicates to the same fold."""
    words, phrases = features.searchsorted((FIRST_WORD, FIRST_PHRASE)).tolist()
    return sum(int(features[first]) for first in (words, phrases) if first < len(features))


def _generate_uniform(seeds: NDArray[np.uint64], step: int) -> FloatArray:
    """Return the output of the SplitMix64 generator at `step`, for each of `seeds`."""
    state = seeds + np.uint64((step + 1) * 0x9E3779B97F4A7C15 % (1 << 64))
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    draws: FloatArray = (state >> np.uint64(11)) / float(1 << 53)
    return draws
