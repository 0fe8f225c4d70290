"""The table of periodic jobs, and the scheduler that runs them in the services process.

A new job needs a coroutine function that returns a JobResult, and a row in JOBS.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from prometheus_client import Gauge

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.daemon.job_result import JobResult
from nbmilter.daemon.maintenance_jobs import MaintenanceJobs, get_maintenance_delay
from nbmilter.daemon.training_jobs import TrainingJobs
from nbmilter.errors import UserError
from nbmilter.storage import Store
from nbmilter.training.job_errors import REFIT_JOB, write_job_errors
from nbmilter.util.text import sanitize_text

log = logging.getLogger(__name__)

# Takes the number of consecutive failures, and returns the seconds until the next run.
type RetryDelay = Callable[[int], float]
type JobGroup = Literal["training", "maintenance"]


@dataclass(frozen=True)
class JobContext:
    """The state that jobs keep between runs."""

    training: TrainingJobs
    maintenance: MaintenanceJobs


@dataclass(frozen=True)
class Job:
    # The `name` label of nbmilter_job_failing.
    name: str
    # Selects the retry delay. Errors of training jobs are also stored for `nbmilter status`.
    group: JobGroup
    # Shown in the log. For a training job it is also the key in learning-problems.json.
    description: str
    run_once: Callable[[JobContext], Awaitable[JobResult]]
    retry_delay: RetryDelay | None = None  # Replaces that of `group`.


def _compute_backoff(failure_count: int) -> float:
    return (1, 2, 4)[failure_count - 1] if failure_count <= 3 else 5


JOBS = (
    Job(
        "drop_directories",
        "training",
        "reading the feedback folders",
        lambda context: context.training.collect_dropped_files(),
    ),
    Job(
        "feedback_release",
        "training",
        "releasing from feedback/ham",
        lambda context: context.training.release_dropped_messages(),
    ),
    Job(
        "dovecot_reports",
        "training",
        "reading Dovecot's reports",
        lambda context: context.training.collect_dovecot_reports(),
    ),
    Job(
        "report_addresses",
        "training",
        "handling mail to the report addresses",
        lambda context: context.training.process_mailed_reports(),
    ),
    Job(
        "watched_mailboxes",
        "training",
        "reading the watched folders",
        lambda context: context.training.scan_watched_mailboxes(),
    ),
    Job(
        "sample_expiry",
        "training",
        "expiring lessons",
        lambda context: context.training.delete_expired_samples(),
    ),
    Job("refit", "training", REFIT_JOB, lambda context: context.training.update_model()),
    Job(
        "digests",
        "maintenance",
        "sending digests",
        lambda context: context.maintenance.send_due_digests(),
    ),
    Job(
        "expiry",
        "maintenance",
        "quarantine and journal expiry",
        lambda context: context.maintenance.enforce_retention(),
    ),
    Job(
        "journal_index",
        "maintenance",
        "indexing the journal",
        lambda context: context.maintenance.index_journal(),
        retry_delay=_compute_backoff,
    ),
    Job(
        "temporary_files",
        "maintenance",
        "deleting stale temporary files",
        lambda context: context.maintenance.clean_directories(),
    ),
)

# The delay in seconds before a job that raised an exception runs again.
_RETRY_DELAYS: dict[JobGroup, RetryDelay] = {
    "training": _compute_backoff,
    "maintenance": lambda _: get_maintenance_delay(),
}

JOB_FAILING = Gauge(
    "nbmilter_job_failing",
    "1 while a background job, such as expiry or the refit, is failing. `name` is the job, and "
    "`group` is training or maintenance. The log has the cause.",
    ["group", "name"],
    registry=None,
)
for _job in JOBS:
    JOB_FAILING.labels(_job.group, _job.name).set(0)


async def run_scheduler(
    reloadable_settings: ReloadableSettings, store: Store, jobs: Sequence[Job] = JOBS
) -> None:
    """Run `jobs` until cancelled. Any number of machines may do so on one store."""
    context = JobContext(
        TrainingJobs(reloadable_settings, store), MaintenanceJobs(reloadable_settings, store)
    )
    scheduler = _Scheduler(reloadable_settings, context)
    try:
        await scheduler.store_training_errors()  # Clears those of the previous process.
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(scheduler.repeat_job(job))
    finally:
        context.training.stop_threads()


class _Scheduler:
    def __init__(self, reloadable_settings: ReloadableSettings, context: JobContext) -> None:
        self._settings = reloadable_settings
        self._context = context
        self._errors: dict[Job, str] = {}
        self._error_file_lock = asyncio.Lock()

    async def repeat_job(self, job: Job) -> None:
        retry_delay, failure_count = job.retry_delay or _RETRY_DELAYS[job.group], 0
        while True:
            try:
                result, failure_count = await job.run_once(self._context), 0
            except Exception as error:
                if job not in self._errors and not isinstance(error, UserError | OSError):
                    log.exception("unexpected error in job %s", job.name)
                failure_count += 1
                result = JobResult(retry_delay(failure_count), str(error) or type(error).__name__)
            await self._record_result(job, result.error)
            await asyncio.sleep(result.delay_seconds)

    async def store_training_errors(self) -> None:
        async with self._error_file_lock:
            errors = {
                job.description: error
                for job, error in self._errors.items()
                if job.group == "training"
            }
            await asyncio.to_thread(write_job_errors, self._settings.current, errors)

    async def _record_result(self, job: Job, error: str | None) -> None:
        """Update the metric and the error file. Log only when `job` starts or stops failing."""
        error = error and sanitize_text(error)
        if error == self._errors.get(job):
            return
        JOB_FAILING.labels(job.group, job.name).set(error is not None)
        if error is None:
            log.info("%s has recovered", job.description)
            del self._errors[job]
        else:
            if job not in self._errors:
                log.warning("%s failed and will be retried: %s", job.description, error)
            self._errors[job] = error
        if job.group == "training":
            await self.store_training_errors()
