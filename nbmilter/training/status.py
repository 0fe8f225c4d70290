"""The state of training, as values and as sentences for the administrator."""

import shlex
import time

from msgspec import Struct

from nbmilter.classifier.model import Model, ModelFormatError, Quality
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL
from nbmilter.config.root import Settings
from nbmilter.errors import UserError
from nbmilter.filtering.scanner import Scanner
from nbmilter.storage import Store
from nbmilter.storage.model_file import load_model
from nbmilter.storage.training.label_events import Label
from nbmilter.storage.training.samples import WaitingBatch
from nbmilter.training.estimates import describe_estimates, find_missing_ham_kinds
from nbmilter.training.feedback_paths import (
    REASON_SUFFIX,
    SET_ASIDE_DIRECTORY,
    get_feedback_directory,
)
from nbmilter.training.job_errors import read_job_errors
from nbmilter.training.model_sync import get_model_config_hash, is_model_up_to_date
from nbmilter.util.text import format_count


class TrainingStatus(Struct, kw_only=True):
    is_ready: bool
    can_quarantine: bool
    sample_counts: dict[Label, int]
    # The number of additional samples that are required before mail is scored.
    missing_sample_counts: dict[Label, int]
    model_kind: str
    vocabulary_size: int
    fitted_at: float | None
    is_up_to_date: bool
    last_submitted_at: float | None
    corrections_last_7_days: int
    quality: Quality | None
    missing_ham_kinds: list[str]
    waiting_batches: list[WaitingBatch]
    rejected_file_count: int
    headline: str = ""
    details: list[str] = []  # Complete sentences.
    warnings: list[str] = []  # Complete sentences on what requires the administrator's action.


def get_training_status(settings: Settings, store: Store) -> TrainingStatus:
    """Read the model file and the store. Blocks, and raises StoreError if the database is down."""
    job_errors = read_job_errors(settings)
    warnings = [f"{name.capitalize()} fails: {error}." for name, error in job_errors.items()]
    try:
        model = load_model(settings.model_path)
    except ModelFormatError as error:
        model = Model.empty()
        warnings.append(f"The model can't be used: {error}. So does `nbmilter train`.")
    try:
        is_up_to_date = is_model_up_to_date(settings, store, get_model_config_hash(settings))
    except UserError as error:
        is_up_to_date = False
        if str(error) not in job_errors.values():
            warnings.append(f"No model can be fitted: {error}.")
    sample_counts = store.samples.count_samples()
    min_ham_count = settings.quarantine.min_ham_lessons
    newest_events = store.samples.list_events(states=["accepted"], limit=1)
    set_aside_directory = get_feedback_directory(settings) / SET_ASIDE_DIRECTORY
    status = TrainingStatus(
        is_ready=model.is_ready,
        can_quarantine=Scanner(settings, model).may_quarantine,
        sample_counts=sample_counts,
        missing_sample_counts={
            label: max(0, MIN_SAMPLES_PER_LABEL - count) for label, count in sample_counts.items()
        },
        model_kind=model.kind,
        vocabulary_size=model.vocabulary_size,
        fitted_at=get_model_mtime(settings),
        is_up_to_date=is_up_to_date,
        last_submitted_at=newest_events[0].time if newest_events else None,
        corrections_last_7_days=store.samples.count_corrections_since(time.time() - 7 * 86400),
        quality=model.quality,
        missing_ham_kinds=find_missing_ham_kinds(model),
        waiting_batches=store.samples.list_waiting_batches(),
        rejected_file_count=sum(
            not path.name.endswith(REASON_SUFFIX) for path in set_aside_directory.glob("[!.]*")
        ),
    )
    status.headline = _format_headline(status)
    status.details = _format_details(status, model, min_ham_count)
    status.warnings = [*map(_format_waiting_batch, status.waiting_batches), *warnings]
    if status.rejected_file_count:
        status.warnings.append(
            f"{format_count(status.rejected_file_count, 'dropped file')} had to be set aside. "
            f"The reasons are in {set_aside_directory}."
        )
    return status


def get_model_mtime(settings: Settings) -> float | None:
    try:
        return settings.model_path.stat().st_mtime
    except FileNotFoundError:
        return None


def _format_headline(status: TrainingStatus) -> str:
    if status.is_ready:
        return "The filter is ready."
    missing = [
        f"{count} more {label}" for label, count in status.missing_sample_counts.items() if count
    ]
    if not missing:
        return "The filter is not ready: it has enough lessons, but no model of them yet."
    return f"The filter is not ready, and runs only named checks. It needs {' and '.join(missing)}."


def _format_details(status: TrainingStatus, model: Model, min_ham_count: int) -> list[str]:
    counts = status.sample_counts
    details = [f"It has {counts['ham']:,} ham and {counts['spam']:,} spam lessons."]
    if any(status.missing_sample_counts.values()):
        details.append("Train it with `nbmilter init MAILROOT` or `nbmilter train`.")
    if status.is_ready and not status.can_quarantine:
        details.append(
            f"Spam is flagged, but not quarantined until there are {min_ham_count:,} ham lessons: "
            f"{min_ham_count - model.ham_count:,} more."
        )
    details += describe_estimates(model)
    if status.last_submitted_at:
        details.append(
            f"It last learned {_format_age(status.last_submitted_at)}, and had "
            f"{format_count(status.corrections_last_7_days, 'correction')} in the last 7 days."
        )
    if not status.is_up_to_date:
        details.append(
            "The model lacks the latest changes. A running daemon refits by itself, and so does "
            "`nbmilter train`."
        )
    return details


def _format_waiting_batch(batch: WaitingBatch) -> str:
    options = f"--by {shlex.quote(batch.submitter)} --label {batch.label}"
    return (
        f"{format_count(batch.sample_count, f'{batch.label} lesson')} from {batch.submitter} must "
        f"wait: {batch.reason}. Decide with `nbmilter lessons undo {options} --waiting` or "
        f"`nbmilter lessons accept {options}`."
    )


def _format_age(timestamp: float) -> str:
    seconds = max(0, int(time.time() - timestamp))
    for unit, unit_seconds in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= unit_seconds:
            return f"{format_count(seconds // unit_seconds, unit)} ago"
    return f"{format_count(seconds, 'second')} ago"
