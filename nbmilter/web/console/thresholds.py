"""The thresholds page, which applies candidate thresholds to the last 7 days' scores."""

from collections import Counter
from collections.abc import Sequence

from aiohttp import web
from msgspec.structs import asdict, replace

from nbmilter.config.policy import Thresholds
from nbmilter.config.reload_error import get_reload_error
from nbmilter.config.values import KeyConflictError
from nbmilter.storage.journal.hourly_statistics import JournalStatistics
from nbmilter.web.console.charts import build_score_chart, get_disposition, get_period_start
from nbmilter.web.console.request_context import RequestContext


def show_thresholds(context: RequestContext) -> web.Response:
    current = context.settings.thresholds
    candidate = Thresholds(
        **{
            name: _round_threshold(context.get_score(name)) if name in context.fields else threshold
            for name, threshold in asdict(current).items()
        }
    )
    try:
        # This validates the whole settings, including the overrides under `recipients`.
        replace(context.settings, thresholds=candidate)
        conflict = None
    except KeyConflictError as error:
        conflict = f"{error.key}: {error}"
    week = JournalStatistics.merge_all(
        context.store.journal.read_statistics(get_period_start(7)).values()
    )
    return context.render_page(
        "thresholds.html",
        reload_error=get_reload_error(),
        thresholds=asdict(candidate),
        is_changed=candidate != current,
        conflict=conflict,
        chart=build_score_chart(week.scores, candidate),
        before=_count_dispositions(week.scores, current),
        after=_count_dispositions(week.scores, candidate),
        released=_count_dispositions(week.released_scores, candidate),
    )


def _round_threshold(score: float | None) -> float | None:
    """Round `score` to the score resolution of 0.1. A threshold of 0 is not a valid setting."""
    return None if score is None else max(0.1, round(score, 1))


def _count_dispositions(counts: Sequence[int], thresholds: Thresholds) -> Counter[str]:
    dispositions: Counter[str] = Counter()
    for bucket, count in enumerate(counts):
        dispositions[get_disposition(bucket / 10, thresholds)] += count
    return dispositions
