import asyncio
import email.policy
import re
import time
from datetime import datetime

import pytest

from nbmilter.config.loader import SettingsError, load_settings
from nbmilter.quarantine.digest import get_last_scheduled_time, send_digests
from nbmilter.quarantine.digest_text import defang_links
from nbmilter.storage import open_store
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.journal.hourly_statistics import DAY
from nbmilter.storage.quarantine.digests import FIRST_RETRY_SECONDS
from nbmilter.storage.schema import held_messages
from tests.support.basics import wait_until
from tests.support.quarantine import JOBS, SALES, make_journal_entry, quarantine_message

BASE_URL = "https://mail.example.org/spam"
DIGEST_SETTINGS = {
    "http": {"base_url": f"{BASE_URL}/"},
    "digest": {"sender": "quarantine@example.org", "domains": ["example.org"]},
}


@pytest.fixture
def send_due_digests(site, store, receiver):
    site.configure(**DIGEST_SETTINGS)
    return lambda scheduled_time: asyncio.run(send_digests(site.settings, store, scheduled_time))


def parse_digest(received):
    message = email.message_from_bytes(received.content, policy=email.policy.default)
    return message, *(message.get_body([kind]).get_content() for kind in ("plain", "html"))


def list_notified_recipients(site, store, quarantine_id):
    states = store.review.get_recipient_states(
        store.quarantine.get_message(quarantine_id), site.settings.quarantine
    )
    return [address for address, state in states.items() if state.expires_at]


def test_digest_lists_new_messages_once_per_local_recipient(
    site, store, receiver, send_due_digests
):
    external_addresses = ["a@sub.example.org", "a@myexample.org", "a%elsewhere.test@example.org"]
    shared = quarantine_message(
        store, "Shared", to=["Sales@Example.org", JOBS, *external_addresses], score=9.5
    )
    quarantine_message(store, "Private", score=8.2)
    scheduled_time = time.time()
    quarantine_message(store, "Later")
    assert send_due_digests(scheduled_time) == [(JOBS, 1, None), (SALES, 2, None)]
    assert send_due_digests(scheduled_time) == []
    assert [m.recipients for m in receiver.messages] == [[f"<{JOBS}>"], [f"<{SALES}>"]]
    assert list_notified_recipients(site, store, shared) == [JOBS, SALES]
    message, *bodies = parse_digest(receiver.messages[1])
    assert (message["Auto-Submitted"], message["X-Nbmilter-Digest"]) == ("auto-generated", "1")
    for body in bodies:
        assert re.findall("Private|Shared|Later|jobs", body) == ["Private", "Shared"]
    assert (
        store.samples.submit_correction(message.as_bytes(), "spam", submitter="a", source="train")
        == "digest"
    )
    assert send_due_digests(time.time()) == [(SALES, 1, None)]


def test_concurrent_senders_send_one_digest(site, store, receiver, send_due_digests):
    quarantine_message(store)
    scheduled_time = time.time()

    async def send_concurrently():
        await asyncio.gather(
            *(send_digests(site.settings, store, scheduled_time + n) for n in (0, 0, 1))
        )

    asyncio.run(send_concurrently())
    assert len(receiver.messages) == 1


def test_failed_digest_leaves_messages_unnotified_and_is_retried(
    site, store, receiver, send_due_digests, monkeypatch
):
    quarantine_id = quarantine_message(store, to=[SALES, JOBS])
    scheduled_time = time.time()
    receiver.replies[f"RCPT TO:<{JOBS}>"] = "450 4.2.0 Busy"
    failed, sent = send_due_digests(scheduled_time)
    assert "Busy" in failed.error and sent == (SALES, 1, None)
    assert list_notified_recipients(site, store, quarantine_id) == [SALES]
    receiver.replies.clear()
    assert send_due_digests(scheduled_time) == []
    monkeypatch.setattr(time, "time", lambda: scheduled_time + FIRST_RETRY_SECONDS + 60)
    assert send_due_digests(scheduled_time) == [(JOBS, 1, None)]


def test_next_digest_lists_messages_after_a_crash(store, send_due_digests, monkeypatch):
    quarantine_message(store)
    scheduled_time = time.time()
    assert store.digests.acquire_lease(SALES, scheduled_time)
    monkeypatch.setattr(time, "time", lambda: scheduled_time + DAY)
    assert (send_due_digests(scheduled_time), send_due_digests(scheduled_time + DAY)) == (
        [],
        [(SALES, 1, None)],
    )


def test_messages_over_max_messages_stay_unnotified(site, store, send_due_digests):
    site.configure(digest={"max_messages": 1})
    ids = [quarantine_message(store, score=score) for score in (10.0, 8.0)]
    send_due_digests(time.time())
    assert [list_notified_recipients(site, store, quarantine_id) for quarantine_id in ids] == [
        [],
        [SALES],
    ]


def test_digest_escapes_and_defangs_message_text(store, receiver, send_due_digests):
    subject = "=?utf-8?q?<a_href=3Dhttp://bad.test>go</a>=0D=0ABcc:_x@bad.test=1B?="
    quarantine_message(store, subject, to=["büro@example.org"])
    send_due_digests(time.time())
    assert receiver.messages[0].sender.endswith("SMTPUTF8")
    message, text, page = parse_digest(receiver.messages[0])
    assert "Bcc" not in message and not re.search(r"bad\.test|\x1b", text + page)
    assert all(link.startswith(f'"{BASE_URL}/my/') for link in re.findall(r"<a href=(\S+)", page))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://shop.example/a", "https[:]//shop[.]example/a"),
        ("ｗｗｗ．shop。example", "ｗｗｗ[．]shop[。]example"),
        ("a@192.0.2.1 tel:555", "a[at]192[.]0[.]2[.]1 tel[:]555"),
        ("Re: only $19.99 at 10:30. Wait...", "Re: only $19.99 at 10:30. Wait..."),
    ],
)
def test_defang_links_rewrites_only_link_punctuation(text, expected):
    assert defang_links(text) == expected


def test_last_scheduled_time_can_be_on_the_previous_day():
    def make_timestamp(day, hour):
        return datetime(2026, 3, day, hour).timestamp()

    scheduled_times = [
        get_last_scheduled_time(["16:00", "08:00"], make_timestamp(2, hour))
        for hour in (7, 8, 15, 23)
    ]
    assert scheduled_times == [
        make_timestamp(1, 16),
        make_timestamp(2, 8),
        make_timestamp(2, 8),
        make_timestamp(2, 16),
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        {"digest": {"times": "8am"}},
        {"digest": {"sender": "example.org"}},
        {"digest": {"domains": "a@example.org"}},
        {"http": {"base_url": "spam.example.org"}},
    ],
)
def test_invalid_digest_settings_are_rejected(site, overrides):
    site.configure(**overrides)
    with pytest.raises(SettingsError, match="such as"):
        load_settings(site.config)


def test_daemon_runs_retention_and_sends_no_duplicate_digest_after_restart(site, receiver):
    site.configure(**DIGEST_SETTINGS, quarantine={"max_age": "10d"})
    site.configure(digest={"summary": False})
    store = open_store(site.settings)

    def quarantine_with_age(days, **options):
        is_target_message = held_messages.c.id == quarantine_message(store, **options)
        with store.database.begin_transaction() as connection:
            connection.execute(
                held_messages.update()
                .where(is_target_message)
                .values(held_at=time.time() - days * DAY)
            )

    quarantine_with_age(2, to=[JOBS])
    quarantine_with_age(11, to=["a@elsewhere.test"])
    store.journal.append_entries(
        [make_journal_entry(time=time.time() - days * DAY, subject="aged") for days in (31, 29)]
    )
    site.start()
    wait_until(lambda: "sent 1 digest" in site.read_log(), "the digest")
    wait_until(
        lambda: len(store.journal.find_entries(JournalFilter("aged"), limit=9)) == 1, "retention"
    )
    assert store.quarantine.get_usage()[0] == 1
    site.stop()
    quarantine_with_age(2, to=[JOBS, SALES])
    site.start()
    # Recipients are processed in order, so a duplicate for JOBS would precede the one for SALES.
    assert [m.recipients for m in receiver.wait_for_messages(2)] == [[f"<{JOBS}>"], [f"<{SALES}>"]]
