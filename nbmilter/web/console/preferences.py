"""The pages for stored allow and deny entries, and for one recipient's preferences."""

from typing import cast, get_args

from aiohttp import web

from nbmilter.errors import InvalidInputError, NotFoundError
from nbmilter.storage.preferences import DigestFrequency, ListName, StoredEntry
from nbmilter.web.console.request_context import PAGE_SIZE, FlashMessage, RequestContext


def show_entries(context: RequestContext) -> web.Response:
    """The administrator's list of the entries of all scopes."""
    view = context.get_choice("show", ("all", *get_args(ListName)))
    offset = context.get_integer("after") or 0
    entries = context.preference_service.search_entries(
        context.get_text("q"),
        None if view == "all" else cast(ListName, view),
        offset=offset,
        limit=PAGE_SIZE + 1,
    )
    if offset and not entries:
        return context.redirect_to_first_page()
    return context.render_page(
        "senders.html",
        view=view,
        entries=entries[:PAGE_SIZE],
        next_cursor=offset + PAGE_SIZE if entries[PAGE_SIZE:] else None,
    )


def show_preferences(context: RequestContext) -> web.Response:
    service, address = context.preference_service, _get_scope(context)
    return context.render_page(
        "preferences.html",
        preferences=service.get_preferences(address),
        mailbox=service.resolve_scope(address),
        entries=list(service.list_entries(scope=address)),
    )


def apply_change(context: RequestContext) -> web.Response:
    """Field `do` is "allow" or "deny" to add an entry, "remove", or "save" for preferences."""
    action = context.get_choice("do", (*get_args(ListName), "remove", "save"))
    flash: FlashMessage
    try:
        flash = "success", _apply_change(context, action)
    except (InvalidInputError, NotFoundError) as error:
        flash = "error", f"Nothing was changed: {error}."
    return context.redirect_back(flash)


def describe_entry(entry: StoredEntry) -> str:
    verb = "Allowed" if entry.list_name == "allow" else "Blocked"
    return f"{verb} {entry.pattern} for {entry.scope or 'the whole site'}."


def _apply_change(context: RequestContext, action: str) -> str:
    service, scope = context.preference_service, _get_scope(context)
    pattern = context.get_text("pattern")
    if action == "save":
        frequency = context.get_choice("digest_frequency", get_args(DigestFrequency))
        service.update_preferences(
            scope,
            is_tag_only=context.get_choice("spam_action", ("quarantine", "tag")) == "tag",
            digest_frequency=cast(DigestFrequency, frequency),
        )
        return "Saved the settings."
    if action == "remove":
        list_name = cast(ListName, context.get_choice("list", get_args(ListName)))
        service.remove_entry(list_name, pattern, scope)
        return f"Removed the entry for {pattern}."
    is_unauthenticated = (
        action == "allow" and not context.is_recipient and "unauthenticated" in context.fields
    )
    return describe_entry(
        service.add_entry(
            cast(ListName, action), pattern, scope, is_unauthenticated=is_unauthenticated
        )
    )


def _get_scope(context: RequestContext) -> str:
    return context.principal.name if context.is_recipient else context.get_text("scope")
