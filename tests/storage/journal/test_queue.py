"""The journal's queue, copies and search terms, on SQLite and PostgreSQL."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from nbmilter.storage import Store, open_store
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.journal.hourly_statistics import JournalStatistics
from nbmilter.storage.journal.records import MessageCopy, QueuedEntry
from nbmilter.storage.schema import journal
from tests.support.formats import install_frozen_store
from tests.support.quarantine import make_journal_entry


def find_entries(store, text=""):
    return store.journal.find_entries(JournalFilter(text), limit=999)


def count_actions(store):
    return JournalStatistics.merge_all(store.journal.read_statistics(0).values()).actions


def test_concurrent_indexing_moves_each_entry_once_with_its_own_copy(store):
    def append_and_index(batch_index):
        subjects = [f"batch {batch_index} entry {index}" for index in range(3)]
        store.journal.queue.append_batch(
            [
                QueuedEntry(
                    make_journal_entry(subject=text),
                    copy=MessageCopy.from_content(text.encode(), ""),
                )
                for text in subjects
            ]
        )
        store.journal.index_queued_entries()

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(append_and_index, range(12)))
    entries = find_entries(store)
    assert len(entries) == len({entry.subject for entry in entries.values()}) == 36
    assert count_actions(store) == {"delivered": 36}
    for entry_id, entry in entries.items():
        assert store.journal.copies.read_copy(entry_id).content == entry.subject.encode()


def test_failure_during_indexing_keeps_the_batch(store, monkeypatch):
    def raise_error(*_):
        raise RuntimeError("injected")

    store.journal.queue.append_batch([QueuedEntry(make_journal_entry(subject="zebra"))])
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="injected"):
        patch.setattr(store.journal.hourly_statistics, "add_counts", raise_error)
        store.journal.index_queued_entries()
    assert len(find_entries(store, "zebra")) == 1


def test_copies_are_deleted_by_age_by_size_and_with_their_entries(store):
    store.journal.queue.append_batch(
        [
            QueuedEntry(
                make_journal_entry(time=time), copy=MessageCopy.from_content(os.urandom(10_000), "")
            )
            for time in (1.0, 2.0, 3.0, 4.0, 5.0)
        ]
    )
    ids, copies = sorted(find_entries(store)), store.journal.copies
    copies.delete_before(1.5, limit=9)
    assert copies.select_ids_with_copy(ids) == set(ids[1:])
    copies.delete_excess(35_000, limit=9)
    assert copies.select_ids_with_copy(ids) == set(ids[2:])
    store.journal.delete_before(3.5, limit=9)
    assert copies.select_ids_with_copy(ids) == set(ids[3:])
    copies.delete_excess(0, limit=9)
    assert copies.select_ids_with_copy(ids) == set()


def test_releases_of_one_message_count_once(store):
    for quarantine_id in ("17.aa", "17.aa", "17.bb"):
        entry = make_journal_entry(action="released", quarantine_id=quarantine_id)
        store.journal.append_entries([entry])
    assert count_actions(store) == {"released": 2}


def test_search_matches_from_header_extensions_subdomains_and_folded_letters(store):
    entry = make_journal_entry(
        sender="bounce-17@esp.example",
        from_address="news@mail.shop.example",
        from_name="Søren Müller",
        recipients="erin+shop@example.org",
        subject="Targi w Łodzi, Łódź",
    )
    store.journal.append_entries([entry])
    for text in [
        *("news@mail.shop.example", "from:shop.example", "from:esp.example", "from:news@"),
        *("soren", "from:muller", 'from:"Søren Müller"', '"soren muller"', "erin@example.org"),
        *("to:erin+shop@example.org", "to:erin@", "to:erin", "lodz", "ŁÓDŹ", "Tar\xadgi"),
    ]:
        assert len(find_entries(store, text)) == 1, text
    for text in ["from:hop.example", "to:erin+bank@example.org", "to:muller", "from:targi"]:
        assert find_entries(store, text) == {}, text


def test_migration_keeps_rows_with_folded_letters_findable(store_settings):
    install_frozen_store(store_settings)
    with closing(Store(store_settings)) as store, store.database.begin_transaction() as connection:
        connection.execute(journal.update().values(terms=" targi łodz to_łukasz_example_org "))
    with closing(open_store(store_settings)) as store:
        for text in ("Łódź", '"targi lodz"', "łukasz@example.org"):
            assert find_entries(store, text), text
