"""The console in a thread of the test process, and an HTTP client for it."""

import asyncio
import html
import re
import socket
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlencode

from nbmilter.auth.tokens import create_sign_in_link
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.web.server import run_http_server


class Browser:
    def __init__(self, site, store):
        self.site, self.store = site, store
        cookies = urllib.request.HTTPCookieProcessor()
        self.cookies = cookies.cookiejar
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), cookies)

    def open(self, url, data=None):
        try:
            response = self._opener.open(url, data)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            source = response.read().decode()
        text = " ".join(html.unescape(re.sub("<[^>]*>", " ", source)).split())
        return SimpleNamespace(
            status=response.status,
            url=response.url,
            headers=response.headers,
            source=source,
            text=text,
        )

    def get(self, path, /, **query):
        return self.open(f"http://127.0.0.1:{self.site.http_port}{path}?{urlencode(query)}")

    def post(self, path, **form):
        data = urlencode({"token": self.token, **form}, doseq=True).encode()
        return self.open(f"http://127.0.0.1:{self.site.http_port}{path}", data)

    def sign_in(self):
        page = self.open(create_sign_in_link(self.site.settings, self.store, "postmaster"))
        self.token = re.search('name="token" value="(.*?)"', page.source)[1]
        return self


@contextmanager
def serve_console(site, store, health_errors=()):
    loop, listener = asyncio.new_event_loop(), socket.create_server(("127.0.0.1", site.http_port))
    settings = ReloadableSettings(None, site.settings)
    task = loop.create_task(
        run_http_server(
            settings, store, listener, metrics=lambda: b"up 1\n", health=lambda: list(health_errors)
        )
    )

    def run_loop():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.close()

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield Browser(site, store).sign_in()
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
