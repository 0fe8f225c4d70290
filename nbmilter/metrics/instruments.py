"""Metric types whose values are stored in a SharedTable, and aggregated when scraped."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

lazy from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from nbmilter.metrics.shared_memory import SharedTable


class SharedCounter:
    """A counter with one label, whose possible values are `label_values`."""

    def __init__(
        self,
        table: SharedTable,
        name: str,
        description: str,
        label: str,
        label_values: Sequence[str],
    ) -> None:
        self._table = table
        self._family = name, description
        self._label = label
        self._columns = {value: table.reserve_columns(1) for value in label_values}

    def add(self, label_value: str, amount: int = 1) -> None:
        self._table.process_row[self._columns[label_value]] += amount

    def collect(self) -> Metric:
        family = CounterMetricFamily(*self._family, labels=[self._label])
        for label_value, column in self._columns.items():
            family.add_metric([label_value], self._table.sum_column(column))
        return family


class SharedHistogram:
    def __init__(
        self, table: SharedTable, name: str, description: str, upper_bounds: Sequence[float]
    ) -> None:
        self._table = table
        self._family = name, description
        self._upper_bounds = upper_bounds
        self._first_column = table.reserve_columns(len(upper_bounds) + 1)
        self._sum_column = table.reserve_columns(1)

    def observe(self, value: float) -> None:
        row = self._table.process_row
        row[self._first_column + bisect_left(self._upper_bounds, value)] += 1
        row[self._sum_column] += value

    def collect(self) -> Metric:
        columns = range(self._first_column, self._sum_column)
        counts = accumulate(map(self._table.sum_column, columns))
        buckets = list(zip([*map(str, self._upper_bounds), "+Inf"], counts, strict=True))
        total = self._table.sum_column(self._sum_column)
        return HistogramMetricFamily(*self._family, buckets, total)


class SharedFlag:
    """A gauge that is 1 while any process has set it."""

    def __init__(self, table: SharedTable, name: str, description: str) -> None:
        self._table = table
        self._family = name, description
        self._column = table.reserve_columns(1)

    def set(self, value: bool) -> None:
        self._table.process_row[self._column] = float(value)

    def is_set(self) -> bool:
        return self._table.sum_column(self._column) > 0

    def collect(self) -> Metric:
        return GaugeMetricFamily(*self._family, value=self.is_set())


class Heartbeat:
    """When each process was last responsive. The supervisor reads it; it is not exported."""

    def __init__(self, table: SharedTable) -> None:
        self._table = table
        self._column = table.reserve_columns(1)

    def record_timestamp(self, row_index: int) -> None:
        self._table.rows[row_index][self._column] = time.monotonic()

    def get_age_seconds(self, row_index: int) -> float:
        return time.monotonic() - self._table.rows[row_index][self._column]
