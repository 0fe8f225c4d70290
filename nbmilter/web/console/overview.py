"""The overview page: traffic, scores, model readiness and corrections."""

from aiohttp import web

from nbmilter.config.reload_error import get_reload_error
from nbmilter.enums import SCORED_ACTIONS
from nbmilter.quarantine.digest import get_missing_digest_settings
from nbmilter.storage.journal.hourly_statistics import JournalStatistics
from nbmilter.training.estimates import describe_estimates
from nbmilter.web.console.charts import build_score_chart, build_traffic_chart, get_period_start
from nbmilter.web.console.request_context import RequestContext


def get_period_days(context: RequestContext) -> int:
    """Return the length of the requested reporting period."""
    return int(context.get_choice("days", ("7", "1", "30")))


def show_overview(context: RequestContext) -> web.Response:
    store, days = context.store, get_period_days(context)
    since = get_period_start(days)
    hourly_statistics = store.journal.read_statistics(since)
    total = JournalStatistics.merge_all(hourly_statistics.values())
    message_count, used_bytes = store.quarantine.get_usage()
    model = context.model.get_model()
    return context.render_page(
        "overview.html",
        reload_error=get_reload_error(),
        days=days,
        actions=total.actions,
        action_names=[action.value for action in SCORED_ACTIONS],
        total=sum(total.actions.get(action, 0) for action in SCORED_ACTIONS),
        traffic=build_traffic_chart(hourly_statistics, since, days),
        scores=build_score_chart(total.scores, context.settings.thresholds),
        model=model,
        estimates=describe_estimates(model),
        status=context.training_service.get_status(),
        corrections=store.samples.count_corrections_since(since),
        message_count=message_count,
        used_bytes=used_bytes,
        missing_digest_settings=get_missing_digest_settings(context.settings),
    )
