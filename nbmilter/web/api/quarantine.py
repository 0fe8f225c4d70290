"""The routes of the quarantine."""

import asyncio

from msgspec.structs import asdict

from nbmilter.auth.redaction import redact_reason
from nbmilter.enums import Action
from nbmilter.errors import PermissionDeniedError
from nbmilter.mail.preview import extract_preview
from nbmilter.quarantine.search import search_quarantine
from nbmilter.quarantine.service import QuarantineService
from nbmilter.schemas import QuarantinedMessageOutput
from nbmilter.storage.quarantine.listing import QuarantineFilter
from nbmilter.storage.quarantine.messages import normalize_recipient
from nbmilter.web.api.context import ApiRequest
from nbmilter.web.api.schemas import (
    ActionResult,
    NoParameters,
    QuarantinedMessageDetails,
    QuarantinePage,
    QuarantineParameters,
    RecipientParameters,
    RecipientStateOutput,
)


def list_quarantined_messages(request: ApiRequest[QuarantineParameters]) -> QuarantinePage:
    """List or search the quarantine."""
    parameters = request.parameters
    message_filter = QuarantineFilter(
        text=parameters.q,
        recipient=parameters.recipient,
        is_confirmed=None if parameters.state == "any" else parameters.state == "confirmed",
        since=parameters.since or None,
    )
    messages, cursor = search_quarantine(
        request.store,
        request.principal,
        message_filter,
        after=parameters.after,
        size=parameters.limit,
    )
    items = list(map(QuarantinedMessageOutput.from_object, messages))
    return QuarantinePage(items, None if cursor is None else str(cursor))


def show_quarantined_message(request: ApiRequest[NoParameters]) -> QuarantinedMessageDetails:
    """Show a quarantined message, with its text."""
    service = _create_service(request)
    message = service.get_message(request.quarantine_id)
    summary = QuarantinedMessageOutput.from_object(message)
    summary.reason = redact_reason(summary.reason, request.principal)
    states = [
        RecipientStateOutput(address, state.is_confirmed, state.expires_at)
        for address, state in service.get_recipient_states(message).items()
    ]
    text = extract_preview(service.read_content(message.id))
    return QuarantinedMessageDetails(**asdict(summary), states=states, text=text)


def download_quarantined_message(request: ApiRequest[NoParameters]) -> bytes:
    """Download a quarantined message as it was received. Needs a key for the whole site."""
    if not request.principal.is_administrator:
        raise PermissionDeniedError(
            "this needs a key for the whole site, because headers can name other recipients"
        )
    return _create_service(request).read_content(request.quarantine_id)[:]


async def release_message(request: ApiRequest[RecipientParameters]) -> ActionResult:
    """Deliver a quarantined message, and learn it as ham."""
    recipients = request.parameters.recipient or None
    release = _create_service(request).release_message(request.quarantine_id, recipients)
    # A timeout between the delivery and its record would allow a second delivery.
    return ActionResult(request.quarantine_id, Action.RELEASE, await asyncio.shield(release))


def confirm_spam(request: ApiRequest[RecipientParameters]) -> ActionResult:
    """Learn a quarantined message as spam. It stays until it expires."""
    addresses = _select_recipients(request)
    _create_service(request).confirm_spam(request.quarantine_id, addresses)
    return ActionResult(request.quarantine_id, Action.CONFIRM, addresses)


def delete_message(request: ApiRequest[RecipientParameters]) -> ActionResult:
    """Delete a quarantined message permanently, without learning it."""
    addresses = _select_recipients(request)
    _create_service(request).delete_message(request.quarantine_id, addresses)
    return ActionResult(request.quarantine_id, Action.DELETE, addresses)


def _create_service[Parameters](request: ApiRequest[Parameters]) -> QuarantineService:
    return QuarantineService(request.settings, request.store, request.principal)


def _select_recipients(request: ApiRequest[RecipientParameters]) -> list[str]:
    if addresses := request.parameters.recipient:
        return sorted(set(map(normalize_recipient, addresses)))
    return _create_service(request).get_message(request.quarantine_id).recipients
