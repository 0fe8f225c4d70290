"""The HTTP server. Only /metrics and /healthz need no authentication."""

import asyncio
import logging
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.log import server_logger
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.storage import Store
from nbmilter.web.api.application import create_api_application
from nbmilter.web.api.context import PATH_PREFIX
from nbmilter.web.console.application import create_console_application

_MAX_URL_BYTES = 64 << 10  # A search of 1,000 characters can take 12,000 bytes.
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "X-Robots-Tag": "noindex",
}


async def run_http_server(
    settings: ReloadableSettings,
    store: Store,
    listener: socket.socket,
    *,
    metrics: Callable[[], bytes],
    health: Callable[[], list[str]],
) -> None:
    """Serve on `listener` until cancelled. `metrics` and `health` may block."""
    loop = asyncio.get_running_loop()
    # A stalled database can block every thread of the default executor.
    executor = ThreadPoolExecutor(4, "monitoring")

    async def show_metrics(_request: web.Request) -> web.Response:
        body = await loop.run_in_executor(executor, metrics)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def show_health(_request: web.Request) -> web.Response:
        errors = await loop.run_in_executor(executor, health)
        text = "".join(f"{line}\n" for line in errors or ["ok"])
        return web.Response(text=text, status=503 if errors else 200)

    application = create_console_application(settings, store)
    application.add_routes([web.get("/metrics", show_metrics), web.get("/healthz", show_health)])
    application.add_subapp(PATH_PREFIX, create_api_application(settings, store))
    application.on_response_prepare.append(_add_response_headers)
    server_logger.addFilter(_is_server_fault)
    # No access log, because URLs contain tokens.
    runner = web.AppRunner(
        application, access_log=None, shutdown_timeout=5, max_line_size=_MAX_URL_BYTES
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


async def _add_response_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_SECURITY_HEADERS)
    response.headers["Cache-Control"] = "no-cache" if "/static/" in request.path else "no-store"


def _is_server_fault(record: logging.LogRecord) -> bool:
    """False for a client's malformed request, whose error text may quote a key or a token."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
