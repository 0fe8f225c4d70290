"""The console's routes, and the dispatch of authenticated requests to their handlers."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from inspect import iscoroutinefunction
from pathlib import Path
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.storage import Store
from nbmilter.storage.model_file import ReloadableModel
from nbmilter.web.authentication import Authenticator, end_session
from nbmilter.web.console import (
    actions,
    journal,
    journal_entry,
    overview,
    preferences,
    quarantine,
    thresholds,
    training,
)
from nbmilter.web.console.error_pages import handle_errors
from nbmilter.web.console.link_requests import LinkRequestHandler
from nbmilter.web.console.request_context import (
    CONTEXT_KEY,
    RECIPIENT_PATH_PREFIX,
    RequestContext,
    read_fields,
)
from nbmilter.web.console.responses import create_redirect

type PageHandler = Callable[[RequestContext], web.Response | Awaitable[web.Response]]

_READER_NICENESS = 15


def _sign_out(context: RequestContext) -> web.Response:
    response = create_redirect("./")
    end_session(context.store, context.principal, response)
    return response


ROUTES: dict[tuple[str, str], PageHandler] = {
    ("GET", "/"): overview.show_overview,
    ("GET", "/quarantine"): quarantine.show_quarantine,
    ("GET", "/message"): quarantine.show_message,
    ("GET", "/deleted"): quarantine.show_deleted_messages,
    ("POST", "/act"): actions.apply_action,
    ("GET", "/thresholds"): thresholds.show_thresholds,
    ("GET", "/lessons"): training.show_label_events,
    ("POST", "/lessons"): training.update_label_events,
    ("GET", "/journal"): journal.show_journal,
    ("GET", "/entry"): journal_entry.show_entry,
    ("POST", "/train"): journal_entry.train_on_entry,
    ("GET", "/compare"): journal.show_disagreements,
    ("GET", "/senders"): preferences.show_entries,
    ("GET", "/settings"): preferences.show_preferences,
    ("POST", "/settings"): preferences.apply_change,
    ("POST", "/sign-out"): _sign_out,
    ("GET", "/my/"): quarantine.show_recipient_quarantine,
    ("GET", "/my/message"): quarantine.show_message,
    ("GET", "/my/deleted"): quarantine.show_deleted_messages,
    ("POST", "/my/act"): actions.apply_action,
    ("GET", "/my/settings"): preferences.show_preferences,
    ("POST", "/my/settings"): preferences.apply_change,
}


def create_console_application(settings: ReloadableSettings, store: Store) -> web.Application:
    model = ReloadableModel(settings.current.model_path)
    # GET handlers have their own low-priority threads, so that slow pages delay neither mail nor
    # background jobs. POST handlers keep normal priority, because they take the write lock.
    read_executor = ThreadPoolExecutor(3, "console", os.nice, (_READER_NICENESS,))

    async def sign_in(request: web.Request) -> web.Response:
        response = create_redirect("./")
        await asyncio.to_thread(lambda: Authenticator(store).sign_in(request, response))
        return response

    async def create_context(request: web.Request, is_recipient_route: bool) -> RequestContext:
        current_settings, fields = settings.current, await read_fields(request)
        authenticator = await asyncio.to_thread(Authenticator, store)
        token = fields.get("token", "")
        if is_recipient_route:
            session = authenticator.authenticate_recipient(token, current_settings.digest.link_life)
        else:
            session = await asyncio.to_thread(
                authenticator.authenticate_administrator, request, token
            )
        return RequestContext(
            request, fields, current_settings, store, model, authenticator.signer, *session
        )

    def wrap_handler(page_handler: PageHandler, path: str) -> Handler:
        async def handle_request(request: web.Request) -> web.Response:
            context = await create_context(request, path.startswith(RECIPIENT_PATH_PREFIX))
            request[CONTEXT_KEY] = context
            if iscoroutinefunction(page_handler):
                return cast(web.Response, await page_handler(context))
            executor = read_executor if request.method == "GET" else None
            loop = asyncio.get_running_loop()
            return cast(web.Response, await loop.run_in_executor(executor, page_handler, context))

        return handle_request

    application = web.Application(middlewares=[handle_errors])
    application[quarantine.SNAPSHOT_CACHE_KEY] = quarantine.SnapshotCache()
    application.router.add_get("/sign-in", sign_in)
    link_handler = LinkRequestHandler(settings, store)
    application.router.add_get("/my/link", link_handler.show_form)
    application.router.add_post("/my/link", link_handler.submit_form)
    application.add_routes(
        web.route(method, path, wrap_handler(page_handler, path))
        for (method, path), page_handler in ROUTES.items()
    )
    for prefix in ("/", RECIPIENT_PATH_PREFIX):
        application.router.add_static(f"{prefix}static", Path(__file__).with_name("static"))
    return application
