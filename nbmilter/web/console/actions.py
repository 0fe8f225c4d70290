"""The form that releases, confirms, deletes or restores one or more quarantined messages."""

import asyncio
import logging
import secrets
import time
from dataclasses import dataclass, field

from aiohttp import web
from msgspec.structs import replace

from nbmilter.errors import InvalidInputError, NotFoundError, UserError
from nbmilter.quarantine.recipient_search import select_searched_recipients
from nbmilter.quarantine.release import ReleaseRefusedError
from nbmilter.quarantine.service import describe_deny_entry
from nbmilter.storage.database import StoreError
from nbmilter.storage.preferences import ListName
from nbmilter.storage.quarantine.messages import QuarantinedMessage, ReleaseInProgressError
from nbmilter.util.text import format_count, sanitize_text
from nbmilter.web.console.request_context import PAGE_SIZE, FlashMessage, RequestContext
from nbmilter.web.console.sender_actions import add_sender_entry

log = logging.getLogger(__name__)

# The response is sent after this at the latest. nginx's `proxy_read_timeout` defaults to 60 s.
RESPONSE_TIMEOUT_SECONDS = 15
_SUCCESS_TEXTS = {
    "release": "Released {}",
    "confirm": "Confirmed {} as spam",
    "unconfirm": "Undid “Spam” for {}",
    "allow": "Released {}",
    "block": "Confirmed {} as spam",
    "delete": "Deleted {}",
    "restore": "Restored {}",
    "purge": "Permanently deleted {}",
}
_ENTRY_LISTS: dict[str, ListName] = {"allow": "allow", "block": "deny"}
# The event loop holds only weak references to tasks.
_running_tasks: set[asyncio.Task[None]] = set()


@dataclass
class _Batch:
    """The progress of one request's action. It continues after the response has been sent."""

    action: str
    remaining: list[QuarantinedMessage]  # The first one is being processed.
    missing_count: int
    deletion_id: str = field(default_factory=lambda: secrets.token_hex(8))
    started_at: float = field(default_factory=time.time)
    notes: list[str] = field(default_factory=list)
    succeeded: list[QuarantinedMessage] = field(default_factory=list)
    leased: list[QuarantinedMessage] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


async def apply_action(context: RequestContext) -> web.Response:
    """Field `do` is "ACTION ID", or "ACTION" alone for the messages in the `id` fields.

    "restore" also accepts the field `deletion`, which selects all messages of one deletion.
    "unconfirm" accepts `since`, in milliseconds, which spares earlier confirmations.
    """
    action, _, single_id = context.get_text("do").partition(" ")
    if action not in _SUCCESS_TEXTS:
        raise InvalidInputError(
            f"the action is {action!r}, expected one of {', '.join(_SUCCESS_TEXTS)}"
        )
    ids = [single_id] if single_id else list(dict.fromkeys(context.fields.getall("id", [])))
    if len(ids) > PAGE_SIZE:
        raise InvalidInputError(f"select at most {PAGE_SIZE} messages at a time")
    if action in _ENTRY_LISTS and not (single_id and context.is_recipient):
        raise InvalidInputError(f"{action} applies to one message, on a recipient's page")
    is_undo = action == "restore" and bool(context.get_text("deletion"))
    if not (ids or is_undo) or _get_selected_recipients(context) == []:
        noun = "recipient" if ids else "message"
        return context.redirect_back(("info", f"Select at least one {noun} first."), field="stay")
    messages = await asyncio.to_thread(_load_messages, context, action, ids)
    if action == "release" and len(ids) > 1 and messages and "confirmed" not in context.fields:
        return context.render_page("confirm_release.html", messages=messages)

    batch = _Batch(action, messages, missing_count=max(len(ids), 1) - len(messages))
    # Never cancelled on timeout: Postfix may already have accepted the message.
    task = asyncio.create_task(_process_batch(context, batch))
    _running_tasks.add(task)
    task.add_done_callback(_running_tasks.discard)
    await asyncio.wait([task], timeout=RESPONSE_TIMEOUT_SECONDS)
    if task.done():
        task.result()
    return context.redirect_back(
        *_build_flash_messages(context, batch),
        field="stay" if batch.errors else "back",
        undo_fields=_build_undo_fields(batch),
    )


def _build_undo_fields(batch: _Batch) -> list[tuple[str, str]]:
    if batch.action == "delete":
        return [("do", "restore"), ("deletion", batch.deletion_id)]
    if batch.action == "confirm":
        ids = [("id", message.id) for message in batch.succeeded]
        return [("do", "unconfirm"), ("since", str(int(batch.started_at * 1000))), *ids]
    return []


def _get_selected_recipients(context: RequestContext) -> list[str] | None:
    """Return None if the form does not name recipients."""
    return context.fields.getall("recipient", []) if "by_recipient" in context.fields else None


def _load_messages(
    context: RequestContext, action: str, ids: list[str]
) -> list[QuarantinedMessage]:
    """Return the messages that still exist, with only the recipients that the page displayed."""
    service = context.quarantine_service
    if action in ("restore", "purge"):
        return service.list_deleted_messages(
            quarantine_ids=ids or None,
            deletion_id=context.get_text("deletion") or None,
            size=PAGE_SIZE,
        ).messages
    messages, selected = [], _get_selected_recipients(context)
    for quarantine_id in ids:
        try:
            message = service.get_message(quarantine_id)
        except NotFoundError:
            continue
        if selected is None:
            recipients = select_searched_recipients(message, context.get_text("q"))
        else:
            recipients = [address for address in message.recipients if address in selected]
        if recipients:
            messages.append(replace(message, recipients=recipients))
    return messages


async def _process_batch(context: RequestContext, batch: _Batch) -> None:
    while batch.remaining:
        message = batch.remaining[0]
        try:
            await _apply_to_message(context, batch, message)
            batch.succeeded.append(message)
        except NotFoundError:
            batch.missing_count += 1
        except ReleaseInProgressError:
            batch.leased.append(message)
        except StoreError:
            raise
        except UserError as error:
            name, text = context.principal.name, sanitize_text(str(error))
            log.warning("a request by <%s> failed: %s", name, text)
            batch.errors.append(_describe_error(context, message, error))
        del batch.remaining[0]


async def _apply_to_message(
    context: RequestContext, batch: _Batch, message: QuarantinedMessage
) -> None:
    service, recipients = context.quarantine_service, message.recipients
    # The entry comes first, so that the message stays in the list if the entry is refused.
    if list_name := _ENTRY_LISTS.get(batch.action):
        batch.notes.append(await asyncio.to_thread(add_sender_entry, context, message, list_name))
    match batch.action:
        case "release" | "allow":
            await service.release_message(message.id, recipients)
        case "confirm" | "block":
            await asyncio.to_thread(service.confirm_spam, message.id, recipients)
        case "unconfirm":
            since = (context.get_integer("since") or 0) / 1000
            await asyncio.to_thread(service.undo_confirmation, message.id, recipients, since=since)
        case "delete":
            await asyncio.to_thread(
                service.delete_message, message.id, recipients, deletion_id=batch.deletion_id
            )
        case "restore":
            await asyncio.to_thread(service.restore_message, message)
        case "purge":
            await asyncio.to_thread(service.purge_message, message)


def _build_flash_messages(context: RequestContext, batch: _Batch) -> list[FlashMessage]:
    flashes: list[FlashMessage] = []
    notes = list(batch.notes)
    if succeeded := batch.succeeded:
        text = _SUCCESS_TEXTS[batch.action].format(format_count(len(succeeded), "message"))
        text += f": {_format_subjects(succeeded)}"
        addresses = sorted({address for message in succeeded for address in message.recipients})
        if not context.is_recipient:
            count_text = format_count(len(addresses), "recipient")
            text += f", for {count_text if addresses[1:] else addresses[0]}"
        flashes.append(("success", f"{text}."))
    if errors := batch.errors:
        suffix = f" ({len(errors) - 1} more failed too.)" if errors[1:] else ""
        flashes.append(("error", f"{errors[0][:220].rstrip('.')}.{suffix}"))
    if batch.remaining:
        notes.append(
            f"Still in progress: {_format_subjects(batch.remaining)}. "
            "A message leaves the list when it is done, and stays if it fails."
        )
    if batch.leased:
        suffix = "" if batch.action == "release" else ", so it was not changed"
        notes.append(f"Already being released{suffix}: {_format_subjects(batch.leased)}.")
    if batch.missing_count > 0:
        count_text = format_count(batch.missing_count, "message")
        source = "deleted mail" if batch.action in ("restore", "purge") else "quarantine"
        notes.append(f"{count_text} had already left the {source}.")
    if notes:
        flashes.append(("info", " ".join(notes)))
    if batch.action == "release":
        for message in succeeded:
            if note := describe_deny_entry(message):
                flashes.append(("info", f"{_format_subjects([message])}: {note}"))
                break
    return flashes


def _format_subjects(messages: list[QuarantinedMessage]) -> str:
    """Return the quoted subject of the first of `messages`, and the count of the others."""
    subject = messages[0].subject.strip() or "(no subject)"
    text = f"“{subject[:40]}{'…' if subject[40:] else ''}”"
    return f"{text} and {len(messages) - 1} more" if messages[1:] else text


def _describe_error(context: RequestContext, message: QuarantinedMessage, error: UserError) -> str:
    name = _format_subjects([message])
    if not context.is_recipient:
        return str(error).replace(message.id, name)
    if isinstance(error, InvalidInputError):
        return f"{name} is still listed, because {error}"
    # The error text contains internal host names, ports and table names, so it is only logged.
    if isinstance(error, ReleaseRefusedError):
        return (
            f"{name} is still listed, because the mail server refused it permanently. "
            "Ask your mail administrator"
        )
    return (
        f"{name} is still listed, because the mail server could not finish this. "
        "Check your inbox, then try again later or ask your mail administrator"
    )
