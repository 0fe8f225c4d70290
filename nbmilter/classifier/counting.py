"""Feature selection, and weighted feature counts."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.features import FEATURE_DTYPE, Features
from nbmilter.classifier.training_set import FeatureBatch, FloatArray, IndexArray, TrainingSet
from nbmilter.classifier.vocabulary import Vocabulary

# Features are counted one hash range at a time, so memory is independent of the sample count.
FEATURES_PER_RANGE = 3_000_000

# Maps features, their document frequencies and their counts by label to selection scores.
SelectionScorer = Callable[[Features, FloatArray, FloatArray], FloatArray]


def select_features(
    samples: TrainingSet,
    sample_weights: FloatArray,
    score_features: SelectionScorer,
    max_count: int,
) -> tuple[Features, FloatArray]:
    """Return the features with the top positive scores, sorted, and their document frequencies."""
    selected = np.zeros(0, FEATURE_DTYPE)
    selected_scores = selected_frequencies = np.zeros(0)
    by_label = np.stack([sample_weights * ~samples.is_spam, sample_weights * samples.is_spam])
    for keys in _iterate_occurrences(samples):
        halves = keys.view("<u4")
        sample_indices, features = halves[0::2].astype(np.intp), halves[1::2]
        starts = np.flatnonzero(np.concatenate([[True], features[1:] != features[:-1]]))
        counts = np.stack([np.add.reduceat(row.take(sample_indices), starts) for row in by_label])
        features = features[starts]
        frequencies = np.diff(starts, append=len(keys)).astype(np.float64)
        selection_scores = score_features(features, frequencies, counts)
        positive = np.flatnonzero(selection_scores > 0)
        selected = np.concatenate([selected, features[positive]])
        selected_scores = np.concatenate([selected_scores, selection_scores[positive]])
        selected_frequencies = np.concatenate([selected_frequencies, frequencies[positive]])
        retained = select_top_indices(selected_scores, max_count)
        selected, selected_scores, selected_frequencies = (
            selected[retained],
            selected_scores[retained],
            selected_frequencies[retained],
        )
    return selected, selected_frequencies


def select_top_indices(selection_scores: FloatArray, max_count: int) -> IndexArray:
    """Return the indices of the `max_count` largest scores, sorted. Ties go to the lower index."""
    if len(selection_scores) <= max_count:
        return np.arange(len(selection_scores))
    min_score = np.partition(selection_scores, -max_count)[-max_count]
    retained = selection_scores > min_score
    retained[np.flatnonzero(selection_scores == min_score)[: max_count - retained.sum()]] = True
    return np.flatnonzero(retained)


def merge_features(arrays: Iterable[Features]) -> Features:
    """Return the distinct features of `arrays`, sorted. `np.unique` takes ten times as long."""
    features = np.sort(np.concatenate([np.zeros(0, FEATURE_DTYPE), *arrays]))
    return np.concatenate([features[:1], features[1:][features[1:] != features[:-1]]])


def _iterate_occurrences(samples: TrainingSet) -> Iterator[NDArray[np.uint64]]:
    """Yield sorted arrays of `feature << 32 | sample_index`, one for each hash range."""
    total = int(samples.sizes.sum())
    if not total:
        return
    range_count = 1 + total // FEATURES_PER_RANGE
    probe = np.sort(np.concatenate(samples.features[:: 4 * range_count]))
    bounds = probe[np.arange(1, range_count) * len(probe) // range_count] if len(probe) else probe
    boundaries = np.zeros((len(bounds) + 2, len(samples)), np.int32)
    for index, features in enumerate(samples.features):
        boundaries[1:-1, index] = features.searchsorted(bounds)
    boundaries[-1] = samples.sizes
    for starts, ends in pairwise(boundaries):
        spans = zip(samples.features, starts.tolist(), ends.tolist(), strict=True)
        keys = np.concatenate([features[start:end] for features, start, end in spans], dtype="<u8")
        keys <<= np.uint64(32)
        keys |= np.arange(len(samples), dtype=np.uint32).repeat(ends - starts)
        keys.sort()
        if len(keys):
            yield keys


class ColumnIndex:
    """Maps sorted features to the columns from 1. Unknown features map to column 0."""

    def __init__(self, features: Features, frequencies: FloatArray | None = None) -> None:
        self.features = features
        self.count = len(features) + 1
        self.frequencies = np.zeros(self.count)  # Document frequencies, if given.
        if frequencies is not None:
            self.frequencies[1:] = frequencies
        self._column_table = Vocabulary.build(features, np.arange(1.0, self.count))

    def find_columns(self, batch: FeatureBatch) -> IndexArray:
        return self._column_table.get_weights(batch.features).astype(np.intp)

    def build_vocabulary(self, weights: NDArray[np.float32]) -> Vocabulary:
        """Return the vocabulary that has the given weight for each column."""
        table = self._column_table.table.copy()
        table["weight"] = weights[table["weight"].astype(np.intp)]
        return Vocabulary(table)


def count_features(
    samples: TrainingSet, columns: ColumnIndex, sample_weights: FloatArray
) -> NDArray[np.float32]:
    """Return counts[model, label, column], given sample_weights[model, sample]. 1 is spam."""
    counts = np.zeros((len(sample_weights), 2 * columns.count), np.float32)
    for batch in samples.iterate_batches(np.flatnonzero(sample_weights.any(axis=0))):
        cells = columns.find_columns(batch) + (
            samples.is_spam[batch.sample_indices] * columns.count
        ).repeat(batch.sizes)
        for row, model_weights in zip(
            counts, sample_weights[:, batch.sample_indices].astype(np.float32), strict=True
        ):
            np.add.at(row, cells, model_weights.repeat(batch.sizes))
    by_label = counts.reshape(len(sample_weights), 2, columns.count)
    by_label[:, :, 0] = 0
    return by_label


def sum_weights(
    samples: TrainingSet, indices: IndexArray, columns: ColumnIndex, weights: NDArray[np.float32]
) -> FloatArray:
    """Return the sum of feature weights for each sample at `indices`, and 0 for the others."""
    sums = np.zeros(len(samples))
    for batch in samples.iterate_batches(indices):
        sums[batch.sample_indices] = batch.sum_by_sample(weights.take(columns.find_columns(batch)))
    return sums
