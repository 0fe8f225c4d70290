"""Chart geometry, in percent of the chart's width and height. Templates render the SVG."""

import math
import time
from collections.abc import Mapping, Sequence
from datetime import date, datetime
from itertools import pairwise
from typing import NamedTuple

from nbmilter.config.policy import Thresholds
from nbmilter.enums import SCORED_ACTIONS, Action, Classification
from nbmilter.filtering.thresholds import find_reached_level
from nbmilter.storage.journal.hourly_statistics import (
    DAY,
    HOUR,
    SCORE_STEPS,
    JournalStatistics,
    floor_to_hour,
)
from nbmilter.util.text import format_count

_MAX_TIME_LABELS = 6


class Bar(NamedTuple):
    x: float
    width: float
    bottom: float
    height: float
    css_class: str
    title: str


class Tick(NamedTuple):
    position: float
    text: str


class Chart(NamedTuple):
    bars: list[Bar]
    y_ticks: list[Tick]
    x_ticks: list[Tick]
    markers: Sequence[Tick] = ()  # Vertical lines at the thresholds.

    @property
    def has_overlapping_markers(self) -> bool:
        """Whether the labels of two markers would overlap if they were in one row."""
        return any(
            right.position - left.position < (17 if right.position < 88 else 25)
            for left, right in pairwise(self.markers)
        )


def get_disposition(score: float, thresholds: Thresholds) -> str:
    """Return the action for `score`, or "unsure" for delivered mail that is labeled so."""
    level = find_reached_level(score, thresholds)
    return "unsure" if level.classification is Classification.UNSURE else level.action.value


def build_traffic_chart(
    hourly_statistics: Mapping[int, JournalStatistics], since: int, days: int
) -> Chart:
    """Return stacked message counts by action, with one bar per hour, 6 hours or day."""
    hours_per_bar = 1 if days == 1 else 6 if days <= 7 else 24
    periods: dict[tuple[date, int], dict[Action, int]] = {}
    for start in range(since, since + days * DAY, HOUR):
        local_time = datetime.fromtimestamp(start)
        period = (local_time.date(), local_time.hour // hours_per_bar * hours_per_bar)
        counts = periods.setdefault(period, dict.fromkeys(SCORED_ACTIONS, 0))
        if statistics := hourly_statistics.get(start):
            for action in SCORED_ACTIONS:
                counts[action] += statistics.actions.get(action, 0)
    step = _round_axis_step(max(sum(counts.values()) for counts in periods.values()) / 4)
    slot_width, bars, x_ticks = 100 / len(periods), [], []
    for index, ((day, hour), counts) in enumerate(periods.items()):
        name = f"{day.day} {day:%b}"
        period_label = name if hours_per_bar == 24 else f"{name} from {hour:02}:00"
        bottom = 0.0
        for action, count in counts.items():
            if height := 25 * count / step:
                title = f"{period_label}: {count:,} {action}"
                bars.append(
                    Bar(
                        (index + 0.14) * slot_width,
                        0.72 * slot_width,
                        bottom,
                        height,
                        action,
                        title,
                    )
                )
                bottom += height
        if hours_per_bar == 1 or hour == 0:
            x_ticks.append(
                Tick((index + 0.5) * slot_width, f"{hour:02}:00" if hours_per_bar == 1 else name)
            )
    y_ticks = [Tick(25 * n, _abbreviate_count(n * step)) for n in range(5)]
    return Chart(bars, y_ticks, x_ticks[:: math.ceil(len(x_ticks) / _MAX_TIME_LABELS)])


def build_score_chart(counts: Sequence[int], thresholds: Thresholds) -> Chart:
    """Return a histogram of scores. Its log scale keeps small counts near a threshold visible."""
    max_exponent = max(1, math.ceil(math.log10(max(*counts, 1))))

    def scale_count(count: int) -> float:
        return 100 * math.log1p(count) / math.log1p(10**max_exponent)

    slot_width = 100 / SCORE_STEPS
    bars = [
        Bar(
            (bucket + 0.1) * slot_width,
            0.8 * slot_width,
            0,
            scale_count(count),
            get_disposition(bucket / 10, thresholds),
            f"Score {bucket / 10:.1f}: {format_count(count, 'message')}",
        )
        for bucket, count in enumerate(counts)
        if count
    ]
    y_ticks = [
        Tick(scale_count(10**power), _abbreviate_count(10**power))
        for power in range(max_exponent + 1)
    ]
    x_ticks = [Tick((10 * score + 0.5) * slot_width, str(score)) for score in range(11)]
    markers = [
        Tick(10 * threshold * slot_width, f"{name} {threshold:.1f}")
        for name in Thresholds.__struct_fields__
        if (threshold := getattr(thresholds, name)) is not None
    ]
    return Chart(bars, [Tick(0, ""), *y_ticks], x_ticks, sorted(markers))


def get_period_start(days: int) -> int:
    """Return the start of the period of `days` days that ends with the current hour."""
    return floor_to_hour(time.time()) + HOUR - days * DAY


def _round_axis_step(min_step: float) -> int:
    power: int = 10 ** math.floor(math.log10(max(min_step, 1)))
    return next(step for n in (1, 2, 3, 4, 5, 6, 8, 10) if (step := n * power) >= min_step)


def _abbreviate_count(count: int) -> str:
    for suffix, factor in (("M", 10**6), ("k", 10**3)):
        if count >= factor:
            return f"{count / factor:g}{suffix}"
    return str(count)
