"""A table of floats in shared memory, with a row for each process and a column for each value.

Each process writes only its own row, so updates take no lock, and a replacement worker continues
from its predecessor's counts. Unlike prometheus-client's multiprocess files, this also works on a
full disk.
"""

import mmap

_BYTES_PER_VALUE = 8


class SharedTable:
    def __init__(self) -> None:
        self._column_count = 0
        self.rows: list[memoryview[float]] = []
        self.process_row: memoryview[float]

    def reserve_columns(self, count: int) -> int:
        """Return the index of the first of `count` new columns. Call before `allocate_rows`."""
        self._column_count += count
        return self._column_count - count

    def allocate_rows(self, process_count: int) -> None:
        """Replace the table with `process_count` zeroed rows. Call before forking."""
        width = self._column_count
        values = memoryview(mmap.mmap(-1, _BYTES_PER_VALUE * width * process_count)).cast("d")
        self.rows = [values[index * width :][:width] for index in range(process_count)]
        self.select_row(0)

    def select_row(self, row_index: int) -> None:
        """Direct this process's updates to the row at `row_index`."""
        self.process_row = self.rows[row_index]

    def sum_column(self, column: int) -> float:
        return sum(row[column] for row in self.rows)
