"""Authentication, authorization and dispatch of API requests."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from inspect import iscoroutinefunction
from weakref import WeakValueDictionary

from aiohttp import web
from aiohttp.typedefs import Handler

from nbmilter.auth.api_keys import create_key_principal, find_api_key
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.errors import PermissionDeniedError
from nbmilter.storage import Store
from nbmilter.storage.api_keys import ApiKey
from nbmilter.web.api.context import MESSAGE_MEDIA_TYPE, ApiRequest, Route
from nbmilter.web.api.encoding import create_json_response, parse_parameters, read_body
from nbmilter.web.api.errors import create_error_response
from nbmilter.web.api.message_processes import NICENESS, MessageProcessPool
from nbmilter.web.api.routes import ROUTES

# Below the timeout of the console's middleware, which would reply with HTML.
REQUEST_TIMEOUT_SECONDS = 45
# Further requests wait, so that one key can't occupy every thread or all memory.
_MAX_REQUESTS_PER_KEY = 3
_MAX_MESSAGES_IN_MEMORY = 12
_API_KEY = web.RequestKey("api_key", ApiKey)


def create_api_application(settings: ReloadableSettings, store: Store) -> web.Application:
    dispatcher = _Dispatcher(settings, store)
    application = web.Application(middlewares=[dispatcher.authenticate_request])
    application.add_routes(
        web.route(route.method, route.path, partial(dispatcher.dispatch_request, route))
        for route in ROUTES
    )
    application.on_cleanup.append(dispatcher.close)
    return application


class _Dispatcher:
    def __init__(self, settings: ReloadableSettings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._message_pool = MessageProcessPool()
        self._message_semaphore = asyncio.Semaphore(_MAX_MESSAGES_IN_MEMORY)
        self._key_semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._key_executor = ThreadPoolExecutor(1, "api-keys")
        self._read_executor = ThreadPoolExecutor(4, "api-read", os.nice, (NICENESS,))
        # Normal priority, because these take the write lock.
        self._write_executor = ThreadPoolExecutor(4, "api-write")

    @web.middleware
    async def authenticate_request(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        """Require a key on every path, even an unknown one, and convert errors to JSON."""
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                key = request[_API_KEY] = await self._find_key(request)
                semaphore = asyncio.Semaphore(_MAX_REQUESTS_PER_KEY)
                async with self._key_semaphores.setdefault(key.name, semaphore):
                    return await handler(request)
        except Exception as error:
            return create_error_response(request, error)

    async def dispatch_request(self, route: Route, request: web.Request) -> web.Response:
        key, settings = request[_API_KEY], self._settings.current
        if route.scope and route.scope not in key.scopes:
            raise PermissionDeniedError(f"the key {key.name} lacks the scope {route.scope}")
        parameters = parse_parameters(request, route.parameter_type)
        async with self._message_semaphore if route.body_type is bytes else nullcontext():
            api_request = ApiRequest(
                settings,
                self._store,
                self._message_pool,
                create_key_principal(key),
                parameters,
                await read_body(request, route.body_type, settings.limits.message_size),
                request.match_info.get("id", ""),
            )
            if iscoroutinefunction(route.handler):
                return _create_response(await route.handler(api_request))
            executor = self._read_executor if route.method == "GET" else self._write_executor
            return await asyncio.get_running_loop().run_in_executor(
                executor, lambda: _create_response(route.handler(api_request))
            )

    async def close(self, _application: web.Application) -> None:
        self._message_pool.close()

    async def _find_key(self, request: web.Request) -> ApiKey:
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise web.HTTPUnauthorized(text="send the header Authorization: Bearer KEY")
        key = await asyncio.get_running_loop().run_in_executor(
            self._key_executor, find_api_key, self._store, secret.strip()
        )
        if key is None:
            raise web.HTTPUnauthorized(text="the key is unknown or revoked")
        return key


def _create_response(output: object) -> web.Response:
    if output is None:
        return web.Response(status=204)
    if isinstance(output, bytes):
        return web.Response(body=output, content_type=MESSAGE_MEDIA_TYPE)
    return create_json_response(output)
