"""The mapping from exceptions to JSON error replies."""

import logging

from aiohttp import web

from nbmilter.errors import (
    ConflictError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    UserError,
)
from nbmilter.storage.database import StoreError
from nbmilter.web.api.encoding import create_json_response
from nbmilter.web.api.schemas import ErrorDetails, ErrorOutput

log = logging.getLogger(__name__)

ERROR_CODES = frozendict(
    {
        400: "invalid_input",
        401: "unauthorized",
        403: "forbidden",
        404: "not_found",
        405: "method_not_allowed",
        409: "conflict",
        413: "too_large",
        500: "internal_error",
        503: "unavailable",
    }
)


def create_error_response(request: web.Request, error: Exception) -> web.Response:
    status, message = _describe_error(error)
    if status >= 500:
        traceback = error if status == 500 else None
        path = request.rel_url.raw_path
        log.warning("%s %s failed: %r", request.method, path, error, exc_info=traceback)
    code = ERROR_CODES.get(status, ERROR_CODES[400])
    response = create_json_response(ErrorOutput(ErrorDetails(code, message)), status)
    if isinstance(error, web.HTTPMethodNotAllowed):
        response.headers["Allow"] = error.headers["Allow"]
    elif status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif status == 503:
        response.headers["Retry-After"] = "5"
    return response


def _describe_error(error: Exception) -> tuple[int, str]:
    match error:
        case web.HTTPNotFound():
            return 404, "there is no such route"
        case web.HTTPMethodNotAllowed():
            return 405, f"this route accepts only {error.headers['Allow']}"
        case web.HTTPClientError():
            return error.status, error.text or error.reason
        case PermissionDeniedError():
            return 403, str(error)
        case NotFoundError():
            return 404, str(error)
        case ConflictError():
            return 409, str(error)
        case TimeoutError():
            return 503, "the request timed out, and may still take effect"
        case StoreError() | OSError():
            # The error text has host names and paths, and the client may be unauthenticated.
            return 503, "the store can't be reached"
        case UnavailableError():
            return 503, str(error)
        case UserError():
            return 400, str(error)
        case _:
            return 500, "internal error: see the daemon's log"
