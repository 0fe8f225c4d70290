"""The scheduler's retries and failure reporting, with the real jobs where they can be run."""

import asyncio
import logging
import time

import pytest

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.daemon import maintenance_jobs, scheduler
from nbmilter.daemon.job_result import JobResult
from nbmilter.daemon.maintenance_jobs import MaintenanceJobs
from nbmilter.daemon.scheduler import JOB_FAILING, JOBS, run_scheduler
from nbmilter.storage import open_store, schema
from nbmilter.training.job_errors import read_job_errors, write_job_errors
from tests.support.basics import wait_until
from tests.support.mail import make_spam
from tests.support.training import quarantine_content


@pytest.fixture(autouse=True)
def shorten_retry_delays(monkeypatch):
    for group in ("training", "maintenance"):
        monkeypatch.setitem(scheduler._RETRY_DELAYS, group, lambda _: 0.01)


def is_failing(job):
    (family,) = JOB_FAILING.collect()
    return next(sample.value for sample in family.samples if sample.labels["name"] == job.name)


def run_with_scheduler(settings, store, jobs, check):
    """Call `check` in a thread while the scheduler runs `jobs`."""

    async def run_check():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(run_scheduler(ReloadableSettings(None, settings), store, jobs))
            await asyncio.to_thread(check)
            tasks.cancel()

    asyncio.run(run_check())


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.name)
def test_failing_job_is_retried_reported_once_and_recovers(site, job, caplog):
    caplog.set_level(logging.INFO)
    settings, errors = site.settings, []
    expected_errors = {job.description: "disk full"} if job.group == "training" else {}
    is_repaired = False

    async def run_once(_):
        if is_repaired:
            return JobResult(3600)
        errors.append(OSError("disk full"))
        raise errors[-1]

    def check():
        nonlocal is_repaired
        wait_until(lambda: len(errors) >= 3, "retries")
        assert is_failing(job)
        assert read_job_errors(settings) == expected_errors
        is_repaired = True
        wait_until(lambda: not is_failing(job) and not read_job_errors(settings), "recovery")

    store = open_store(settings)
    write_job_errors(settings, {"job of the previous process": "stale"})
    failing_job = scheduler.Job(job.name, job.group, job.description, run_once)
    run_with_scheduler(settings, store, [failing_job], check)
    store.close()
    assert [r.message for r in caplog.records if r.name == scheduler.log.name] == [
        f"{job.description} failed and will be retried: disk full",
        f"{job.description} has recovered",
    ]


def test_expiry_failure_sets_only_its_own_metric(store_settings, store):
    jobs = [job for job in JOBS if job.group == "maintenance"]

    def rename_table(old_name, new_name):
        with store.database.begin_transaction() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old_name} RENAME TO {new_name}")

    def check():
        wait_until(lambda: [job.name for job in jobs if is_failing(job)] == ["expiry"])
        rename_table("renamed", "journal_hours")
        wait_until(lambda: not any(map(is_failing, jobs)))

    rename_table("journal_hours", "renamed")
    run_with_scheduler(store_settings, store, jobs, check)


def test_digest_error_persists_until_the_retry_succeeds(site, receiver, monkeypatch):
    site.configure(
        digest={"sender": "filter@example.org", "domains": ["example.org"]},
        http={"base_url": "https://filter.example.org"},
    )
    settings = site.settings
    store = open_store(settings)
    quarantine_content(store, make_spam())
    scheduled_time = time.time()
    monkeypatch.setattr(maintenance_jobs, "get_last_scheduled_time", lambda *_: scheduled_time)
    jobs = MaintenanceJobs(ReloadableSettings(None, settings), store)

    receiver.replies["RCPT"] = "450 4.2.0 Later"
    error = asyncio.run(jobs.send_due_digests()).error
    assert "inbox@example.org" in error and "450" in error
    receiver.replies.clear()
    assert asyncio.run(jobs.send_due_digests()).error == error  # The retry is not yet due.
    with store.database.begin_transaction() as connection:
        connection.execute(schema.digests.update().values(retry_at=0))
    assert asyncio.run(jobs.send_due_digests()).error is None
    assert len(receiver.messages) == 1
    store.close()
