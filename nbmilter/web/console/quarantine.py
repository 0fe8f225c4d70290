"""The quarantine pages: the administrator's list, a recipient's list, and one message."""

from typing import Any, cast, get_args

from aiohttp import web
from msgspec.structs import replace

from nbmilter.checks.authentication_results import describe_results
from nbmilter.errors import InvalidInputError
from nbmilter.filtering.scanner import Scanner
from nbmilter.filtering.snapshot import EMPTY_SNAPSHOT, Snapshot, load_snapshot
from nbmilter.mail.authentication import get_check_results
from nbmilter.mail.preview import MAX_PREVIEW_CHARACTERS, extract_preview
from nbmilter.quarantine.recipient_search import select_searched_recipients
from nbmilter.storage.quarantine.messages import normalize_recipient
from nbmilter.storage.quarantine.review import MessagePage, SortOrder
from nbmilter.storage.quarantine.trash import UNDO_PERIOD_SECONDS
from nbmilter.web.console.highlighting import highlight_text
from nbmilter.web.console.request_context import PAGE_SIZE, RequestContext
from nbmilter.web.console.sender_actions import find_sender_pattern

MAX_CONTRIBUTIONS = 14
MAX_HEADERS = 200


class SnapshotCache:
    """Keeps the scanner's snapshot between requests, so that each loads only the changes."""

    def __init__(self) -> None:
        self._snapshot = EMPTY_SNAPSHOT

    def refresh_snapshot(self, context: RequestContext) -> Snapshot:
        self._snapshot = load_snapshot(context.store, context.settings, self._snapshot)
        return self._snapshot


SNAPSHOT_CACHE_KEY = web.AppKey("snapshot_cache", SnapshotCache)


def show_quarantine(context: RequestContext) -> web.Response:
    view = context.get_choice("show", ("review", "confirmed"))
    order = cast(SortOrder, context.get_choice("order", get_args(SortOrder)))
    after, search_error = context.get_integer("after"), ""
    try:
        page = _search_messages(context, view, order, after)
    except InvalidInputError as error:
        page, search_error = MessagePage([], None), str(error)
    if after is not None and not page.messages:
        return context.redirect_to_first_page()
    message_count, used_bytes = context.store.quarantine.get_usage()
    return context.render_page(
        "quarantine.html",
        400 if search_error else 200,
        search_error=search_error,
        page=page,
        view=view,
        order=order,
        message_count=message_count - context.store.trash.count_messages(),
        used_bytes=used_bytes,
    )


def _search_messages(
    context: RequestContext, view: str, order: SortOrder, after: int | None
) -> MessagePage:
    """Return a page whose messages list only the recipients that the search names, if any."""
    text = context.get_text("q")
    while True:
        page = context.quarantine_service.search_messages(
            text, confirmed=view == "confirmed", order=order, after=after, size=PAGE_SIZE
        )
        messages = [
            replace(message, recipients=recipients)
            for message in page.messages
            if (recipients := select_searched_recipients(message, text))
        ]
        if messages or (after := page.next_cursor) is None:
            return MessagePage(messages, page.next_cursor)


def show_deleted_messages(context: RequestContext) -> web.Response:
    after = context.get_integer("after")
    page = context.quarantine_service.list_deleted_messages(after=after, size=PAGE_SIZE)
    if after is not None and not page.messages:
        return context.redirect_to_first_page()
    return context.render_page("deleted.html", page=page, undo_period=UNDO_PERIOD_SECONDS)


def show_recipient_quarantine(context: RequestContext) -> web.Response:
    view = context.get_choice("show", ("review", "confirmed"))
    page, counts = context.quarantine_service.list_recipient_messages(
        context.principal.name,
        confirmed=view == "confirmed",
        after=context.get_integer("after"),
        size=PAGE_SIZE,
    )
    if context.get_text("after") and not page.messages:
        return context.redirect_to_first_page()
    return context.render_page("recipient_quarantine.html", page=page, view=view, counts=counts)


def show_message(context: RequestContext) -> web.Response:
    service = context.quarantine_service
    message = service.get_message(context.get_text("id"))
    content = service.read_content(message.id)
    snapshot = context.request.app[SNAPSHOT_CACHE_KEY].refresh_snapshot(context)
    scanner = Scanner(context.settings, context.model.get_model(), snapshot)
    scan_result = scanner.scan(message.envelope, content)
    model_score, explanation = scanner.explain(scan_result)
    parsed_message, contributions = scan_result.message, explanation.contributions
    states = service.get_recipient_states(message)
    text = extract_preview(content) or parsed_message.text
    variables: dict[str, Any] = {
        "message": message,
        "text_spans": highlight_text(text, contributions),
        "is_truncated": len(text) == MAX_PREVIEW_CHARACTERS,
        "links": list(dict.fromkeys(link.target for link in parsed_message.links)),
        "attachments": parsed_message.attachments,
    }
    if context.is_recipient:
        # This page omits headers and feature contributions, which can name other recipients.
        state = min(states.values(), key=lambda state: state.is_confirmed)  # One for each alias.
        variables["sender_pattern"] = find_sender_pattern(parsed_message)
        return context.render_page("recipient_message.html", state=state, **variables)
    headers = [(name, value) for name, values in parsed_message.headers.items() for value in values]
    selected_recipients = select_searched_recipients(message, context.get_text("q"))
    scanned_address = (selected_recipients or message.recipients)[0]
    for recipient in message.envelope.recipients:
        if normalize_recipient(recipient.address) == scanned_address:
            scan_result = scan_result.get_recipient_result(recipient)
            break
    check_results = get_check_results(parsed_message, context.settings.trusted_verifier)
    return context.render_page(
        "message.html",
        selected_recipients=selected_recipients,
        scan_result=scan_result,
        check_summary=describe_results(check_results) if check_results else "",
        states=states,
        headers=headers[:MAX_HEADERS],
        contributions=contributions[:MAX_CONTRIBUTIONS],
        current_score=model_score,
        **variables,
    )
