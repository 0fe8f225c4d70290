"""Helpers for tests that drive the console in Chromium."""

from contextlib import contextmanager

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
PHONE_VIEWPORT = {"width": 360, "height": 700}


@contextmanager
def open_page(chromium, base_url, **context_options):
    """Fails the test on a script error, a CSP violation, or a request to another origin."""
    errors = []
    with chromium.new_context(base_url=base_url, **context_options) as context:
        page = context.new_page()
        page.set_default_timeout(30_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "status of 4" in line.text or errors.append(line.text))
        page.on(
            "request",
            lambda request: request.url.startswith(base_url) or errors.append(request.url),
        )
        yield page
    assert errors == []


def sign_in(site, page):
    page.goto(site.run("console").stdout.strip())
