"""No failure leaves a quarantine row without its content."""

import asyncio
import os
import time
from contextlib import contextmanager

import pytest
import sqlalchemy as sql

from nbmilter.config.root import Settings
from nbmilter.daemon.maintenance_jobs import delete_stale_temporary_files
from nbmilter.storage import open_store
from nbmilter.storage.backup import records as backup_records
from nbmilter.storage.database import StoreError
from nbmilter.storage.schema import held_chunks
from tests.support.mail import make_spam
from tests.support.training import quarantine_content


def read_quarantined_contents(store):
    return [
        store.quarantine.read_content(message.id) for message in store.quarantine.iter_messages()
    ]


def count_chunks_and_files(store):
    with store.database.connect() as connection:
        chunks = connection.scalar(sql.select(sql.func.count()).select_from(held_chunks))
    return chunks + len([*store.database.state_dir.glob("quarantine/*/*")])


@pytest.fixture
def records(tmp_path):
    source_store = open_store(Settings(state_dir=tmp_path / "other"))
    quarantine_content(source_store, make_spam())
    yield list(backup_records.dump_store(source_store))
    source_store.close()


@pytest.mark.parametrize("operation", ["quarantine", "restore"])
def test_unacknowledged_commit_keeps_the_content(store, records, monkeypatch, operation):
    begin_transaction = store.database.begin_transaction

    @contextmanager
    def commit_then_fail():
        with begin_transaction() as connection:
            yield connection
        if store.quarantine.get_usage()[0]:
            monkeypatch.undo()
            raise StoreError("the database failed: server closed the connection")

    monkeypatch.setattr(store.database, "begin_transaction", commit_then_fail)
    with pytest.raises(StoreError):
        quarantine_content(
            store, make_spam()
        ) if operation == "quarantine" else backup_records.load_records(store, records)
    assert read_quarantined_contents(store) == [make_spam()]


def test_failed_insert_and_removal_leave_no_content(store):
    store.quarantine.remove_message(quarantine_content(store, make_spam()))
    with store.database.begin_transaction() as connection:
        connection.exec_driver_sql("ALTER TABLE held_recipients RENAME TO away")
    with pytest.raises(StoreError):
        quarantine_content(store, make_spam())
    assert count_chunks_and_files(store) == 0


def test_restore_keeps_a_concurrently_quarantined_message(store, records, monkeypatch):
    store.quarantine.remove_message(quarantine_content(store, make_spam(1)))
    quarantine_content(store, make_spam(2))
    monkeypatch.setattr(backup_records, "_has_data", lambda _: False)  # Simulates the race.
    try:
        backup_records.load_records(store, records)
    except StoreError:
        assert read_quarantined_contents(store) == [make_spam(2)]
    else:
        assert read_quarantined_contents(store) == [make_spam(), make_spam(2)]


def test_cleanup_deletes_only_stale_temporary_files(tmp_path):
    stale_names = [
        ".model.0a1b2c3d.draft",
        "quarantine/tmp/.1798909200.3fa81c90be27.0a1b2c3d.draft",
    ]
    kept_names = [
        "quarantine/new/1798909200.3fa81c90be27",
        "quarantine/tmp/source_store",
        ".notes.draft",
    ]
    for name in stale_names + kept_names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(make_spam())
        os.utime(tmp_path / name, (time.time() - 2 * 86400,) * 2)
    kept_names.append("quarantine/tmp/.being-written.0a1b2c3d.draft")
    (tmp_path / kept_names[-1]).write_bytes(make_spam())
    settings = Settings(state_dir=tmp_path)
    asyncio.run(delete_stale_temporary_files(settings, open_store(settings)))
    assert [name for name in stale_names + kept_names if (tmp_path / name).exists()] == kept_names
