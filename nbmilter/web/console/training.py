"""The training page: label events, their undo, and batches that failed validation."""

from typing import cast

from aiohttp import web

from nbmilter.errors import InvalidInputError
from nbmilter.storage.training.label_events import LABELS, Label, LabelEventState
from nbmilter.util.text import format_count
from nbmilter.web.console.request_context import PAGE_SIZE, RequestContext

_STATES_BY_VIEW: dict[str, tuple[LabelEventState] | None] = {
    "all": None,
    "waiting": ("waiting",),
    "undone": ("undone",),
}


def show_label_events(context: RequestContext) -> web.Response:
    service, view = context.training_service, context.get_choice("show", _STATES_BY_VIEW)
    page = service.list_events(
        before_id=context.get_integer("after"),
        limit=PAGE_SIZE + 1,
        states=_STATES_BY_VIEW[view],
        submitter=context.fields.get("teacher") or None,
    )
    if not page and context.get_text("after"):
        return context.redirect_to_first_page()
    return context.render_page(
        "training.html",
        view=view,
        events=page[:PAGE_SIZE],
        next_cursor=page[PAGE_SIZE - 1].id if page[PAGE_SIZE:] else None,
        counts=service.count_samples(),
        batches=service.list_waiting_batches(),
    )


def update_label_events(context: RequestContext) -> web.Response:
    """Undo or accept one label event, or a submitter's waiting events with one label."""
    service, is_undo = context.training_service, "undo" in context.fields
    if not is_undo and "accept" not in context.fields:
        raise InvalidInputError("the form has neither an undo nor an accept field")
    if (event_id := context.get_integer("undo" if is_undo else "accept")) is not None:
        if is_undo:
            count = service.undo_events(ids=[event_id])
        else:
            count = service.accept_events(ids=[event_id], states=("waiting", "undone"))
    elif "teacher" in context.fields:
        decide_batch = service.reject_batch if is_undo else service.accept_batch
        label = cast(Label, context.get_choice("label", LABELS))
        count = decide_batch(context.fields["teacher"], label)
    else:
        raise InvalidInputError("the form has neither a lesson id nor a teacher")
    if not count:
        return context.redirect_back(("info", "That had already been done."))
    verb = "Undid" if is_undo else "Accepted"
    return context.redirect_back(
        ("success", f"{verb} {format_count(count, 'lesson')}. The model will be retrained shortly.")
    )
