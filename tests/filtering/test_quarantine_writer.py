"""A quarantine write that reports a failure leaves nothing stored."""

import asyncio
import time
from contextlib import contextmanager

import pytest

from nbmilter.config.root import Settings
from nbmilter.filtering import quarantine_writer
from nbmilter.filtering.quarantine_writer import QuarantineWriter
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.mail.spool import CHUNK_BYTES
from nbmilter.storage import open_store
from nbmilter.storage.database import StoreError
from nbmilter.storage.quarantine import content as content_module
from tests.support.basics import wait_until
from tests.support.mail import make_spam
from tests.support.quarantine import SALES, quarantine_message
from tests.support.stalls import block_commits, lock_quarantine


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(quarantine_writer, "WRITE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr(quarantine_writer, "ROLLBACK_TIMEOUT_SECONDS", 0.2)


@pytest.fixture
def postgresql_store(postgresql, tmp_path):
    url = postgresql.create_database()
    store = open_store(Settings(state_dir=tmp_path, store=url))
    yield store, url
    store.close()


def write_message(writer, content=None):
    envelope = Envelope(EnvelopeAddress.parse("<>"), [EnvelopeAddress.parse(f"<{SALES}>")])
    arguments = {"listener": "proxy", "score": 9, "reason": "", "max_bytes": 2**30}
    return writer.write_message(
        content or make_spam(), parse_message(make_spam()), envelope, **arguments
    )


def wait_for_rollbacks(store):
    wait_until(lambda: not any(store.database.state_dir.glob("rollbacks/*")), "the rollbacks")


def list_ids(store):
    return [message.id for message in store.quarantine.iter_messages()]


def test_commit_that_completes_after_the_timeout_is_rolled_back(postgresql_store, short_timeouts):
    store, url = postgresql_store
    with block_commits(url) as is_commit_blocked:
        with pytest.raises(StoreError, match="timed out"):
            asyncio.run(write_message(QuarantineWriter(store)))
        wait_until(is_commit_blocked)
    wait_for_rollbacks(store)
    assert (list_ids(store), store.quarantine.get_usage()) == ([], (0, 0))


def test_commit_whose_acknowledgement_is_lost_is_rolled_back(store, monkeypatch):
    begin_transaction = store.database.begin_transaction

    @contextmanager
    def fail_after_commit():
        with begin_transaction() as connection:
            yield connection
        monkeypatch.undo()
        raise StoreError("the database failed: server closed the connection")

    monkeypatch.setattr(store.database, "begin_transaction", fail_after_commit)
    with pytest.raises(StoreError):
        asyncio.run(write_message(QuarantineWriter(store)))
    wait_for_rollbacks(store)
    assert (list_ids(store), store.quarantine.content.list_files()) == ([], {})


def test_rollback_returns_during_a_stall_and_completes_later(store, store_settings, short_timeouts):
    kept_id, deferred_id = quarantine_message(store), quarantine_message(store)
    with lock_quarantine(store_settings):
        asyncio.run(QuarantineWriter(store).roll_back(deferred_id))
        assert deferred_id in list_ids(store)
    wait_for_rollbacks(store)
    assert list_ids(store) == [kept_id]


def test_timeout_is_shorter_until_the_database_recovers(store, store_settings, short_timeouts):
    quarantine_message(store)
    writer = QuarantineWriter(store)
    with lock_quarantine(store_settings):
        for timeout in ("WRITE_TIMEOUT_SECONDS", "STALLED_TIMEOUT_SECONDS"):
            with pytest.raises(
                StoreError, match=f"after {getattr(quarantine_writer, timeout):g} s"
            ):
                asyncio.run(write_message(writer))
    wait_for_rollbacks(store)
    assert store.quarantine.get_usage()[0] == 1


def test_large_message_that_makes_progress_outlasts_the_timeout(
    postgresql_store, short_timeouts, monkeypatch
):
    store, _ = postgresql_store
    iter_chunks, content = content_module.iter_chunks, bytes(10 * CHUNK_BYTES)

    def iterate_slowly(content):
        for chunk in iter_chunks(content):
            yield chunk
            time.sleep(0.15)

    monkeypatch.setattr(content_module, "iter_chunks", iterate_slowly)
    monkeypatch.setattr(quarantine_writer, "WRITE_TIMEOUT_SECONDS", 1.4)
    quarantine_id = asyncio.run(write_message(QuarantineWriter(store), content))
    assert store.quarantine.read_content(quarantine_id)[:] == content
