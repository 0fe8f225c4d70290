"""Headless Chromium against a real daemon, with mail received over SMTP."""

import email.policy
import html
import re
from email.message import EmailMessage

import pytest
from playwright.sync_api import expect

from nbmilter.storage import open_store
from nbmilter.storage.journal.entries import JournalFilter
from tests.support.basics import wait_until
from tests.support.browser import sign_in
from tests.support.mail import GTUBE, make_gtube, make_spam, strip_spam_headers
from tests.support.quarantine import JOBS, SALES


@pytest.fixture
def site(shared_site):
    return shared_site


@pytest.fixture
def receiver(upstream):
    return upstream


def search_quarantine(page, text):
    page.get_by_role("link", name="Quarantine", exact=True).click()
    page.get_by_role("searchbox").fill(text)
    with page.expect_navigation():
        page.keyboard.press("Enter")
    return page.locator("tbody tr")


def test_sign_in_and_sign_out(site, page):
    page.goto("/quarantine")
    expect(page.get_by_role("heading")).to_have_text("Sign in")
    sign_in(site, page)
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    assert "token" not in page.url
    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading")).to_have_text("Sign in")


def test_double_click_releases_a_searched_message_once(site, page, receiver):
    site.send(make_spam(1_000_001), ["office@example.net"])
    site.send(make_spam(1_000_002), ["other@example.net"])
    sign_in(site, page)
    search_quarantine(page, "to:office@example.net").get_by_role("link").click()
    expect(page.locator(".mail-text mark.spam").first).to_be_visible()
    expect(page.locator(".contributions tbody tr").first).to_contain_text("+")
    page.get_by_role("button", name="Release").dblclick()
    expect(page.get_by_role("status")).to_contain_text("Released 1 message")
    expect(page.get_by_text("Nothing here matches")).to_be_visible()
    (delivered,) = receiver.messages
    assert delivered.recipients == ["<office@example.net>"]
    assert strip_spam_headers(delivered.content) == make_spam(1_000_001)
    page.get_by_role("link", name="Lessons").click()
    expect(page.locator("tbody tr").first).to_contain_text(re.compile("ham.*release", re.S))


def test_select_all_deletes_the_page_and_enter_is_a_no_op(site, page, receiver):
    for number in range(3):
        site.send(make_gtube(f"Bulk {number}"), ["office@example.net"])
    sign_in(site, page)
    search_quarantine(page, "bulk").get_by_role("checkbox").first.check()
    page.keyboard.press("Enter")
    expect(page.locator("[data-select-all]")).to_have_text("1 selected")
    page.locator("[data-select-all] input").check()
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_role("status")).to_contain_text("Deleted 3 messages")
    assert receiver.messages == []


def test_threshold_slider_updates_the_preview(site, page):
    sign_in(site, page)
    page.goto("/thresholds")
    page.get_by_role("slider", name="Quarantine").fill("6.5")
    expect(page.locator("pre")).to_contain_text("quarantine: 6.5")


def test_markup_in_mail_is_escaped_and_fits_a_narrow_viewport(site, page, receiver):
    markup = f'"><img src=http://127.0.0.1:{receiver.port}/ onerror=alert(1)><script>x</script>'
    mail = EmailMessage(email.policy.SMTP)
    mail["From"] = '"<script>x</script>" <a@client.test>'
    mail["Subject"] = f"Hostile {markup} {{{{7*7}}}} \u202e\x1b[2J {'W' * 300}"
    mail["Message-ID"] = "<'onfocus='x@client.test>"
    mail.set_content(f"{markup} {'W' * 900} {GTUBE}")
    mail.add_alternative(
        f"{markup}{html.escape(markup)}<a href='javascript:x()'>Click</a>", subtype="html"
    )
    mail.add_attachment(b"x", "application", "pdf", filename=markup)
    site.send(mail.as_bytes(), ["office@example.net"])
    journal = open_store(site.settings).journal
    wait_until(lambda: journal.find_entries(JournalFilter("hostile"), limit=1), "the journal")
    page.set_viewport_size({"width": 360, "height": 700})
    sign_in(site, page)

    def assert_markup_is_escaped():
        expect(page.locator("main")).to_contain_text(f"Hostile {markup} {{{{7*7}}}}")
        assert page.locator("main :is(img, script, [onfocus], [href^=javascript])").count() == 0
        assert not re.search("[\u202e\x1b]", page.content())
        assert page.evaluate("document.documentElement.scrollWidth") == 360

    rows = search_quarantine(page, "hostile")
    assert_markup_is_escaped()
    rows.get_by_role("link").click()
    page.get_by_text("Headers", exact=True).click()
    assert_markup_is_escaped()
    expect(page.locator(".mail-text")).to_contain_text(markup)
    page.get_by_role("button", name="Confirm spam").click()
    expect(page.get_by_role("status")).to_contain_text("Confirmed")
    for path in ("/journal?q=hostile", "/lessons"):
        page.goto(path)
        assert_markup_is_escaped()


def test_digest_link_accesses_only_its_recipients_messages(site, page, receiver):
    site.send(b"Cc: jobs@example.org\r\n" + make_gtube("For both"), [SALES, JOBS])
    site.send(make_gtube("For jobs alone"), [JOBS])
    site.run_subprocess("digest", SALES)  # Playwright runs an event loop in this thread.
    digest = email.message_from_bytes(receiver.messages.pop().content, policy=email.policy.default)
    ids_by_subject = {message["subject"]: message["id"] for message in site.list_quarantined()}
    page.set_content(digest.get_body(["html"]).get_content())
    page.get_by_role("link", name="Review").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("For both")
    assert "jobs" not in page.content() and receiver.messages == []
    link = page.url

    assert (
        page.goto(link.replace(ids_by_subject["For both"], ids_by_subject["For jobs alone"])).status
        == 404
    )
    not_found_page = page.content()
    page.goto(link.replace(ids_by_subject["For both"], "1.2"))
    assert page.content() == not_found_page
    token = re.search("token=([^&]+)", link)[1]
    for action in ("release", "confirm", "delete"):
        form = {
            "token": token,
            "do": f"{action} {ids_by_subject['For jobs alone']}",
            "recipient": JOBS,
        }
        page.request.post("/my/act", form=form | {"by_recipient": "1"})
    assert page.goto(f"/quarantine?token={token}").status == 403

    page.goto(f"/my/?token={token}")
    assert "jobs" not in page.content()
    page.locator("tbody").get_by_role("button", name="Release").click()
    expect(page.get_by_role("status")).to_contain_text("Released 1 message")
    assert [message.recipients for message in receiver.messages] == [[f"<{SALES}>"]]
    remaining = open_store(site.settings).review.search_for_recipient(JOBS, size=9).messages
    assert [message.recipients for message in remaining] == [[JOBS], [JOBS]]
