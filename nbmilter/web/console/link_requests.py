"""The unauthenticated form on which a recipient asks for a fresh link."""

import asyncio
import logging
import re

from aiohttp import web

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.errors import UserError
from nbmilter.quarantine.digest import get_missing_digest_settings
from nbmilter.quarantine.digest_links import admit_link_request, send_link
from nbmilter.storage import Store
from nbmilter.storage.quarantine.messages import normalize_recipient
from nbmilter.util.text import sanitize_text
from nbmilter.web.console.request_context import read_fields
from nbmilter.web.console.responses import create_redirect, render_template

log = logging.getLogger(__name__)

_MAX_PENDING_REQUESTS = 20
_ADDRESS = re.compile(r'[^\s@<>(),;:"\\\[\]]{1,64}@[\w.-]{1,255}')


class LinkRequestHandler:
    """The response precedes every lookup, so neither it nor its timing depends on the address."""

    def __init__(self, settings: ReloadableSettings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._tasks: set[asyncio.Task[None]] = set()

    async def show_form(self, request: web.Request) -> web.Response:
        return self._render_form(200, is_sent="sent" in request.query)

    async def submit_form(self, request: web.Request) -> web.Response:
        address = (await read_fields(request)).get("address", "").strip()
        settings = self._settings.current
        if get_missing_digest_settings(settings):
            return self._render_form(404)
        if not _ADDRESS.fullmatch(address):
            return self._render_form(400, "Enter one address, such as name@example.org.", address)
        if len(self._tasks) >= _MAX_PENDING_REQUESTS:
            return self._render_form(429, "The server is busy. Try again in a minute.", address)
        task = asyncio.create_task(self._process_request(settings, normalize_recipient(address)))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return create_redirect("./link?sent")

    async def _process_request(self, settings: Settings, address: str) -> None:
        try:
            if await asyncio.to_thread(admit_link_request, settings, self._store, address):
                await send_link(settings, self._store, address)
                log.info("sent a requested link to <%s>", address)
        except (UserError, OSError) as error:
            log.warning("could not send a link to <%s>: %s", address, sanitize_text(str(error)))

    def _render_form(
        self, status: int, error: str = "", address: str = "", *, is_sent: bool = False
    ) -> web.Response:
        return render_template(
            "link_request.html",
            status,
            error=error,
            address=address[:320],
            is_sent=is_sent,
            is_enabled=not get_missing_digest_settings(self._settings.current),
        )
