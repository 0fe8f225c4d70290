"""The routes of the stored allow and deny entries."""

import base64

import msgspec

from nbmilter.errors import InvalidInputError
from nbmilter.filtering.preference_service import PreferenceService
from nbmilter.schemas import ListEntryOutput
from nbmilter.storage.preferences import ListName
from nbmilter.util.text import sanitize_text
from nbmilter.web.api.context import ApiRequest
from nbmilter.web.api.schemas import (
    ListEntryInput,
    ListEntryKey,
    ListEntryPage,
    ListParameters,
    NoParameters,
)


def list_allow_entries(request: ApiRequest[ListParameters]) -> ListEntryPage:
    """List the stored allow entries."""
    return _list_entries(request, "allow")


def list_deny_entries(request: ApiRequest[ListParameters]) -> ListEntryPage:
    """List the stored deny entries."""
    return _list_entries(request, "deny")


def add_allow_entry(request: ApiRequest[NoParameters]) -> ListEntryOutput:
    """Add an allow entry, in place of any entry with the same `entry` and `recipient`."""
    return _add_entry(request, "allow")


def add_deny_entry(request: ApiRequest[NoParameters]) -> ListEntryOutput:
    """Add a deny entry, in place of any entry with the same `entry` and `recipient`."""
    if request.body.unauthenticated:
        raise InvalidInputError("unauthenticated applies only to allow entries")
    return _add_entry(request, "deny")


def remove_allow_entry(request: ApiRequest[ListEntryKey]) -> None:
    """Remove an allow entry."""
    _remove_entry(request, "allow")


def remove_deny_entry(request: ApiRequest[ListEntryKey]) -> None:
    """Remove a deny entry."""
    _remove_entry(request, "deny")


def _list_entries(request: ApiRequest[ListParameters], list_name: ListName) -> ListEntryPage:
    parameters, next_cursor = request.parameters, None
    entries = _create_service(request).find_entries(
        list_name,
        parameters.recipient or None,
        after=_decode_cursor(parameters.cursor) if parameters.cursor else None,
        limit=parameters.limit + 1,
    )
    if len(entries) > parameters.limit:
        entries.pop()
        key = msgspec.json.encode((entries[-1].scope, entries[-1].pattern))
        next_cursor = base64.urlsafe_b64encode(key).decode()
    return ListEntryPage(list(map(ListEntryOutput.from_object, entries)), next_cursor)


def _add_entry(request: ApiRequest[NoParameters], list_name: ListName) -> ListEntryOutput:
    body: ListEntryInput = request.body
    _require_recipient(request, body)
    entry = _create_service(request).add_entry(
        list_name, body.entry, body.recipient, is_unauthenticated=body.unauthenticated
    )
    return ListEntryOutput.from_object(entry)


def _remove_entry(request: ApiRequest[ListEntryKey], list_name: ListName) -> None:
    key = request.parameters
    _require_recipient(request, key)
    _create_service(request).remove_entry(list_name, key.entry, key.recipient)


def _require_recipient[Parameters](request: ApiRequest[Parameters], key: ListEntryKey) -> None:
    if request.principal.domains and not key.recipient:
        raise InvalidInputError("recipient, an address or a domain, is required with this key")


def _create_service[Parameters](request: ApiRequest[Parameters]) -> PreferenceService:
    return PreferenceService(request.settings, request.store, request.principal)


def _decode_cursor(cursor: str) -> tuple[str, str]:
    try:
        scope, pattern = msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=tuple[str, str])
    except ValueError, msgspec.DecodeError:
        raise InvalidInputError("cursor is not the `next` of an earlier page") from None
    return sanitize_text(scope), sanitize_text(pattern)
