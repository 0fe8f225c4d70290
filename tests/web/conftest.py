"""Fixtures for browser tests: one daemon for all modules, and one Chromium for each."""

import pytest
from playwright.sync_api import sync_playwright

from tests.support.basics import require_program
from tests.support.browser import OFFLINE_FLAGS, open_page
from tests.support.receiver import Receiver
from tests.support.site import Site


@pytest.fixture(scope="module")
def chromium():
    """Playwright runs an event loop in the main thread: use `Site.run_subprocess` for commands
    that call `asyncio.run`. A wider scope would break that call in other modules too."""
    program = require_program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE_FLAGS)


@pytest.fixture(scope="session")
def shared_site(tmp_path_factory):
    """A trained, running daemon. Each test uses its own subjects or recipients."""
    site = Site(tmp_path_factory.mktemp("site"))
    site.configure(
        http={"base_url": f"http://127.0.0.1:{site.http_port}"},
        digest={"sender": "quarantine@example.org", "domains": ["example.org"], "times": []},
    )
    site.train()
    yield site.start()
    site.stop()
    assert "Traceback" not in site.read_log(), site.read_log()


@pytest.fixture
def upstream(shared_site):
    """The SMTP server to which `shared_site` delivers."""
    receiver = Receiver(shared_site.upstream_port)
    yield receiver
    receiver.stop()


@pytest.fixture
def page(chromium, shared_site, upstream):
    with open_page(chromium, shared_site.settings.http.base_url) as page:
        yield page
