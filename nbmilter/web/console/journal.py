"""The journal page, and the shadow mode page that lists disagreements with another filter."""

from dataclasses import replace

from aiohttp import web

from nbmilter.enums import ACTION_VALUES, SCORED_ACTIONS
from nbmilter.storage.journal.entries import DISAGREEMENTS, JournalFilter
from nbmilter.storage.journal.hourly_statistics import JournalStatistics
from nbmilter.storage.schema import held_messages
from nbmilter.storage.search.terms import MAX_SEARCH_CHARACTERS, sanitize_searchable_text
from nbmilter.web.console.charts import get_period_start
from nbmilter.web.console.overview import get_period_days
from nbmilter.web.console.request_context import PAGE_SIZE, RequestContext


def show_journal(context: RequestContext) -> web.Response:
    # `context.fields` has a space for each soft hyphen, which would split a pasted word.
    raw_text = context.request.query.get("q", "")
    search_text = sanitize_searchable_text(raw_text, 2 * MAX_SEARCH_CHARACTERS).strip()
    if search_text:
        context.fields["q"] = search_text
    journal_filter = JournalFilter(
        text=search_text,
        action=context.get_choice("action", ("", *ACTION_VALUES)),
        since=context.get_day_start("since"),
        until=context.get_day_start("until", offset_days=1),
        min_score=context.get_score("min_score"),
        max_score=context.get_score("max_score"),
    )
    is_filtered = replace(journal_filter, text="", action="") != JournalFilter()
    return context.render_page(
        "journal.html",
        search_text=search_text,
        actions=ACTION_VALUES,
        is_filtered=is_filtered,
        **_load_page(context, journal_filter),
    )


def show_disagreements(context: RequestContext) -> web.Response:
    days = get_period_days(context)
    since = get_period_start(days)
    only = context.get_choice("only", ("", *DISAGREEMENTS))
    journal_filter = JournalFilter(since=since, verdicts=(only,) if only else DISAGREEMENTS)
    verdicts = JournalStatistics.merge_all(
        context.store.journal.read_statistics(since).values()
    ).verdicts
    return context.render_page(
        "compare.html",
        days=days,
        only=only,
        verdicts=verdicts,
        **_load_page(context, journal_filter),
    )


def _load_page(context: RequestContext, journal_filter: JournalFilter) -> dict[str, object]:
    entries_by_id = context.store.journal.find_entries(
        journal_filter, limit=PAGE_SIZE + 1, below=context.get_integer("after")
    )
    entries = dict(list(entries_by_id.items())[:PAGE_SIZE])
    ids = {entry.quarantine_id for entry in entries.values()}
    messages = context.store.quarantine.select_messages(
        held_messages.select().where(held_messages.c.id.in_(ids))
    )
    return {
        "entries": entries,
        "arrival_actions": SCORED_ACTIONS,
        "ids_with_copy": context.store.journal.copies.select_ids_with_copy(list(entries)),
        "quarantined_ids": {message.id for message in messages},
        "next_cursor": list(entries_by_id)[PAGE_SIZE - 1]
        if len(entries_by_id) > PAGE_SIZE
        else None,
    }
