"""Synchronizes the model file with the training samples, the settings and the other hosts."""

import hashlib
import logging
import time
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import get_args

from nbmilter import __version__
from nbmilter.classifier.features import FEATURE_VERSION
from nbmilter.classifier.model import FORMAT_VERSION, ModelFormatError
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL, FitOptions
from nbmilter.config.root import Settings
from nbmilter.errors import InvalidInputError
from nbmilter.storage import Store
from nbmilter.storage.integrity import LostStoreError
from nbmilter.storage.model_file import load_model
from nbmilter.storage.training.label_events import LABELS, LabelEventState
from nbmilter.storage.training.models import ModelRecord
from nbmilter.util.files import lock_file, write_durably
from nbmilter.util.text import format_count

log = logging.getLogger(__name__)

# Per label, regardless of `learning.max_age`.
MIN_RETAINED_SAMPLES = 1000
UNDONE_RETENTION_SECONDS = 30 * 86400
MAX_WORD_LIST_BYTES = 16 << 20
_MODEL_LOCK_NAME = "model.lock"

_config_hash_cache: dict[object, str] = {}


def build_fit_options(settings: Settings) -> FitOptions:
    model = settings.model
    return FitOptions(
        kind=model.kind,
        laplace_denominator=model.laplace_denominator,
        vocabulary_size=model.vocabulary_size,
        word_list=read_word_list(model.word_list) if model.word_list else None,
        verifier=settings.trusted_verifier,
    )


def read_word_list(path: Path) -> tuple[str, ...]:
    """Return the distinct lowercase words in `path`, sorted. Raises InvalidInputError."""
    try:
        if path.stat().st_size > MAX_WORD_LIST_BYTES:
            raise InvalidInputError(f"the word list {path} is over {MAX_WORD_LIST_BYTES >> 20} MB")
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise InvalidInputError(f"the word list {path} can't be read: {error.strerror}") from error
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:  # UTF-16 without a byte order mark decodes with NULs.
        raise InvalidInputError(f"the word list {path} is not UTF-8 text. Save it as UTF-8")
    lines = (line.strip() for line in text.lower().splitlines())
    if words := {line for line in lines if line and not line.startswith("#")}:
        return tuple(sorted(words))
    raise InvalidInputError(f"the word list {path} has no words")


def hash_fit_options(options: FitOptions) -> str:
    """Return the model configuration hash: of every input to a fit except the samples."""
    inputs = __version__, FORMAT_VERSION, FEATURE_VERSION, options
    return hashlib.sha256(repr(inputs).encode()).hexdigest()


def get_model_config_hash(settings: Settings) -> str:
    """Return the configuration hash for `settings`. It is cached until the word list changes."""
    path = settings.model.word_list
    key = settings.model, settings.trusted_verifier, path and get_file_sha256(path)
    if key not in _config_hash_cache:
        _config_hash_cache[key] = hash_fit_options(build_fit_options(settings))
    return _config_hash_cache[key]


def is_model_up_to_date(settings: Settings, store: Store, config_hash: str) -> bool:
    """Return whether the model file equals what a refit would write."""
    return _is_record_current(settings, store, store.models.get_record(config_hash))


def is_model_published(settings: Settings, store: Store, config_hash: str) -> bool:
    """Return whether the model file has all accepted samples. Others may be pending."""
    record = store.models.get_record(config_hash)
    return _is_record_published(settings, record, store.samples.get_totals()["revision"])


def is_model_file_equal(settings: Settings, data: bytes) -> bool:
    return get_file_sha256(settings.model_path) == hashlib.sha256(data).hexdigest()


def synchronize_model(settings: Settings, store: Store, config_hash: str) -> bool:
    """Download another host's newer model, and return whether the model file is now up to date.

    Raises LostStoreError if the model file is all that remains of the training samples.
    """
    _check_store_has_samples(settings, store)
    record = store.models.get_record(config_hash)
    if (
        record
        and store.database.is_shared
        and get_file_sha256(settings.model_path) != record.sha256
    ):
        with lock_file(settings.state_dir / _MODEL_LOCK_NAME):
            if data := store.models.get_data(config_hash):
                write_durably(settings.model_path, [data])
        record = store.models.get_record(config_hash)
    return _is_record_current(settings, store, record)


def _check_store_has_samples(settings: Settings, store: Store) -> None:
    # Undo, forget and expiry keep their rows, so only the loss of a store lowers these sums.
    totals = store.samples.get_totals()
    row_counts = [
        sum(totals[f"{state} {label}"] for state in get_args(LabelEventState)) for label in LABELS
    ]
    if min(row_counts) < MIN_SAMPLES_PER_LABEL:
        with suppress(ModelFormatError):
            if load_model(settings.model_path).is_ready:
                raise LostStoreError(settings.model_path)


def _is_record_current(settings: Settings, store: Store, record: ModelRecord | None) -> bool:
    totals = store.samples.get_totals()
    if totals["pending ham"] or totals["pending spam"]:
        return False
    return _is_record_published(settings, record, totals["revision"])


def _is_record_published(settings: Settings, record: ModelRecord | None, revision: int) -> bool:
    if record is None:
        return not revision and not settings.model_path.exists()
    return record.revision == revision and get_file_sha256(settings.model_path) == record.sha256


def expire_samples(settings: Settings, store: Store) -> None:
    """Apply `learning.max_lessons` and `learning.max_age`."""
    max_age = settings.learning.max_age
    if expired_count := store.samples.expire_samples(
        max_count=settings.learning.max_lessons,
        min_count=MIN_RETAINED_SAMPLES,
        submitted_before=store.retention_clock.compute_cutoff(max_age) if max_age else 0,
    ):
        log.info("%s expired", format_count(expired_count, "lesson"))


def purge_undone_samples(store: Store) -> None:
    cutoff = store.retention_clock.compute_cutoff(UNDONE_RETENTION_SECONDS)
    store.samples.purge_undone_samples(cutoff)


def publish_model(
    settings: Settings, store: Store, config_hash: str, revision: int, data: bytes
) -> None:
    """Write `data` to the model file, and to the database for the other hosts."""
    record = ModelRecord(config_hash, revision, hashlib.sha256(data).hexdigest(), time.time())
    with lock_file(settings.state_dir / _MODEL_LOCK_NAME):
        for temporary_path in settings.state_dir.glob(f".{settings.model_path.name}.*.draft"):
            temporary_path.unlink()  # Left by a trainer that was killed.
        write_durably(settings.model_path, [data])
        store.models.save_model(record, data)


def get_file_sha256(path: Path) -> str | None:
    try:
        stat = path.stat()
        return _hash_file(path, stat.st_ino, stat.st_size, stat.st_ctime_ns)
    except OSError:
        return None


@lru_cache(maxsize=4)
def _hash_file(path: Path, *_cache_key: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
