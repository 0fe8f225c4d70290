"""Entries, preferences, undo and fresh links, in a browser."""

import email.policy
import re

import pytest
from playwright.sync_api import expect

from nbmilter.auth.tokens import TokenPurpose, TokenSigner
from nbmilter.storage import open_store
from nbmilter.storage.preferences import RecipientPreferences, StoredEntry
from tests.support.basics import wait_until
from tests.support.browser import PHONE_VIEWPORT, sign_in
from tests.support.quarantine import quarantine_message


@pytest.fixture
def store(shared_site):
    store = open_store(shared_site.settings)
    yield store
    store.close()


def create_token(store, address):
    return TokenSigner(store).sign(TokenPurpose.RECIPIENT, address)


def click_button(page, name, expected_text=None):
    page.get_by_role("button", name=name, exact=True).last.click()
    if expected_text:
        expect(page.locator(".flash-messages")).to_contain_text(expected_text)


def list_entries(store, scope):
    return [(each.list_name, each.pattern) for each in store.preferences.iter_entries(None, scope)]


def list_label_states(store, submitter):
    return [event.state for event in store.samples.list_events(submitter=submitter)]


def test_recipient_allows_and_blocks_senders(store, page, upstream):
    address = "ann@example.org"
    quarantine_message(store, "Newsletter", ["ann+news@example.org"], author="N <News@paper.test>")
    quarantine_message(store, "Pills", [address], author="pills@spam.test")
    page.set_viewport_size(PHONE_VIEWPORT)
    page.goto(f"/my/?token={create_token(store, address)}")
    page.get_by_role("link", name="Newsletter").click()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    click_button(page, "Release and always allow", f"Allowed news@paper.test for {address}")
    assert [message.recipients for message in upstream.messages] == [["<ann+news@example.org>"]]
    page.get_by_role("link", name="Pills").click()
    click_button(page, "Block sender", "Blocked pills@spam.test")
    expect(page.get_by_role("link", name="Confirmed spam (1)")).to_be_visible()
    assert list_entries(store, address) == [
        ("allow", "news@paper.test"),
        ("deny", "pills@spam.test"),
    ]

    page.get_by_role("link", name="Settings").click()
    click_button(page, "Remove pills@spam.test", "Removed")
    page.get_by_label("Sender").fill("*.exe")
    click_button(page, "Block", "Nothing was changed")
    page.get_by_label("Sender").fill("Offers.example")
    click_button(page, "Block", "Blocked offers.example")
    page.get_by_label("Tag only").check()
    page.get_by_label("once a week").check()
    click_button(page, "Save", "Saved")
    expect(page.get_by_label("once a week")).to_be_checked()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    assert list_entries(store, address) == [
        ("allow", "news@paper.test"),
        ("deny", "offers.example"),
    ]
    assert store.preferences.get_preferences([address])[address] == RecipientPreferences(
        True, "weekly"
    )


def test_undo_of_spam_reverts_only_the_own_confirmation(shared_site, store, page):
    first, second = "bea@example.org", "ben@example.org"
    message = store.quarantine.get_message(quarantine_message(store, "Undoable", [first, second]))

    def list_confirmed_recipients():
        states = store.review.get_recipient_states(message, shared_site.settings.quarantine)
        return [address for address, state in states.items() if state.is_confirmed]

    page.goto(f"/my/?token={create_token(store, second)}")
    click_button(page, "Spam", "Confirmed")
    page.goto(f"/my/?token={create_token(store, first)}")
    click_button(page, "Spam", "Confirmed")
    click_button(page, "Undo", "Undid")
    expect(page.get_by_role("link", name="To review (1)")).to_be_visible()
    click_button(page, "Spam", "Confirmed")
    page.get_by_role("link", name="Confirmed spam (1)").click()
    expect(page.locator("tbody")).to_contain_text("Undoable")
    click_button(page, "Undo", "Undid")
    assert list_label_states(store, first) == ["undone", "undone"]
    assert "undone" not in list_label_states(store, second)

    sign_in(shared_site, page)
    page.goto("/quarantine?q=undoable")
    click_button(page, "Spam", "Confirmed")
    assert list_confirmed_recipients() == [first, second]
    click_button(page, "Undo", "Undid")
    assert list_confirmed_recipients() == [second]


def test_administrator_manages_entries_and_preferences(shared_site, store, page):
    store.preferences.put_entries(
        StoredEntry("deny", f"bulk{number:02}.example", "bulk.test") for number in range(51)
    )
    sign_in(shared_site, page)
    page.get_by_role("link", name="Senders").click()
    page.get_by_label("Sender").fill("198.51.100.0/24")
    click_button(page, "Block", "for the whole site")
    page.get_by_label("Sender").fill("partner.example")
    page.get_by_label("For recipient").fill("Cleo@example.org")
    page.get_by_label("without authentication").check()
    click_button(page, "Allow", "Allowed partner.example for cleo@example.org")
    click_button(page, "Remove 198.51.100.0/24", "Removed")
    assert list_entries(store, "") == []
    page.goto("/senders?q=BULK")
    page.get_by_role("link", name="Next page").click()
    expect(page.locator(".entry-list li")).to_have_count(1)
    page.get_by_label("Recipient", exact=True).fill("cleo@example.org")
    click_button(page, "Open")
    expect(page.locator(".entry-list")).to_contain_text("without authentication")
    page.get_by_label("Never").check()
    click_button(page, "Save", "Saved")
    preferences = store.preferences.get_preferences(["cleo@example.org"])
    assert preferences == {"cleo@example.org": RecipientPreferences(False, "never")}


def test_recipient_cannot_access_other_mail_or_settings(store, page, upstream):
    owner, other = "dora@example.org", "dirk@example.org"
    message = store.quarantine.get_message(quarantine_message(store, "Private", [owner]))
    store.review.confirm_spam(message, [owner], by=owner)
    store.preferences.put_entries([StoredEntry("deny", "secret.example", owner)])
    token = create_token(store, other)
    for path in ("settings?scope=dora@example.org&", "?show=confirmed&"):
        page.goto(f"/my/{path}token={token}")
        assert not re.search(r"secret|Private|\(1\)", page.locator("main").inner_text())
    for action in ("allow", "block", "unconfirm"):
        page.request.post("/my/act", form={"token": token, "do": f"{action} {message.id}"})
    for scope in (owner, "example.org", ""):
        form = {"token": token, "scope": scope, "list": "deny", "pattern": "secret.example"}
        form |= {"spam_action": "tag", "unauthenticated": "on"}
        for action in ("remove", "save", "allow"):
            page.request.post("/my/settings", form=form | {"do": action})
            assert page.request.post("/settings", form=form | {"do": action}).status == 403
    assert page.goto(f"/senders?token={token}").status == 403
    assert list_entries(store, owner) == [("deny", "secret.example")]
    assert list_entries(store, "") == list_entries(store, "example.org") == upstream.messages == []
    (entry,) = store.preferences.iter_entries(scope=other)
    assert (entry.pattern, entry.is_unauthenticated) == ("secret.example", False)
    assert store.preferences.get_preferences([owner])[owner] == RecipientPreferences()
    assert store.review.count_for_recipients([owner]) == {True: 1}


def test_expired_link_leads_to_a_fresh_one(shared_site, store, page, upstream):
    address = "erin@example.org"
    quarantine_message(store, "Waiting", [address])
    page.goto("/my/?token=expired")
    page.get_by_role("link", name="Get a new link").click()
    responses = set()
    for text in ("erin@elsewhere.test", "Erin+x@example.org", address):
        page.get_by_label("Your email address").fill(text)
        click_button(page, "Send me a link")
        expect(page.get_by_role("heading")).to_have_text("Check your inbox")
        responses.add(page.content())
        page.get_by_role("link", name="Enter another address").click()
    wait_until(lambda: "sent a requested link" in shared_site.read_log(), "the link")
    (received,) = upstream.messages
    assert (received.recipients, len(responses)) == ([f"<{address}>"], 1)
    text = email.message_from_bytes(received.content, policy=email.policy.default).get_content()
    page.goto(re.search(r"http\S+", text)[0])
    expect(page.locator("tbody")).to_contain_text("Waiting")
