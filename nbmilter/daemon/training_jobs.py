"""Training jobs, which collect samples from the feedback sources and keep the model up to date."""

import asyncio
import logging
import math
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from nbmilter.classifier.model import ModelFormatError
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.daemon.job_result import JobResult
from nbmilter.errors import UnavailableError, UserError
from nbmilter.feedback.dovecot_reports import DovecotReportCollector
from nbmilter.feedback.drop_directory import DropDirectoryCollector, create_feedback_directories
from nbmilter.feedback.mailbox_watcher import MailboxWatcher
from nbmilter.feedback.report_addresses import ReportProcessor
from nbmilter.storage import Store
from nbmilter.storage.model_file import read_model
from nbmilter.training.model_sync import (
    expire_samples,
    get_model_config_hash,
    purge_undone_samples,
    synchronize_model,
)
from nbmilter.training.trainer import RemainingWork, Trainer
from nbmilter.training.trainer_process import TrainerProcess

log = logging.getLogger(__name__)

DROP_DIRECTORY_INTERVAL_SECONDS = 0.5
UNSTABLE_FILE_INTERVAL_SECONDS = 0.1
REPORT_INTERVAL_SECONDS = 1.0
MODEL_INTERVAL_SECONDS = 1.0
EXPIRY_INTERVAL_SECONDS = 3600
MIN_WATCH_INTERVAL_SECONDS = 2
MAX_WATCH_INTERVAL_SECONDS = 120
# The delay after a scan that read nothing, as a multiple of the scan's CPU time.
WATCH_DELAY_FACTOR = 300
MAX_REFIT_BACKOFF_SECONDS = 300
# Trainer processes, which make all full fits, get this fraction of a core after an initial burst.
TRAINER_CPU_FRACTION = 0.1
TRAINER_BURST_CPU_SECONDS = 60
# The fraction for fits that no sample waits for. It has no burst.
BACKGROUND_CPU_FRACTION = 0.05


def prepare_training(settings: Settings, store: Store) -> None:
    """Create the feedback directories, and refit only if the model file can't score mail.

    The refit job updates a model that is merely out of date. Raises UserError for an invalid
    setting, and UserError or OSError if a trained site would otherwise start without a model.
    """
    create_feedback_directories(settings)
    config_hash = get_model_config_hash(settings)
    with suppress(ModelFormatError, OSError):
        if read_model(settings.model_path).is_ready:
            return
    try:
        if not synchronize_model(settings, store, config_hash):
            log.info("the model file can't score mail, so fitting a new one first")
            TrainerProcess(settings).wait()
    except (UserError, OSError) as error:
        if not has_valid_model(settings) and (
            settings.model_path.exists()
            or min(store.samples.count_samples().values()) >= MIN_SAMPLES_PER_LABEL
        ):
            raise UnavailableError(
                f"there is no usable model, and fitting one failed: {error}"
            ) from error
        log.warning("starting with the existing model: %s", error)


def has_valid_model(settings: Settings) -> bool:
    """Return whether the model file exists and loads, with any number of samples."""
    try:
        read_model(settings.model_path)
    except ModelFormatError, OSError:
        return False
    return True


class _RefitFailure(NamedTuple):
    settings: Settings
    error: str
    backoff_seconds: float
    retry_at: float  # By time.monotonic().


class CpuBudget:
    """A token bucket of CPU seconds. A run may start whenever the balance is positive."""

    def __init__(self, cpu_fraction: float, burst_seconds: float) -> None:
        self._cpu_fraction = cpu_fraction
        self._refill_seconds = burst_seconds / cpu_fraction
        self._empty_at = -math.inf  # When the balance was or will be 0.

    def is_available(self, now: float) -> bool:
        return now >= self._empty_at

    def charge_run(self, started_at: float, cpu_seconds: float) -> None:
        self._empty_at = max(self._empty_at, started_at - self._refill_seconds)
        self._empty_at += cpu_seconds / self._cpu_fraction


class TrainingJobs:
    """Each public coroutine method is one run of a job in `scheduler.JOBS`."""

    def __init__(self, reloadable_settings: ReloadableSettings, store: Store) -> None:
        self._settings = reloadable_settings
        self._store = store
        self._stop_event = threading.Event()
        self._drop_collector = DropDirectoryCollector(
            reloadable_settings.current, store, self._stop_event
        )
        self._report_collector = DovecotReportCollector(store)
        self._report_processor = ReportProcessor(store)
        self._watcher = MailboxWatcher(store, self._stop_event)
        self._samples_submitted = asyncio.Event()
        self._collection_lock = asyncio.Lock()
        self._refit_failure: _RefitFailure | None = None
        self._trainer_budget = CpuBudget(TRAINER_CPU_FRACTION, TRAINER_BURST_CPU_SECONDS)
        self._background_budget = CpuBudget(BACKGROUND_CPU_FRACTION, 0)
        self._examined_state: object = None  # The input of the last `update_from_cache`.
        self._remaining_work = RemainingWork.NONE

    def stop_threads(self) -> None:
        """Make the scans that are running in threads return early."""
        self._stop_event.set()

    async def collect_dropped_files(self) -> JobResult:
        collector = self._drop_collector
        async with self._collection_lock:
            if await asyncio.to_thread(collector.collect_samples):
                self._samples_submitted.set()
        if collector.has_unstable_files:
            return JobResult(UNSTABLE_FILE_INTERVAL_SECONDS, collector.error)
        return JobResult(DROP_DIRECTORY_INTERVAL_SECONDS, collector.error)

    async def release_dropped_messages(self) -> JobResult:
        error = await self._drop_collector.release_due_messages(self._settings.current)
        return JobResult(DROP_DIRECTORY_INTERVAL_SECONDS, error)

    async def collect_dovecot_reports(self) -> JobResult:
        collector = self._report_collector
        if await asyncio.to_thread(collector.collect_samples, self._settings.current):
            self._samples_submitted.set()
            return JobResult(0, collector.error)
        return JobResult(REPORT_INTERVAL_SECONDS, collector.error)

    async def process_mailed_reports(self) -> JobResult:
        processor, settings = self._report_processor, self._settings.current
        async with self._collection_lock:
            if await asyncio.to_thread(processor.learn_reports, settings):
                self._samples_submitted.set()
        await processor.send_replies(settings)
        return JobResult(REPORT_INTERVAL_SECONDS, processor.error)

    async def scan_watched_mailboxes(self) -> JobResult:
        def scan_and_compute_delay() -> float:
            started_at = time.thread_time()
            if self._watcher.scan_mailboxes(self._settings.current):
                return 0
            return WATCH_DELAY_FACTOR * (time.thread_time() - started_at)

        delay = max(await asyncio.to_thread(scan_and_compute_delay), MIN_WATCH_INTERVAL_SECONDS)
        return JobResult(min(delay, MAX_WATCH_INTERVAL_SECONDS), self._watcher.error)

    async def delete_expired_samples(self) -> JobResult:
        await asyncio.to_thread(expire_samples, self._settings.current, self._store)
        await asyncio.to_thread(purge_undone_samples, self._store)
        return JobResult(EXPIRY_INTERVAL_SECONDS)

    async def update_model(self) -> JobResult:
        is_up_to_date = await self._update_from_cache()
        is_background = self._remaining_work is RemainingWork.BACKGROUND
        budget = self._background_budget if is_background else self._trainer_budget
        if is_up_to_date and self._remaining_work is RemainingWork.NONE:
            self._refit_failure = None
        elif budget.is_available(time.monotonic()):
            await self._refit_model(self._settings.current)
            self._refit_failure = None
        return JobResult(0)

    async def _update_from_cache(self) -> bool:
        """Wait for samples, and apply those that need no full fit. Return whether all are in."""
        with suppress(TimeoutError):
            async with asyncio.timeout(MODEL_INTERVAL_SECONDS):
                await self._samples_submitted.wait()
        settings, store = self._settings.current, self._store

        def update_model_file() -> bool:
            config_hash = get_model_config_hash(settings)
            state = config_hash, store.samples.get_totals()["revision"]
            if state != self._examined_state:
                trainer = Trainer(settings, store)
                self._remaining_work = trainer.update_from_cache()
                # Accepting a correction advances the revision, which needs no second update.
                revision = store.samples.get_totals()["revision"]
                is_examined = trainer.has_examined(revision)
                self._examined_state = (config_hash, revision) if is_examined else state
            return synchronize_model(settings, store, config_hash)

        async with self._collection_lock:  # Batch validation must see all files dropped together.
            self._samples_submitted.clear()
        return await asyncio.to_thread(update_model_file)

    async def _refit_model(self, settings: Settings) -> None:
        # A failed refit, such as one that ran out of memory, backs off for longer than the job
        # does, which meanwhile can still load another machine's model. A reload ends the backoff.
        failure = self._refit_failure
        if failure and failure.settings is settings and time.monotonic() < failure.retry_at:
            raise UnavailableError(failure.error)
        trainer, started_at = TrainerProcess(settings), time.monotonic()
        try:
            updater = asyncio.create_task(self._keep_updating_from_cache())
            try:
                await asyncio.to_thread(trainer.wait)
            finally:
                updater.cancel()
            self._examined_state = None  # More work may have become due during the run.
        except UserError as error:
            previous_backoff = failure.backoff_seconds if failure else 0
            backoff = min(2 * previous_backoff + 1, MAX_REFIT_BACKOFF_SECONDS)
            retry_at = time.monotonic() + backoff
            self._refit_failure = _RefitFailure(settings, str(error), backoff, retry_at)
            raise
        finally:
            trainer.kill()
            for budget in (self._trainer_budget, self._background_budget):
                budget.charge_run(started_at, trainer.cpu_seconds)

    async def _keep_updating_from_cache(self) -> None:
        """Apply corrections while a trainer process runs a trial, or prepares a base fit."""
        with suppress(UserError, OSError):  # The job's next run reports the error.
            while True:
                await self._update_from_cache()
