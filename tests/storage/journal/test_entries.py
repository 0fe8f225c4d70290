import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbmilter.enums import ACTION_VALUES
from nbmilter.errors import UserError
from nbmilter.storage.journal.entries import DISAGREEMENTS, JournalFilter
from nbmilter.storage.journal.hourly_statistics import HOUR, JournalStatistics
from nbmilter.storage.schema import journal
from tests.support.quarantine import make_journal_entry

START = 500_000 * HOUR


def find_subjects(store, text="", **criteria):
    return [
        row.subject
        for row in store.journal.find_entries(JournalFilter(text, **criteria), limit=99).values()
    ]


def test_search_matches_each_field(store):
    subject = "Grüße: Café invoice 请确认账户 for help@desk.example from 10.1.2.3"
    expected = make_journal_entry(
        subject=subject,
        queue_id="4Zk1Qm2xLb",
        message_id="<a.b+c@mail.shop.example>",
        client="2001:db8::7",
        sender="Billing@Shop.example",
        recipients="sales@example.org, jobs@example.net",
        reason="deny entry",
        quarantine_id="1798909200.3fa81c90be27",
    )
    non_matching = make_journal_entry(
        subject="户账 example shop to_jobs_example_net",
        sender="sales@example.net",
        recipients="billing@other.example",
    )
    store.journal.append_entries([expected, non_matching])
    for text in [
        *("4zk1qm2xlb", "<a.b+c@mail.shop.example>", "a.b+c@mail.shop.example", "2001:db8::7"),
        *("billing@shop.example", "from:billing@shop.example", "From: <billing@shop.example>"),
        *("from:shop.example", "from:@shop.example", "shop.example", "to:example.net"),
        *("to:jobs@example.net", "sales@example.org", "deny", "1798909200.3fa81c90be27"),
        *("GRÜSSE", "cafe", "invoice café", '"cafe invoice"', "账户", "10.1.2.3", subject),
    ]:
        assert find_subjects(store, text) == [subject], text
    for text in ["to:billing@shop.example", '"invoice cafe"', "invoic", "invoice absent"]:
        assert find_subjects(store, text) == [], text


def test_search_text_is_not_interpreted_as_query_syntax(store):
    store.journal.append_entries([make_journal_entry(subject="plain")])
    for text in ['a" OR "plain', "plain NOT", "pl*", "pl%", "'; --x", "a\0b", "\udcff@x", "to:{}"]:
        assert find_subjects(store, text) == [], text
    for text, error_pattern in [("*", "letter or digit"), ("a" * 1001, "at most 1,000")]:
        with pytest.raises(UserError, match=error_pattern):
            find_subjects(store, text)


def test_long_non_ascii_fields_are_stored(store):
    long_text = "".join(random.Random(1).choices("𐐀𐐁𐐂𐐃𐐄𐐅𐐆𐐇", k=1000))
    recipients = ", ".join(f"desk{n}@example.org" for n in range(2000))
    store.journal.append_entries([])
    store.journal.append_entries(
        [
            make_journal_entry(
                subject=long_text, sender=long_text, message_id=long_text, recipients=recipients
            )
        ]
    )
    assert (
        find_subjects(store, long_text)
        == find_subjects(store, "to:desk1999@example.org")
        == [long_text]
    )


@pytest.mark.slow
def test_pagination_matches_a_linear_scan_of_unordered_rows(store):
    rng = random.Random(2)
    rows = [
        make_journal_entry(
            time=START + n * 30 + rng.uniform(-3, 3) * HOUR,
            action=rng.choice(ACTION_VALUES),
            score=rng.choice([None, rng.randrange(101) / 10]),
            subject=f"{'early' if n < 300 else 'late'} {rng.choice('ab')} n{n}",
        )
        for n in range(2500)
    ]
    for start in range(0, len(rows), 500):
        store.journal.append_entries(rows[start : start + 500])
    since, until = START + 2.5 * HOUR, START + 7.25 * HOUR
    for criteria, matches in [
        (JournalFilter(), lambda row: True),
        (JournalFilter("early b"), lambda row: row.subject.startswith("early b")),
        (JournalFilter(action="released"), lambda row: row.action == "released"),
        (JournalFilter(since=since, until=until), lambda row: since <= row.time < until),
        (JournalFilter("a", until=since), lambda row: " a " in row.subject and row.time < since),
        (JournalFilter(min_score=4.3, max_score=6), lambda row: 4.3 <= (row.score or 0) <= 6),
        (JournalFilter(max_score=0), lambda row: row.score == 0),
        (
            JournalFilter(action="flagged", min_score=4.3),
            lambda row: row.action == "flagged" and (row.score or 0) >= 4.3,
        ),
    ]:
        results, below = [], None
        while page := store.journal.find_entries(criteria, limit=70, below=below):
            results += page.values()
            below = min(page)
        assert results and results == [row for row in reversed(rows) if matches(row)], criteria


def test_hourly_statistics_count_each_row_once_with_concurrent_writers(store):
    batch = [
        make_journal_entry(
            time=START, score=4.3, verdict="unsure", other_verdict="spam", subject="theirs"
        ),
        make_journal_entry(time=START, score=0.0, verdict="ham", other_verdict="ham"),
        make_journal_entry(
            time=START, action="deferred", score=4.3, verdict="spam", other_verdict="ham"
        ),
        make_journal_entry(time=START + HOUR, action="released", score=10.0),
    ]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(store.journal.append_entries, [batch] * 20))
    total = JournalStatistics.merge_all(
        store.journal.hourly_statistics.read_since(START + 1).values()
    )
    assert total.actions == {"delivered": 40, "deferred": 20, "released": 20}
    assert (total.scores[43], sum(total.scores), total.released_scores[100]) == (20, 40, 20)
    assert total.verdicts == {"ham spam": 20, "ham ham": 20}
    assert find_subjects(store, verdicts=DISAGREEMENTS, since=START) == ["theirs"] * 20


def test_delete_before_removes_rows_and_index_terms_in_batches(store):
    store.journal.append_entries(
        [make_journal_entry(time=START + n, subject=f"old n{n}") for n in (0, 9, 1, 2)]
    )
    assert [store.journal.delete_before(START + 5, limit=2) for _ in range(3)] == [2, 1, 0]
    assert find_subjects(store, "old") == ["old n9"]
    store.journal.delete_before(START + 10, limit=2)
    store.journal.append_entries(
        [make_journal_entry(subject="new")] * 4
    )  # SQLite reuses the deleted ids.
    assert find_subjects(store, "old") == []


def test_directly_inserted_rows_are_indexed(store):
    store.journal.append_entries([make_journal_entry(subject="restored")])
    with store.database.begin_transaction() as connection:
        row = connection.execute(journal.select()).one()._asdict()
        connection.execute(journal.insert(), row | {"id": 77})
    assert list(store.journal.find_entries(JournalFilter("restored"), limit=9)) == [77, 1]
