"""No jump of the system clock expires anything early, and expiry continues after one."""

import asyncio
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from nbmilter.daemon import maintenance_jobs
from nbmilter.feedback.dovecot_reports import DovecotReportCollector, get_reports_directory
from nbmilter.storage import open_store, retention_clock
from nbmilter.storage.retention_clock import RetentionClock
from nbmilter.storage.schema import key_values
from nbmilter.training import model_sync
from tests.support.quarantine import SALES, make_journal_entry, quarantine_message
from tests.support.training import generate_messages, submit_messages

HOUR, DAY = 3600, 86400
THREE_YEARS = 3 * 365 * DAY


class SystemClock:
    def __init__(self, monkeypatch):
        self.offset, read_time = 0, time.time
        monkeypatch.setattr(time, "time", lambda: read_time() + self.offset)

    def simulate_uptime(self, store, seconds):
        """Advance by `seconds` in one step that counts as elapsed time."""
        store.retention_clock.compute_cutoff(0)
        self.offset += seconds
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(retention_clock, "MAX_STEP_SECONDS", seconds + HOUR)
            store.retention_clock.compute_cutoff(0)


class Retention:
    """A store with items of each kind that expires after 30 days."""

    def __init__(self, settings, store):
        self.store = store
        self.settings = replace(
            settings,
            learning=replace(settings.learning, max_age=30 * DAY),
            journal=replace(settings.journal, max_age=30 * DAY),
        )
        self.temporary_files = [
            settings.state_dir / ".model.0a1b2c3d.draft",
            get_reports_directory(settings) / ".draft",
        ]

    def create_items(self):
        submit_messages(self.store, generate_messages("ham", 3), "ham")
        submit_messages(self.store, generate_messages("spam", 1), "spam")
        self.store.samples.undo_events(label="spam")
        self.store.digests.mark_sent(SALES, [quarantine_message(self.store)])
        self.store.journal.append_entries([make_journal_entry()])

    def run_expiry(self):
        model_sync.expire_samples(self.settings, self.store)
        model_sync.purge_undone_samples(self.store)
        asyncio.run(maintenance_jobs.delete_expired_data(self.settings, self.store))
        with self.store.database.connect() as connection:
            query = "SELECT count(*) FROM journal WHERE action = 'delivered'"
            journal_count = connection.exec_driver_sql(query).scalar()
        return {
            "samples": self.store.samples.count_samples()["ham"],
            "undone": self.store.samples.get_totals()["undone spam"],
            "quarantine": self.store.quarantine.get_usage()[0],
            "journal": journal_count,
        }


ALL_KEPT = {"samples": 3, "undone": 1, "quarantine": 1, "journal": 1}
ALL_EXPIRED = dict.fromkeys(ALL_KEPT, 0)


@pytest.fixture
def clock(monkeypatch):
    return SystemClock(monkeypatch)


@pytest.fixture
def retention(store_settings, store, monkeypatch):
    monkeypatch.setattr(model_sync, "MIN_RETAINED_SAMPLES", 0)
    return Retention(store_settings, store)


@pytest.mark.parametrize("is_corrected", [True, False])
def test_forward_jump_does_not_count_toward_expiry(retention, clock, is_corrected, caplog):
    retention.create_items()
    clock.offset = THREE_YEARS
    assert retention.run_expiry() == ALL_KEPT
    assert retention.store.journal.hourly_statistics.read_since(0)
    assert "check the system time" in caplog.text
    if is_corrected:
        clock.offset = 0
    clock.simulate_uptime(retention.store, 29 * DAY)
    assert retention.run_expiry() == ALL_KEPT
    clock.simulate_uptime(retention.store, 2 * DAY)
    assert retention.run_expiry() == ALL_EXPIRED


def test_items_stored_under_a_slow_clock_get_their_full_retention(retention, clock):
    clock.offset = -THREE_YEARS
    retention.create_items()
    assert retention.run_expiry() == ALL_KEPT
    clock.offset = 0
    clock.simulate_uptime(retention.store, 29 * DAY)
    assert retention.run_expiry() == ALL_KEPT
    clock.simulate_uptime(retention.store, 2 * DAY)
    assert retention.run_expiry() == ALL_EXPIRED


def test_first_start_after_upgrade_detects_a_forward_jump(retention, clock):
    retention.create_items()
    with retention.store.database.begin_transaction() as connection:
        connection.execute(key_values.delete().where(key_values.c.name != "format_version"))
    clock.offset = THREE_YEARS
    open_store(retention.settings).close()
    retention.store.journal.append_entries([make_journal_entry()])
    assert retention.run_expiry() == ALL_KEPT | {"journal": 2}


def test_temporary_files_survive_a_forward_jump(retention, clock):
    def list_remaining_files():
        asyncio.run(
            maintenance_jobs.delete_stale_temporary_files(retention.settings, retention.store)
        )
        DovecotReportCollector(retention.store).collect_samples(retention.settings)
        return [path for path in retention.temporary_files if path.exists()]

    for path in retention.temporary_files:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"partial")
    clock.offset = THREE_YEARS
    assert list_remaining_files() == retention.temporary_files
    clock.simulate_uptime(retention.store, DAY + HOUR)
    assert list_remaining_files() == []


def test_digests_resume_after_a_forward_jump_is_corrected(store, clock):
    clock.offset = THREE_YEARS
    assert store.digests.acquire_lease(SALES, time.time())
    quarantine_id = quarantine_message(store)
    clock.offset = 0
    scheduled_time = time.time()
    assert store.digests.list_due_recipients(scheduled_time, ["example.org"]) == [SALES]
    assert store.digests.acquire_lease(SALES, scheduled_time)
    assert not store.digests.acquire_lease(SALES, scheduled_time)
    messages, _ = store.digests.list_unnotified_messages(SALES, scheduled_time, limit=9)
    assert [message.id for message in messages] == [quarantine_id]


class InMemoryKeyValueStore(dict):
    set = dict.__setitem__


@settings(max_examples=100)
@given(
    jumps=st.lists(st.sampled_from([0, 0, 0, HOUR, -HOUR, THREE_YEARS, -THREE_YEARS]), max_size=60),
    max_age=st.integers(0, 6000),
)
def test_cutoff_never_passes_an_item_younger_than_max_age(jumps, max_age):
    now, elapsed, timestamps = 10.0**10, 0, {}
    stored = InMemoryKeyValueStore(uptime_intervals=[(now, now)])
    clock = RetentionClock(None, stored)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(retention_clock, "MAX_INTERVALS", 4)
        patch.setattr(time, "time", lambda: now)
        for jump in jumps:
            now, elapsed = now + 300 + jump, elapsed + 300
            timestamps[elapsed] = now
            cutoff = clock.compute_cutoff(max_age)
            assert all(t >= cutoff for at, t in timestamps.items() if elapsed - at <= max_age)
            assert len(stored["uptime_intervals"]) <= 4
    if jumps and not any(jumps):
        assert cutoff == now - max_age
