import asyncio
import logging
from contextlib import closing

from nbmilter import metrics
from nbmilter.config.root import Settings
from nbmilter.filtering import journal_writer
from nbmilter.storage import open_store
from nbmilter.storage.database import StoreError
from nbmilter.storage.journal.entries import JournalFilter
from tests.support.quarantine import make_journal_entry
from tests.support.stalls import lock_quarantine


def test_journal_flush_returns_during_a_stall_and_writes_each_row_once(tmp_path, monkeypatch):
    settings = Settings(state_dir=tmp_path)
    store = open_store(settings)
    writer = journal_writer.JournalWriter(store)

    async def record_during_stall():
        with lock_quarantine(settings), monkeypatch.context() as patch:
            patch.setattr(journal_writer, "FLUSH_TIMEOUT_SECONDS", 0.1)
            for subject in ("first", "second"):
                writer.record_entry(make_journal_entry(subject=subject))
                await asyncio.wait_for(writer.flush(), 10)
        await writer.flush()

    asyncio.run(record_during_stall())
    rows = store.journal.find_entries(JournalFilter(), limit=9).values()
    assert [row.subject for row in rows] == ["second", "first"]
    store.close()


def test_overflow_drops_and_counts_newest_rows_but_logs_all(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "nbmilter.mail")
    monkeypatch.setattr(journal_writer, "MAX_PENDING_ROWS", 3)
    error_counts = []

    def count_errors(counter, label, amount=1):
        if counter is metrics.ERRORS and label == "journal":
            error_counts.append(amount)

    def raise_store_error(entries):
        raise StoreError("the database is down")

    async def record_entries(writer, *indices):
        for index in indices:
            writer.record_entry(make_journal_entry(queue_id=f"Q{index}"))
        await writer.flush()

    async def record_during_outage(store):
        writer = journal_writer.JournalWriter(store)
        with monkeypatch.context() as patch:
            patch.setattr(store.journal.queue, "append_batch", raise_store_error)
            await record_entries(writer, 0, 1)
            await record_entries(writer, 2, 3, 4)
            await record_entries(writer, 5)
        await writer.flush()
        await record_entries(writer, 6)

    monkeypatch.setattr(type(metrics.ERRORS), "add", count_errors)
    with closing(open_store(Settings(state_dir=tmp_path))) as store:
        asyncio.run(record_during_outage(store))
        rows = store.journal.find_entries(JournalFilter(), limit=9).values()
    assert [row.queue_id for row in rows] == ["Q6", "Q2", "Q1", "Q0"]
    failed_write_count = dropped_row_count = 3
    assert sum(error_counts) == failed_write_count + dropped_row_count
    assert [caplog.text.count(f"queue_id=Q{index} ") for index in range(7)] == [1] * 7
    assert caplog.text.count("journal write failed") == 1
