"""The table of routes, from which requests are dispatched and the OpenAPI document is built."""

from typing import Any

from nbmilter.enums import ApiScope
from nbmilter.filtering.journal_service import JournalService
from nbmilter.schemas import JournalEntryOutput, ListEntryOutput, ScoreOutput, StatusOutput
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.training.service import TrainingService
from nbmilter.web.api import lists, messages, quarantine, schemas
from nbmilter.web.api.context import ApiRequest, Route
from nbmilter.web.api.openapi import build_openapi_document


def search_journal(request: ApiRequest[schemas.JournalParameters]) -> schemas.JournalPage:
    """Search the journal of what happened to each message."""
    parameters = request.parameters
    journal_filter = JournalFilter(
        text=parameters.q,
        action=parameters.action or "",
        since=parameters.since or None,
        until=parameters.until,
        min_score=parameters.min_score,
        max_score=parameters.max_score,
    )
    entries, cursor = JournalService(request.store, request.principal).find_entries(
        journal_filter, after=parameters.after, size=parameters.limit
    )
    items = list(map(JournalEntryOutput.from_object, entries))
    return schemas.JournalPage(items, None if cursor is None else str(cursor))


def get_status(request: ApiRequest[schemas.NoParameters]) -> StatusOutput:
    """Show whether the filter is ready, and its estimated accuracy."""
    service = TrainingService(request.settings, request.store, request.principal)
    return StatusOutput.from_object(service.get_status())


def get_openapi_document(_request: ApiRequest[schemas.NoParameters]) -> dict[str, Any]:
    """Return this document."""
    return build_openapi_document(ROUTES)


def _create_action_route(method: str, path: str, handler: Any) -> Route:
    response_type, parameter_type = schemas.ActionResult, schemas.RecipientParameters
    return Route(method, path, handler, ApiScope.QUARANTINE, response_type, parameter_type)


def _create_list_routes(path: str, find: Any, add: Any, remove: Any) -> tuple[Route, ...]:
    return (
        Route("GET", path, find, ApiScope.LISTS, schemas.ListEntryPage, schemas.ListParameters),
        Route("POST", path, add, ApiScope.LISTS, ListEntryOutput, body_type=schemas.ListEntryInput),
        Route("DELETE", path, remove, ApiScope.LISTS, None, schemas.ListEntryKey),
    )


ROUTES: tuple[Route, ...] = (
    Route(
        "POST",
        "/scan",
        messages.scan_message,
        ApiScope.SCAN,
        ScoreOutput,
        schemas.ScanParameters,
        bytes,
    ),
    Route(
        "POST",
        "/train",
        messages.train_message,
        ApiScope.TRAIN,
        schemas.TrainingResult,
        schemas.TrainParameters,
        bytes,
    ),
    Route(
        "GET",
        "/quarantine",
        quarantine.list_quarantined_messages,
        ApiScope.QUARANTINE,
        schemas.QuarantinePage,
        schemas.QuarantineParameters,
    ),
    Route(
        "GET",
        "/quarantine/{id}",
        quarantine.show_quarantined_message,
        ApiScope.QUARANTINE,
        schemas.QuarantinedMessageDetails,
    ),
    Route(
        "GET",
        "/quarantine/{id}/content",
        quarantine.download_quarantined_message,
        ApiScope.QUARANTINE,
        bytes,
    ),
    _create_action_route("POST", "/quarantine/{id}/release", quarantine.release_message),
    _create_action_route("POST", "/quarantine/{id}/confirm", quarantine.confirm_spam),
    _create_action_route("DELETE", "/quarantine/{id}", quarantine.delete_message),
    Route(
        "GET",
        "/journal",
        search_journal,
        ApiScope.JOURNAL,
        schemas.JournalPage,
        schemas.JournalParameters,
    ),
    *_create_list_routes(
        "/allow", lists.list_allow_entries, lists.add_allow_entry, lists.remove_allow_entry
    ),
    *_create_list_routes(
        "/deny", lists.list_deny_entries, lists.add_deny_entry, lists.remove_deny_entry
    ),
    Route("GET", "/status", get_status, ApiScope.STATUS, StatusOutput),
    Route("GET", "/openapi.json", get_openapi_document, None, dict),
)
