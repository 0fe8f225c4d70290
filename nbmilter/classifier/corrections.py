"""Fitting corrections so that they change the verdict of near-duplicates, and of little else.

A corrected sample's weight is raised in steps, until a copy of it would get the corrected verdict.
The extra counts go mostly to its rare features, which unrelated mail does not have.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.counting import (
    ColumnIndex,
    count_features,
    merge_features,
    select_top_indices,
)
from nbmilter.classifier.features import FIRST_FIELD, Features
from nbmilter.classifier.model import Calibration
from nbmilter.classifier.sample_weights import (
    compute_length_scales,
    compute_log_ratios,
    compute_smoothing,
)
from nbmilter.classifier.training_set import (
    BoolArray,
    FeatureBatch,
    FloatArray,
    IndexArray,
    TrainingSet,
)

# The sample weights that are added in turn while the verdict is still wrong.
STEPS = 0.1 * 1.7 ** np.arange(26)
SAFETY_LOG_ODDS = 1.0
# A copy has another greeting, and so lacks about this many of the text's features.
GREETING_FEATURES = 35
# A feature with a higher document frequency gets a decreasing fraction of each step.
MAX_RARE_FREQUENCY = 3
# The fraction of a full vocabulary that may be replaced by the features of corrections.
MAX_VOCABULARY_FRACTION = 0.1

Counts = NDArray[np.float32]


def compute_selection_scores(counts: NDArray[np.floating], frequencies: FloatArray) -> FloatArray:
    """Return how much each feature moves the log odds, summed over all samples."""
    selection_scores: FloatArray = np.abs(compute_log_ratios(counts, frequencies)) * frequencies
    return selection_scores


class _IndexedBatch(NamedTuple):
    """A batch of corrections, with the values that are the same in every step."""

    batch: FeatureBatch
    # One entry per feature of `batch`:
    column_indices: IndexArray
    cells: IndexArray  # The index into the flattened counts, for the sample's label.
    step_fractions: NDArray[np.float32]
    smoothing: NDArray[np.float32]
    copy_fractions: NDArray[np.float32]  # Of the weight that a copy keeps, signed by the label.


class CorrectionFitter:
    """Holds a vocabulary and its counts[label, column], and changes both."""

    def __init__(
        self,
        samples: TrainingSet,
        columns: ColumnIndex,
        counts: Counts,
        calibration: Calibration,
        excluded_weights: FloatArray,
    ) -> None:
        self.columns = columns
        self.counts = counts
        self._samples = samples
        _, unsure, spam, _, highest_score = calibration.log_odds
        required_log_odds = np.where(samples.is_spam, spam, -unsure) + SAFETY_LOG_ODDS
        scales = compute_length_scales(samples)
        self._required_sums = required_log_odds / scales
        # Confirming a spam that was imported must not lower its score.
        self._sums_as_imports = self._sum_excluded_spam(excluded_weights).clip(
            max=highest_score / scales
        )
        failing = [
            batch.sample_indices[self._find_failing(self._index_batch(batch))]
            for batch in samples.iterate_batches(np.flatnonzero(samples.is_correction))
        ]
        self._failing = np.concatenate([np.zeros(0, np.intp), *failing])

    def find_unknown_features(self, max_count: int) -> Features:
        """Return the misclassified corrections' features to add to `max_count` known ones."""
        unknown = []
        max_added_count = int(max_count * MAX_VOCABULARY_FRACTION)
        for batch in self._samples.iterate_batches(self._failing):
            unknown.append(batch.features[self.columns.find_columns(batch) == 0])
            if sum(map(len, unknown)) > 10 * max_added_count:
                break
        # The sorted order has words first, and favours no correction.
        return merge_features(unknown)[:max_added_count]

    def extend_vocabulary(self, sample_weights: FloatArray, max_count: int) -> None:
        """Add the features of the corrections that are still misclassified."""
        added = self.find_unknown_features(max_count)
        if not len(added):
            return
        # Some are common features that were excluded as neutral, so count over all samples.
        models = np.stack([np.ones(len(sample_weights)), sample_weights])
        sample_counts, counts = count_features(self._samples, ColumnIndex(added), models)[:, :, 1:]
        previous = self.columns
        selection_scores = compute_selection_scores(self.counts, previous.frequencies)
        retained = select_top_indices(selection_scores[1:], max_count - len(added))
        features = np.concatenate([previous.features[retained], added])
        frequencies = np.concatenate(
            [previous.frequencies[retained + 1], sample_counts.sum(axis=0)]
        )
        order = np.argsort(features, kind="stable")
        self.columns = ColumnIndex(features[order], frequencies[order])
        joined = np.concatenate([self.counts[:, retained + 1], counts], axis=1)
        self.counts = np.concatenate([self.counts[:, :1], joined[:, order]], axis=1)

    def rank_evictable_features(self, max_count: int) -> Features:
        """Return the features that later corrections may replace, the least useful first."""
        selection_scores = compute_selection_scores(self.counts, self.columns.frequencies)[1:]
        indices = select_top_indices(-selection_scores, int(max_count * MAX_VOCABULARY_FRACTION))
        return self.columns.features[indices[np.argsort(selection_scores[indices], kind="stable")]]

    def reinforce_corrections(self) -> None:
        self.counts = np.ascontiguousarray(self.counts)
        flat_counts = self.counts.reshape(-1)
        # Each item has a batch and the mask of its samples that are still misclassified.
        items = [
            (self._index_batch(batch), np.ones(len(batch.sizes), np.bool_))
            for batch in self._samples.iterate_batches(self._failing)
        ]
        for step in STEPS.astype(np.float32):
            for indexed, is_failing in items:
                increments = (step * is_failing).repeat(indexed.batch.sizes)
                np.add.at(flat_counts, indexed.cells, increments * indexed.step_fractions)
            for indexed, is_failing in items:
                is_failing &= self._find_failing(indexed)
            items = [_drop_passed_samples(*item) for item in items if item[1].any()]

    def _sum_excluded_spam(self, excluded_weights: FloatArray) -> FloatArray:
        """Sum the weights of each spam excluded from the epochs, as if it had been included."""
        sums = np.full(len(self._samples), -np.inf)
        for batch in self._samples.iterate_batches(
            np.flatnonzero(excluded_weights * self._samples.is_spam)
        ):
            column_indices = self.columns.find_columns(batch)
            included_counts = self.counts.take(column_indices, axis=1)
            included_counts[1] += excluded_weights[batch.sample_indices].repeat(batch.sizes)
            sums[batch.sample_indices] = batch.sum_by_sample(
                compute_log_ratios(included_counts, self.columns.frequencies[column_indices])
            )
        return sums

    def _index_batch(self, batch: FeatureBatch) -> _IndexedBatch:
        column_indices = self.columns.find_columns(batch)
        frequencies = self.columns.frequencies.take(column_indices).astype(np.float32)
        is_spam = self._samples.is_spam[batch.sample_indices]
        rarities = MAX_RARE_FREQUENCY / frequencies.clip(MAX_RARE_FREQUENCY)
        # A copy shares no rare header feature, and lacks a fraction of the rare text features.
        is_rare = frequencies <= MAX_RARE_FREQUENCY
        is_rare_text = is_rare & (batch.features < FIRST_FIELD)
        rare_text_counts = batch.sum_by_sample(is_rare_text.astype(np.float32))
        kept_fractions = 1 - GREETING_FEATURES / rare_text_counts.clip(min=GREETING_FEATURES)
        copy_fractions = ~is_rare + is_rare_text * kept_fractions.repeat(batch.sizes)
        return _IndexedBatch(
            batch,
            column_indices,
            column_indices + (is_spam * self.columns.count).repeat(batch.sizes),
            rarities * rarities * rarities * (column_indices > 0),
            compute_smoothing(frequencies),
            copy_fractions * np.where(is_spam, 1, -1).astype(np.float32).repeat(batch.sizes),
        )

    def _find_failing(self, indexed: _IndexedBatch) -> BoolArray:
        """Return for each sample whether it, or a copy of it, scores too far from its label."""
        batch = indexed.batch
        ham, spam = self.counts.take(indexed.column_indices, axis=1) + indexed.smoothing
        weights = np.log(spam / ham)
        copy_margins = batch.sum_by_sample(weights * indexed.copy_fractions)
        is_failing: BoolArray = copy_margins < self._required_sums[batch.sample_indices]
        is_failing |= batch.sum_by_sample(weights) < self._sums_as_imports[batch.sample_indices]
        return is_failing


def _drop_passed_samples(
    indexed: _IndexedBatch, is_failing: BoolArray
) -> tuple[_IndexedBatch, BoolArray]:
    """Return the arguments without the samples that have passed, once those are half of them."""
    if is_failing.mean() > 0.5:
        return indexed, is_failing
    sample_indices, sizes, features = indexed.batch
    arrays: tuple[NDArray[Any], ...] = indexed[1:]
    is_kept = is_failing.repeat(sizes)
    batch = FeatureBatch(sample_indices[is_failing], sizes[is_failing], features[is_kept])
    return _IndexedBatch(batch, *(array[is_kept] for array in arrays)), is_failing[is_failing]
