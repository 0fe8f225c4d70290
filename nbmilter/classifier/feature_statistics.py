"""What a fit knows about each feature, so that corrections can be applied to it without a refit."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.counting import ColumnIndex, select_top_indices
from nbmilter.classifier.features import Features
from nbmilter.classifier.training_set import FloatArray

# `frequency` is the document frequency, and `counts` has the weighted count of each label.
STATISTICS_DTYPE = np.dtype([("feature", "<u4"), ("frequency", "<f4"), ("counts", "<f4", 2)])
# Beyond the vocabulary, only the most frequent features are kept. The others count as unseen.
MAX_FREQUENT_FEATURES = 500_000

StatisticsTable = NDArray[Any]


class FeatureStatistics(NamedTuple):
    table: StatisticsTable  # Sorted by feature.
    eviction_order: Features  # The features of the vocabulary that corrections may replace.

    def find_rows(self, features: Features) -> StatisticsTable:
        """Return a row for each of `features`, with zeros for an unknown one."""
        rows = np.zeros(len(features), STATISTICS_DTYPE)
        rows["feature"] = features
        if len(self.table):
            nearest = self.table.take(self.table["feature"].searchsorted(features), mode="clip")
            is_known = nearest["feature"] == features
            rows[is_known] = nearest[is_known]
        return rows


class StatisticsCollector:
    def __init__(self) -> None:
        self._frequent = np.zeros(0, STATISTICS_DTYPE)

    def add_features(self, features: Features, frequencies: FloatArray, counts: FloatArray) -> None:
        """Add one hash range, given `counts[label, feature]`."""
        indices = np.flatnonzero(frequencies > 1)
        table = np.concatenate(
            [
                self._frequent,
                _build_table(features[indices], frequencies[indices], counts[:, indices]),
            ]
        )
        self._frequent = table.take(
            select_top_indices(np.asarray(table["frequency"], np.float64), MAX_FREQUENT_FEATURES)
        )

    def build_statistics(
        self, columns: ColumnIndex, counts: NDArray[np.float32], eviction_order: Features
    ) -> FeatureStatistics:
        """Merge the frequent features with the final vocabulary, which takes precedence."""
        vocabulary = _build_table(columns.features, columns.frequencies[1:], counts[:, 1:])
        table = np.concatenate([vocabulary, self._frequent])
        _, first_indices = np.unique(table["feature"], return_index=True)
        return FeatureStatistics(table.take(first_indices), eviction_order)


def _build_table(
    features: Features, frequencies: FloatArray, counts: NDArray[np.floating]
) -> StatisticsTable:
    table = np.empty(len(features), STATISTICS_DTYPE)
    table["feature"], table["frequency"], table["counts"] = features, frequencies, counts.T
    return table
