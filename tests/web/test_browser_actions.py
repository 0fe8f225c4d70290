"""Quarantine actions in Chromium: they apply to what the page displayed, and report the outcome."""

import re
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from nbmilter.auth.tokens import TokenPurpose, TokenSigner
from nbmilter.storage import open_store
from nbmilter.web.console import actions
from tests.support.basics import find_free_port, require_program, wait_until
from tests.support.browser import PHONE_VIEWPORT, open_page, sign_in
from tests.support.console import serve_console
from tests.support.deployment import start_deployment
from tests.support.mail import RECIPIENT, SENDER, get_header_values, make_gtube
from tests.support.quarantine import quarantine_message
from tests.support.receiver import _SmtpHandler

ERIN, FRANK = "erin@actions.example", "frank@actions.example"


@pytest.fixture
def shared_store(shared_site, page):
    """The store of `shared_site`, with `page` signed in."""
    sign_in(shared_site, page)
    store = open_store(shared_site.settings)
    yield store
    store.close()


def quarantine_series(store, word, count, recipient=ERIN):
    return [quarantine_message(store, f"{word} n{index}", [recipient]) for index in range(count)]


def create_recipient_path(store, address):
    return f"/my/?token={TokenSigner(store).sign(TokenPurpose.RECIPIENT, address)}"


def get_bulk_button(page, name):
    return page.locator(".bulk-actions").get_by_role("button", name=name)


def get_row_button(page, name, index=0):
    return page.locator("tbody tr").nth(index).get_by_role("button", name=name)


def list_checked_ids(page):
    return page.locator("[name=id]:checked").evaluate_all("nodes => nodes.map(n => n.value)")


@pytest.mark.parametrize("has_scripts", [True, False])
def test_selection_never_moves_to_other_messages(chromium, shared_site, has_scripts):
    word, store = f"selection{has_scripts}", open_store(shared_site.settings)
    ids = quarantine_series(store, word, 4)
    base_url = shared_site.settings.http.base_url
    with open_page(chromium, base_url, java_script_enabled=has_scripts) as page:
        sign_in(shared_site, page)
        page.goto(f"/quarantine?q={word}&order=newest")
        for index in (3, 2):
            page.get_by_label(f"Select {word} n{index}").check()
        page.get_by_role("link", name=f"{word} n0").click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{word} n0")
        quarantine_series(store, f"{word} later", 2)
        page.go_back()
        expect(page.locator("tbody tr")).to_have_count(6)
        assert list_checked_ids(page) == ([ids[3], ids[2]] if has_scripts else [])


@pytest.mark.parametrize("action", ["Release", "Spam"])
def test_slow_double_click_acts_on_one_row(shared_store, page, upstream, action):
    word = f"double{action}"
    quarantine_series(shared_store, word, 3)
    page.goto(f"/quarantine?q={word}")
    button = get_row_button(page, action)
    box = button.bounding_box()
    # Hold the guard's animation at 400 ms, so that the test does not depend on the machine's speed.
    page.add_init_script("""addEventListener("DOMContentLoaded", () => {
        for (const animation of document.getAnimations()) {
            animation.pause();
            animation.currentTime = 400;
        }
    })""")
    with page.expect_navigation():
        button.click()
    assert get_row_button(page, action).bounding_box() == box
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    assert page.locator("form[aria-busy]").count() == 0
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(2)
    assert len(upstream.messages) == (action == "Release")


def test_deletion_can_be_undone_or_purged(shared_store, page):
    ids = quarantine_series(shared_store, "regret", 2)
    page.goto("/quarantine?q=regret")
    page.get_by_label("Select all").check()
    get_bulk_button(page, "Delete").click()
    expect(page.get_by_role("status")).to_have_text(
        f"Deleted 2 messages: “regret n1” and 1 more, for {ERIN}."
    )
    expect(page.locator("tbody tr")).to_have_count(0)
    page.get_by_role("button", name="Undo").click()
    expect(page.locator("tbody tr")).to_have_count(2)

    page.get_by_label("Select all").check()
    get_bulk_button(page, "Delete").click()
    expect(page.get_by_role("status")).to_contain_text("Deleted 2")
    page.get_by_role("link", name="Deleted mail").click()
    page.locator("li", has_text="regret n0").get_by_role("button", name="Restore").click()
    expect(page.get_by_role("status")).to_contain_text("Restored 1 message: “regret n0”")
    page.get_by_label("Select regret n1").check()
    page.get_by_text("Delete now").click()
    page.get_by_role("button", name="Delete permanently").click()
    expect(page.get_by_role("status")).to_contain_text("Permanently deleted 1 message")
    assert [bool(shared_store.quarantine.content.read(item)) for item in ids] == [True, False]


def test_recipient_restores_only_their_own_deleted_mail(shared_store, page):
    own, other = "own@actions.example", "other@actions.example"
    shared_id = quarantine_message(shared_store, "Shared", [own, other])
    foreign_id = quarantine_message(shared_store, "Foreign", [other])
    for quarantine_id in (shared_id, foreign_id):
        shared_store.trash.add_recipients(quarantine_id, [own, other], "batch")
    page.goto(create_recipient_path(shared_store, own))
    page.get_by_role("link", name="Deleted mail").click()
    expect(page.locator(".message-list li")).to_have_count(1)
    assert other not in page.content()
    token = page.locator("[name=token]").first.input_value()
    page.request.post("/my/act", form={"token": token, "do": f"purge {foreign_id}"})
    page.request.post("/my/act", form={"token": token, "do": "restore", "deletion": "batch"})
    assert shared_store.quarantine.get_message(shared_id).recipients == [own]
    deleted = shared_store.trash.find_messages(addresses=[own, other], size=9).messages
    assert [message.recipients for message in deleted] == [[other], [other]]


def test_bulk_release_lists_the_messages_for_confirmation(shared_store, page, upstream):
    quarantine_series(shared_store, "confirmable", 2)
    page.goto("/quarantine?q=confirmable")
    page.get_by_label("Select all").check()
    get_bulk_button(page, "Release").click()
    expect(page.locator(".message-list li")).to_contain_text(["confirmable n1", "confirmable n0"])
    assert upstream.messages == []
    quarantine_series(shared_store, "confirmable later", 1)
    page.get_by_role("button", name="Release 2 messages").click()
    expect(page.locator("tbody tr")).to_contain_text(["confirmable later"])
    assert len(upstream.messages) == 2


@pytest.mark.parametrize("is_message_page", [False, True])
def test_search_for_a_recipient_releases_only_to_them(
    shared_store, page, upstream, is_message_page
):
    word = f"searched{is_message_page}"
    quarantine_id = quarantine_message(shared_store, word, [ERIN, FRANK])
    page.goto(f"/quarantine?q={word}+{FRANK}")
    expect(page.locator("td.recipients")).to_have_text(FRANK)
    if is_message_page:
        page.get_by_role("link", name=word).click()
        page.get_by_role("button", name="Release").click()
    else:
        get_row_button(page, "Release").click()
    expect(page.get_by_text("Nothing here matches")).to_be_visible()
    assert [message.recipients for message in upstream.messages] == [[f"<{FRANK}>"]]
    assert shared_store.quarantine.get_message(quarantine_id).recipients == [ERIN]


@pytest.mark.parametrize("is_recipient", [False, True])
def test_clearing_the_last_page_returns_to_the_first(shared_store, page, is_recipient):
    address = f"pages{is_recipient:d}@actions.example"
    quarantine_series(shared_store, "paged", 51, address)
    search_path = f"/quarantine?q={address}"
    page.goto(create_recipient_path(shared_store, address) if is_recipient else search_path)
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    get_row_button(page, "Spam").click()
    expect(page.get_by_role("status")).to_contain_text("Confirmed 1 message")
    expect(page.locator("tbody tr")).to_have_count(50)


def test_error_pages_link_to_a_working_page(shared_store, page):
    query = create_recipient_path(shared_store, ERIN).removeprefix("/my/")
    for path, expected_status in [
        ("/message?id=1.2", 404),
        ("/quarantine?q=***", 400),
        ("/quarantine?order=none", 400),
        ("/journal?since=yesterday", 400),
        ("/act", 405),
        ("/sign-out", 405),
        ("/no/such/page", 404),
        (f"/my/message{query}&id=1.2", 404),
        (f"/my/{query}&after=x", 400),
        (f"/my/act{query}", 405),
        (f"/my/no/page{query}", 404),
    ]:
        assert page.goto(path).status == expected_status, path
        assert page.evaluate("document.styleSheets[0].cssRules.length") > 0, path
        with page.expect_navigation() as navigation:
            page.locator(".empty a").first.click()
        assert navigation.value.status == 200, path
        assert ("/my/" in page.url) == path.startswith("/my/")


@pytest.mark.parametrize("command", ["RCPT", "."])
@pytest.mark.parametrize("code", [450, 550])
def test_only_a_temporary_refusal_suggests_a_retry(shared_store, page, upstream, command, code):
    address = f"refused{code}x{len(command)}@actions.example"
    quarantine_message(shared_store, "Refused", [address])
    upstream.replies[command] = f"{code} Refused"
    page.goto(create_recipient_path(shared_store, address))
    get_row_button(page, "Release").click()
    expected_text = "try again later" if code == 450 else "refused it permanently"
    expect(page.get_by_role("alert")).to_contain_text(expected_text)
    expect(page.locator("tbody tr")).to_have_count(1)


def test_phone_shows_the_address_and_keeps_the_scroll_position(shared_store, page):
    author = f"{'Accounts Department ' * 15}<billing@a-long-subdomain.of.some-shop.example>"
    for index in range(20):
        quarantine_message(shared_store, f"scrolled n{index}", [ERIN], author=author)
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto("/quarantine?q=scrolled")
    address = page.locator(".address").first
    expect(address).to_have_text("<billing@a-long-subdomain.of.some-shop.example>")
    expect(address).to_be_in_viewport(ratio=1)
    assert address.evaluate("node => node.scrollWidth <= node.clientWidth")
    get_row_button(page, "Spam", 10).scroll_into_view_if_needed()
    get_row_button(page, "Spam", 10).click(trial=True)
    scroll_y = page.evaluate("scrollY")
    with page.expect_navigation():
        get_row_button(page, "Spam", 10).click()
    expect(page.get_by_role("status")).to_be_in_viewport(ratio=1)
    assert page.evaluate("scrollY") == scroll_y > PHONE_VIEWPORT["height"]
    with page.expect_navigation():
        # Not `click`, which may scroll the page before it clicks.
        page.locator("tbody tr").nth(10).get_by_role("link").dispatch_event("click")
    with page.expect_navigation():
        page.get_by_role("link", name="Back to the list").click()
    assert page.evaluate("scrollY") == scroll_y


@contextmanager
def run_documented_nginx(directory, console_port):
    """Yield the URL of an nginx that has the manual's `location`, and a 10 s upstream timeout."""
    program, port = require_program("nginx"), find_free_port()
    manual = (Path(__file__).parents[2] / "docs/quarantine.md").read_text()
    location = re.search(r"```nginx\n(.*?)```", manual, re.S)[1].replace("9325", str(console_port))
    temporary_paths = "".join(
        f"{name}_temp_path {directory}/{name};"
        for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (directory / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid {directory}/nginx.pid; events {{}}
        error_log {directory}/error.log info;
        http {{
            {temporary_paths} access_log {directory}/access.log; proxy_read_timeout 10s;
            server {{ listen 127.0.0.1:{port}; {location} }}
        }}""")
    command = [program, "-e", directory / "error.log", "-c", directory / "nginx.conf"]
    with subprocess.Popen(command) as process:
        try:
            wait_until((directory / "nginx.pid").exists, "nginx")
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def test_slow_release_behind_nginx(chromium, site, receiver, tmp_path, monkeypatch):
    may_reply, receive_content = threading.Event(), _SmtpHandler.receive_content
    monkeypatch.setattr(
        _SmtpHandler, "receive_content", lambda *args: may_reply.wait(60) and receive_content(*args)
    )
    store = open_store(site.settings)
    quarantine_id = quarantine_message(store, "Slow", [ERIN])
    path = "/spam" + create_recipient_path(store, ERIN)
    with run_documented_nginx(tmp_path, site.http_port) as url, open_page(chromium, url) as page:
        with serve_console(site, store):
            stale_pages = {name: page.context.new_page() for name in ("Release", "Delete", "Spam")}
            for tab in (page, *stale_pages.values()):
                tab.goto(path)
            with monkeypatch.context() as patch:
                patch.setattr(actions, "RESPONSE_TIMEOUT_SECONDS", 0.2)
                get_row_button(page, "Release").click()
                expect(page.get_by_role("status")).to_contain_text("Still in progress: “Slow”")
            wait_until(lambda: receiver.connections, "the connection")
            page.reload()
            expect(page.locator("tbody tr")).to_contain_text("Being released")
            for name, tab in stale_pages.items():
                tab.get_by_label("Select all").check()
                get_bulk_button(tab, name).click()
                expect(tab.get_by_role("status")).to_contain_text("Already being released")
            may_reply.set()
            wait_until(lambda: store.samples.list_events(), "the training sample")
        assert page.request.get(path).status == 502  # nginx would log this request's URL.
    assert len(receiver.messages) == 1 and store.quarantine.content.read(quarantine_id) is None
    assert [event.label for event in store.samples.list_events()] == ["ham"]
    assert "token" not in "".join(log.read_text() for log in tmp_path.glob("*.log"))


def test_release_through_postfix_names_the_deny_entry(chromium, tmp_path):
    require_program("postfix", root=True)
    with start_deployment("before-queue", tmp_path, deny=[{"sender": SENDER}]) as deployment:
        assert deployment.send(make_gtube("Denied")) == 250
        assert deployment.pop_delivered() == []
        with open_page(chromium, deployment.site.settings.http.local_url) as page:
            sign_in(deployment.site, page)
            page.goto("/quarantine")
            get_row_button(page, "Release").click()
            expect(page.get_by_role("status")).to_contain_text(
                [f"Released 1 message: “Denied”, for {RECIPIENT}.", f"deny entry {SENDER}"]
            )
        (delivered,) = deployment.pop_delivered()
        assert get_header_values(delivered, "Subject") == ["Denied"]
