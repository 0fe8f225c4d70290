"""Expiry cutoffs that no jump of the system clock can advance.

A forward jump is indistinguishable from downtime, so neither counts toward the age of anything.
The store records the intervals of system time during which nbmilter ran. The cutoff for a
`max_age` is the lowest time that the clock showed in the last `max_age` seconds of those intervals,
so whatever has an earlier timestamp is at least that old, whichever clock was right.
"""

import logging
import math
import time
from typing import NamedTuple

import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.key_values import KeyValueStore
from nbmilter.storage.schema import journal, label_events

log = logging.getLogger(__name__)

# The largest difference between two readings that counts as elapsed time. The daemon's expiry job
# reads the clock every 5 minutes.
MAX_STEP_SECONDS = 900
MAX_INTERVALS = 100
_MIN_SAVED_STEP_SECONDS = 60
_INTERVALS_KEY = "uptime_intervals"


class Interval(NamedTuple):
    start: float
    end: float


class RetentionClock:
    def __init__(self, database: Database, key_values: KeyValueStore) -> None:
        self._database = database
        self._key_values = key_values

    def load_intervals(self) -> list[Interval]:
        """Return the intervals in the order of recording, and store the first if there is none."""
        stored = self._key_values.get(_INTERVALS_KEY)
        if stored is None:
            timestamp = self._find_last_activity() or time.time()
            stored = self._key_values.setdefault(_INTERVALS_KEY, [Interval(timestamp, timestamp)])
        return [Interval(*pair) for pair in stored]

    def compute_cutoff(self, max_age: float) -> float:
        """Record the current time, and return the timestamp below which `max_age` has passed."""
        first, *later_intervals = self._record_current_time()
        cutoff, remaining_seconds = math.inf, max_age
        for start, end in reversed(later_intervals):
            if remaining_seconds <= end - start:
                return min(cutoff, end - remaining_seconds)
            # The clock jumped some time before the reading at `start`.
            cutoff = min(cutoff, start - MAX_STEP_SECONDS)
            remaining_seconds -= end - start
        return min(cutoff, first.end - remaining_seconds)

    def _record_current_time(self) -> list[Interval]:
        # Two processes may overwrite each other's reading. The next one restores it.
        intervals, now = self.load_intervals(), time.time()
        start, end = intervals[-1]
        step = now - end
        if abs(step) <= MAX_STEP_SECONDS:
            intervals[-1] = Interval(min(start, now), now)
        else:
            log.warning(
                "the clock moved by %+.1f hours since it was last read. If nbmilter was not "
                "stopped, check the system time. The difference does not count toward any expiry",
                step / 3600,
            )
            intervals.append(Interval(now, now))
        if len(intervals) > MAX_INTERVALS:
            intervals[:2] = [_merge_intervals(*intervals[:2])]
        if abs(step) >= _MIN_SAVED_STEP_SECONDS:
            self._key_values.set(_INTERVALS_KEY, intervals)
        return intervals

    def _find_last_activity(self) -> float | None:
        """Return the newest timestamp of a training sample or a journal row, if there is one."""
        with self._database.connect() as connection:
            timestamps = [
                connection.scalar(sql.select(table.c.time).order_by(table.c.id.desc()).limit(1))
                for table in (label_events, journal)
            ]
        return max(filter(None, timestamps), default=None)


def _merge_intervals(first: Interval, second: Interval) -> Interval:
    """Return one interval with the total duration of both, which gives no later cutoff."""
    first_duration, second_duration = first.end - first.start, second.end - second.start
    start = min(first.start, second.start - first_duration)
    return Interval(start, start + first_duration + second_duration)
