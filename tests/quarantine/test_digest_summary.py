"""Digest frequency, the postmaster's summary, fresh links, and the size and text of a digest."""

import asyncio
import re
import time

import pytest

from nbmilter.auth.tokens import TokenSigner
from nbmilter.filtering.forwarded_digests import DigestKey, remove_digest
from nbmilter.mail.parser import parse_message
from nbmilter.quarantine.digest import send_digests
from nbmilter.quarantine.digest_links import admit_link_request
from nbmilter.quarantine.digest_summary import send_summary
from nbmilter.quarantine.digest_text import defang_links
from nbmilter.storage import open_store
from nbmilter.storage.journal.hourly_statistics import DAY
from nbmilter.storage.schema import held_messages
from tests.quarantine.test_digest import DIGEST_SETTINGS, list_notified_recipients, parse_digest
from tests.support.quarantine import JOBS, SALES, quarantine_message

pytestmark = pytest.mark.slow


@pytest.fixture
def advance_clock(monkeypatch):
    def advance(seconds):
        now = time.time() + seconds
        monkeypatch.setattr(time, "time", lambda: now)

    return advance


@pytest.fixture
def run_summary(site, store, receiver):
    return lambda: asyncio.run(send_summary(site.settings, store, time.time()))


def test_digest_frequency_sets_the_interval(site, store, receiver, advance_clock):
    site.configure(**DIGEST_SETTINGS)
    periods = {name: [] for name in ("scheduled", "daily", "weekly", "never")}
    for name in periods:
        store.preferences.update_preferences(f"{name}@example.org", digest_frequency=name)
    settings = site.settings
    for period in range(15):
        quarantine_message(store, to=[f"{name}+shop@example.org" for name in periods])
        for result in asyncio.run(send_digests(settings, store, time.time())):
            periods[result.recipient.partition("@")[0]].append((period, result.message_count))
        advance_clock(DAY / 2)
    assert periods == {
        "scheduled": [(period, 1) for period in range(15)],
        "daily": [(0, 1), *((period, 2) for period in range(2, 15, 2))],
        "weekly": [(0, 1), (14, 14)],
        "never": [],
    }


def test_default_summary_reports_each_message_once(
    site, store, receiver, run_summary, advance_clock
):
    assert run_summary() is None
    advance_clock(DAY)
    quarantine_id = quarantine_message(store, "Visit bad.test", to=[SALES, JOBS])
    assert (run_summary(), run_summary()) == (("postmaster", 1, None), None)
    summary = parse_message(receiver.messages[0].content)
    assert summary.subject == "Summary: 1 message held as spam"
    assert all(text in summary.text for text in (SALES, JOBS, quarantine_id, "bad[.]test"))
    assert "token" not in summary.text
    assert list_notified_recipients(site, store, quarantine_id) == []
    advance_clock(DAY)
    assert run_summary() is None
    advance_clock(DAY)
    quarantine_message(store, "Second")
    assert run_summary() == ("postmaster", 1, None)


def test_summary_covers_recipients_without_digests(
    site, store, receiver, run_summary, advance_clock
):
    site.configure(**DIGEST_SETTINGS)
    excluded = ["never@example.org", "failing@example.org", "a@other.test"]
    store.preferences.update_preferences(excluded[0], digest_frequency="never")
    store.preferences.update_preferences(JOBS, digest_frequency="weekly")
    receiver.replies[f"RCPT TO:<{excluded[1]}>"] = "550 5.1.1 Unknown"
    quarantine_message(store, to=[SALES, JOBS, *excluded])
    asyncio.run(send_digests(site.settings, store, time.time()))
    quarantine_message(store, "Awaits a digest", to=[SALES, JOBS])

    def list_reported_addresses():
        assert run_summary() == ("postmaster@example.org", 1, None)
        return set(re.findall(r" 1 (\S+@\S+)", parse_message(receiver.messages[-1].content).text))

    assert list_reported_addresses() == set(excluded)
    store.preferences.update_preferences(JOBS, digest_frequency="never")
    advance_clock(DAY)
    assert list_reported_addresses() == {JOBS}


def test_failed_summary_is_retried_and_falls_back_to_plain_postmaster(
    site, store, receiver, run_summary, advance_clock
):
    site.configure(domains=["example.org"])
    quarantine_message(store)
    receiver.replies["RCPT TO:<postmaster@example.org>"] = "450 4.2.0 Busy"
    assert "Busy" in run_summary().error
    receiver.replies["RCPT TO:<postmaster@example.org>"] = "550 5.1.1 Unknown"
    advance_clock(600)
    assert run_summary() == ("postmaster", 1, None)


def test_forwarded_summary_is_recognized(site, store, receiver, run_summary):
    site.configure(digest={"summary_recipient": "it@example.org"})
    for number in range(45):
        quarantine_message(store, f"Cheap pills {number}", to=[f"user{number}@example.org"])
    assert run_summary() == ("it@example.org", 45, None)
    key = DigestKey().refresh(store, site.settings).key
    assert key == TokenSigner(store).digest_key
    summary = parse_message(receiver.messages[0].content)
    remainder = remove_digest(summary, key, "it@example.org", "None")
    assert (remainder.subject, remainder.text) == ("", "")


def test_link_requests_are_rate_limited(site, store, advance_clock):
    site.configure(**DIGEST_SETTINGS)
    settings = site.settings
    quarantine_message(store, to=[SALES, JOBS])

    def count_admitted(addresses):
        return sum(admit_link_request(settings, store, address) for address in addresses)

    assert count_admitted(["a@elsewhere.test"]) == 0
    assert count_admitted(f"guess{number}@example.org" for number in range(40)) == 30
    assert count_admitted([JOBS, JOBS, "jobs+1@example.org"]) == 1
    admitted_count = 0
    for _ in range(8):
        admitted_count += count_admitted([SALES])
        advance_clock(301)
    assert admitted_count == 5
    advance_clock(DAY)
    assert count_admitted([SALES]) == 1


@pytest.mark.parametrize(
    ("subject", "is_complete"),
    [("Your exclusive offer ends on Friday, act now", True), ("特" * 200, False)],
)
def test_full_digest_is_not_clipped(site, receiver, subject, is_complete):
    site.configure(**DIGEST_SETTINGS)
    store = open_store(site.settings)
    name = "Bank " * 400 if not is_complete else "Shop offers"
    for _ in range(200):
        quarantine_message(store, subject, author=f"{name} <offers@shop.example>")
    (result,) = asyncio.run(send_digests(site.settings, store, time.time()))
    message, *bodies = parse_digest(receiver.messages[0])
    assert all(len(part.as_bytes()) < 100_000 for part in message.iter_parts())
    assert (result.message_count == 200) == is_complete
    for body in bodies:
        assert body.index("All your quarantined mail") < body.index(subject[:20])
        assert body.count("offers[at]shop[.]example") == result.message_count
        assert (f"also has {200 - result.message_count} more" in body) != is_complete
    unlisted_count = store.digests.list_unnotified_messages(SALES, time.time(), limit=1)[1]
    assert unlisted_count == 200 - result.message_count


@pytest.mark.parametrize(
    "subject",
    [
        "Order No.A17 has shipped",
        "ご注文ありがとうございます。発送しました。",
        "您好，订单已发货。中国邮政（１２３）",
        "Re:Fwd:Minutes.docx, e.g. v2.1 @ 10:30… Acme™",
    ],
)
def test_ordinary_subject_is_unchanged(subject):
    assert defang_links(subject) == subject


def test_hosts_are_defanged_inside_other_scripts():
    text = "请看a.shop.com点击。пример.рф www.x1 x.xn--p1ai"
    assert defang_links(text) == "请看a[.]shop[.]com点击。пример[.]рф www[.]x1 x[.]xn--p1ai"


def test_digest_command_sends_a_link_or_the_summary(site, receiver):
    site.configure(**DIGEST_SETTINGS)
    assert "sent a fresh link" in site.run("digest", "Sales+x@example.org").stdout
    assert receiver.messages[0].recipients == [f"<{SALES}>"]
    assert "/my/?token=" in parse_message(receiver.messages[0].content).text
    quarantine_message(open_store(site.settings), to=["a@other.test"])
    assert site.run("digest", "--summary").stdout == "postmaster@example.org: listed 1 message\n"


def test_daemon_sends_the_summary_with_no_settings(site, receiver):
    store = open_store(site.settings)
    quarantine_message(store)
    with store.database.begin_transaction() as connection:
        connection.execute(held_messages.update().values(held_at=time.time() - 2 * DAY))
    site.start()
    (summary,) = receiver.wait_for_messages()
    assert summary.recipients == ["<postmaster>"] and SALES.encode() in summary.content
