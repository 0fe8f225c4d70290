"""Checks of the database for /healthz and /metrics, which must answer while it does not."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

from nbmilter.storage import Store
from nbmilter.storage.database import StoreError

TIMEOUT_SECONDS = 3.0
# Anyone may request /healthz, and each write check briefly takes the lock that mail needs.
_WRITE_CHECK_INTERVAL_SECONDS = 1.0


class StoreTotals(NamedTuple):
    quarantine_messages: int
    quarantine_bytes: int
    training: Counter[str]


class StoreMonitor:
    """Safe to share between threads."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._read = _SharedCall(self._query_totals)
        self._write = _SharedCall(self._check_write)
        self._last_write_time = float("-inf")

    def read_totals(self) -> StoreTotals | None:
        """Return None if the database fails, or does not answer within TIMEOUT_SECONDS."""
        return self._read.get_result()

    def is_available(self) -> bool:
        """Whether the database answers reads, and would accept a quarantine write."""
        return self.read_totals() is not None and self._write.get_result() is not None

    def _query_totals(self) -> StoreTotals:
        return StoreTotals(*self._store.quarantine.get_usage(), self._store.samples.get_totals())

    def _check_write(self) -> bool:
        if time.monotonic() - self._last_write_time > _WRITE_CHECK_INTERVAL_SECONDS:
            self._store.quarantine.wait_until_writable()
            self._last_write_time = time.monotonic()
        return True


class _SharedCall[T]:
    """Runs `function` in one thread. Callers share a call in progress, and its deadline."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._executor = ThreadPoolExecutor(1, "store-monitor")
        self._lock = threading.Lock()
        self._future: Future[T] | None = None
        self._deadline = 0.0

    def get_result(self) -> T | None:
        """Return None after a timeout or a storage error."""
        with self._lock:
            if self._future is None or self._future.done():
                self._future = self._executor.submit(self._function)
                self._deadline = time.monotonic() + TIMEOUT_SECONDS
            future, deadline = self._future, self._deadline
        wait([future], max(0, deadline - time.monotonic()))
        try:
            return future.result() if future.done() else None
        except StoreError, OSError:
            return None
