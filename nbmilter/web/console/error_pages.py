"""The mapping from error classes to HTTP statuses, and error pages with links to continue."""

import asyncio
import logging
from typing import NamedTuple
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.typedefs import Handler

from nbmilter.errors import (
    ConflictError,
    NotFoundError,
    PermissionDeniedError,
    UnavailableError,
    UserError,
)
from nbmilter.storage.database import StoreError
from nbmilter.storage.quarantine.messages import NotQuarantinedError
from nbmilter.util.templates import format_sentence
from nbmilter.web.authentication import AuthenticationError
from nbmilter.web.console.request_context import CONTEXT_KEY, RECIPIENT_PATH_PREFIX
from nbmilter.web.console.responses import render_template

log = logging.getLogger(__name__)

# Below nginx's default `proxy_read_timeout`, after which the user would get a bare 504.
REQUEST_TIMEOUT_SECONDS = 50


class ErrorPage(NamedTuple):
    status: int
    title: str
    detail: str


class Link(NamedTuple):
    text: str
    url: str


@web.middleware
async def handle_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            return await handler(request)
    except (UserError, OSError, web.HTTPClientError) as error:
        page = build_error_page(error)
        if page.status >= 500:
            cause = str(error) or type(error).__name__
            log.warning("%s %s failed: %s", request.method, request.rel_url.raw_path, cause)
        links = _build_links(request, error, page.status)
        if CONTEXT_KEY in request:
            return request[CONTEXT_KEY].render_page(
                "error.html", page.status, error=page, links=links
            )
        root = _get_root_url(request)
        response = render_template("error.html", page.status, error=page, links=links, root=root)
        if isinstance(error, web.HTTPMethodNotAllowed):
            response.headers["Allow"] = error.headers["Allow"]
        return response


def build_error_page(error: Exception) -> ErrorPage:
    match error:
        case AuthenticationError():
            return ErrorPage(403, str(error), error.hint)
        case PermissionDeniedError():
            return ErrorPage(403, "Permission denied", format_sentence(str(error)))
        case NotQuarantinedError():
            detail = "It may have been released or deleted, or it may have expired."
            return ErrorPage(404, "This message is not in the quarantine", detail)
        case NotFoundError():
            return ErrorPage(404, "Not found", format_sentence(str(error)))
        case web.HTTPNotFound():
            return ErrorPage(404, "There is no such page", "Check the address.")
        case web.HTTPMethodNotAllowed():
            return ErrorPage(405, "Nothing was changed", "This URL accepts only a page's form.")
        case web.HTTPClientError():
            return ErrorPage(error.status, "That did not work", format_sentence(error.reason))
        case ConflictError():
            return ErrorPage(409, "That did not work", format_sentence(str(error)))
        case StoreError() | UnavailableError() | OSError():
            # The error text contains host names and paths, and the client may be unauthenticated.
            return ErrorPage(503, "The store can't be reached", "Try again in a moment.")
        case _:
            return ErrorPage(400, "That did not work", format_sentence(str(error)))


def _get_root_url(request: web.Request) -> str:
    """Return the relative URL of the console's root, or of the recipients' root."""
    path = request.rel_url.raw_path.removeprefix(RECIPIENT_PATH_PREFIX).removeprefix("/")
    return "../" * path.count("/") or "./"


def _build_links(request: web.Request, error: Exception, status: int) -> list[Link]:
    """Return the pages on which the user can continue, the most useful one first."""
    root, context, is_get = (
        _get_root_url(request),
        request.get(CONTEXT_KEY),
        request.method == "GET",
    )
    page_name = request.path.rpartition("/")[2]
    links: list[Link] = []
    if isinstance(error, AuthenticationError) and request.path.startswith(RECIPIENT_PATH_PREFIX):
        return [Link("Get a new link", f"{root}link")]
    if isinstance(error, AuthenticationError) and is_get:
        return links  # Every page would refuse the request too.
    if status >= 500 and is_get:
        links.append(Link("Try again", f"?{request.rel_url.raw_query_string}"))
    if context and (url := context.get_console_url("back")):
        links.append(Link("Back to the list", url))
    if request.path.startswith(RECIPIENT_PATH_PREFIX):
        token = context.form_token if context else request.query.get("token", "")
        return [*links, Link("Your quarantined mail", f"{root}?{urlencode({'token': token})}")]
    if status == 400 and page_name == "settings":
        return [Link("Allowed and blocked senders", "./senders")]
    if status == 400 and is_get:
        links.append(Link("Reset this page", f"./{page_name}"))
    if not links:
        links.append(Link("Go to the quarantine", f"{root}quarantine"))
    if context and isinstance(error, NotQuarantinedError):
        links.append(Link("Its history", context.build_url("journal", q=context.get_text("id"))))
        links.append(Link("Deleted mail", "./deleted"))
    return links
