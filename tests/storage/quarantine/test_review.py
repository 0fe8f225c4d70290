import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from nbmilter.config.values import Duration
from nbmilter.config.web import QuarantineSettings
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.journal.hourly_statistics import DAY
from nbmilter.storage.quarantine.messages import (
    NotQuarantinedError,
    QuarantineFullError,
    normalize_recipient,
)
from tests.support.quarantine import JOBS, SALES, quarantine_message

DEFAULTS = QuarantineSettings()


def search_ids(store, text="", *, confirmed=False, order="lowest"):
    ids, after = [], None
    while True:
        page = store.review.search_messages(
            text, confirmed=confirmed, order=order, after=after, size=4
        )
        ids += [message.id for message in page.messages]
        if (after := page.next_cursor) is None:
            return ids


def expire_after(store, days, settings=DEFAULTS, limit=10):
    return store.review.expire_messages(settings, time.time() + days * DAY, limit=limit)


def find_journal_entries(store, action):
    return list(store.journal.find_entries(JournalFilter(action=action), limit=99).values())


def test_pagination_handles_equal_scores_in_every_order(store):
    generator = random.Random(1)
    scores = [generator.choice([8.0, 8.1, 9.3, 10.0]) for _ in range(16)]
    ids = [
        quarantine_message(store, "odd" if n % 2 else "even", score=score)
        for n, score in enumerate(scores)
    ]
    ids_by_score = [ids[n] for n in sorted(range(16), key=lambda n: (scores[n], -n))]
    assert search_ids(store, order="newest") == ids[::-1]
    assert search_ids(store) == ids_by_score
    assert search_ids(store, order="highest") == ids_by_score[::-1]
    assert search_ids(store, "odd") == [
        quarantine_id for quarantine_id in ids_by_score if quarantine_id in ids[1::2]
    ]


def test_search_matches_both_senders_and_omits_removed_messages(store):
    quarantine_id = quarantine_message(store, author="Prize Desk <claims@draw.example>")
    for text in (
        "prize",
        "from:claims@draw.example",
        "bounce@shop.example",
        "192.0.2.7",
        quarantine_id,
    ):
        assert search_ids(store, text) == [quarantine_id], text
    store.quarantine.remove_message(quarantine_id)
    quarantine_message(store)
    assert search_ids(store, "prize") == search_ids(store, "prize", order="newest") == []


def test_recipient_search_returns_only_their_remaining_messages(store):
    shared, own = quarantine_message(store, to=[SALES, JOBS]), quarantine_message(store)
    quarantine_message(
        store, to=["sales.example@org"]
    )  # This address has the same search term as SALES.

    def list_recipient_ids(address):
        return [
            message.id for message in store.review.search_for_recipient(address, size=9).messages
        ]

    assert list_recipient_ids(SALES) == [own, shared]
    store.quarantine.remove_message(shared, [SALES])
    assert (list_recipient_ids(SALES), list_recipient_ids(JOBS)) == ([own], [shared])


def test_message_is_confirmed_by_all_recipients_and_expires_after_30_days(store):
    message = store.quarantine.get_message(quarantine_message(store, to=[SALES, JOBS]))
    for _ in range(2):
        store.review.confirm_spam(message, [SALES], by=SALES)
    assert (search_ids(store), store.review.search_for_recipient(SALES, size=9).messages) == (
        [message.id],
        [],
    )
    store.review.confirm_spam(message, message.recipients, by="postmaster")
    assert (search_ids(store), search_ids(store, "offer", confirmed=True)) == ([], [message.id])
    rows = [(row.recipients, row.reason) for row in find_journal_entries(store, "confirmed")]
    assert rows == [(JOBS, "by postmaster"), (SALES, f"by {SALES}")]
    assert (expire_after(store, 29.9), expire_after(store, 30.1)) == (0, 2)
    assert store.quarantine.get_usage() == (0, 0)
    assert store.quarantine.content.read(message.id) is None


def test_expiry_is_per_recipient(store):
    quarantine_id = quarantine_message(store, to=[SALES, JOBS])
    assert expire_after(store, 10_000) == 0
    store.digests.mark_sent(SALES, [quarantine_id])
    assert expire_after(store, 10_000) == 1
    assert store.quarantine.get_message(quarantine_id).recipients == [JOBS]
    assert store.quarantine.read_content(quarantine_id)
    (row,) = find_journal_entries(store, "expired")
    assert (row.recipients, row.quarantine_id) == (SALES, quarantine_id)
    assert row.reason == "30 days after it was listed or confirmed"


def test_max_age_expires_unnotified_messages_once_across_hosts(store):
    settings = QuarantineSettings(max_age=Duration("7d"))
    for _ in range(12):
        quarantine_message(store)
    assert expire_after(store, 6.9, settings) == 0

    def expire_all(_):
        return sum(iter(lambda: expire_after(store, 7.1, settings, limit=3), 0))

    with ThreadPoolExecutor(3) as executor:
        assert sum(executor.map(expire_all, range(3))) == 12
    assert (len(find_journal_entries(store, "expired")), store.quarantine.get_usage()) == (
        12,
        (0, 0),
    )


def test_leased_message_does_not_expire(store):
    quarantine_id, settings = quarantine_message(store), QuarantineSettings(max_age=Duration("1s"))
    lease_id, _ = store.quarantine.acquire_lease(quarantine_id, [SALES])
    assert expire_after(store, 0.001, settings) == 0
    store.quarantine.release_lease(quarantine_id, lease_id)
    assert expire_after(store, 0.001, settings) == 1


def test_size_limit_is_exact_with_concurrent_writers(store, store_settings):
    first = quarantine_message(store)
    size = store.quarantine.get_usage()[1]

    def try_quarantine(_):
        with suppress(QuarantineFullError):
            return quarantine_message(store, max_bytes=5 * size)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(try_quarantine, range(24))) - {None}) == 4
    assert store.quarantine.get_usage() == (5, 5 * size)
    files = list(store_settings.state_dir.glob("quarantine/*/*"))
    assert len(files) == (0 if store_settings.store else 5)
    store.quarantine.remove_message(first)
    assert try_quarantine(None)


def test_addresses_differing_in_unprintable_characters_have_distinct_keys(store):
    addresses = [f'"r{char}"@example.org' for char in " \t\0\udce8\udce9\xa0\U000e0001"]
    ids = [
        store.quarantine.add_message(
            b"",
            parse_message(b""),
            Envelope(EnvelopeAddress.parse("<>"), [EnvelopeAddress.parse(f"<{address}>")]),
            listener="proxy",
            score=9,
            reason="",
            max_bytes=2**30,
        )
        for address in addresses
    ]
    for key, quarantine_id in zip(map(normalize_recipient, addresses), ids, strict=True):
        assert key.isprintable() and normalize_recipient(key) == key
        assert [
            message.id for message in store.review.search_for_recipient(key, size=9).messages
        ] == [quarantine_id]


@pytest.mark.parametrize("quarantine_id", ["\udcff", "\0"])
def test_non_text_id_raises_not_quarantined(store, quarantine_id):
    with pytest.raises(NotQuarantinedError):
        store.quarantine.get_message(quarantine_id)
