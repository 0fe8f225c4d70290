"""The base fit: a full fit to all but the newest corrections, and its cache in `state_dir`.

The model is the base fit with the newest corrections applied to it. The boundary depends only on
the active label events, so a cache makes a model cheaper and never different.
"""

import hashlib
import io
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.feature_statistics import FeatureStatistics
from nbmilter.classifier.model import Model
from nbmilter.classifier.options import FitOptions
from nbmilter.storage import Store
from nbmilter.training.dataset import Dataset
from nbmilter.util.files import write_durably

log = logging.getLogger(__name__)

# The boundary advances by a step: a power of two within these limits.
MIN_STEP, MAX_STEP = 4, 256
MAX_STEP_FRACTION = 0.01  # Of all samples.
MAX_STEP_LABEL_FRACTION = 0.05  # Of the samples of the smaller label.
# It lags by one step, up to this many corrections, so that the next base fit can be made in time.
MAX_LAG = 32

# Increment it with any change to the content of a cache file.
_CACHE_VERSION = 1
_FILE_PREFIX = "base-fit."
_EVENT_DTYPE = np.dtype(
    [
        ("id", "<i8"),
        ("source_key", "<u8"),
        ("is_spam", "?"),
        ("is_correction", "?"),
        ("is_fitted", "?"),
    ]
)

EventIds = NDArray[np.int64]


class FitPlan(NamedTuple):
    """The ids of the active events, each array sorted."""

    base_ids: EventIds
    recent_ids: EventIds  # The corrections that are applied to the base fit.
    next_base_ids: EventIds | None  # Set once the boundary is within half the lag of advancing.
    correction_ids: EventIds

    def differs_only_in_boundary(self, base_ids: EventIds) -> bool:
        """Return whether `base_ids` and the corrections together are the active events."""
        imported_ids, expected_ids = (
            np.setdiff1d(ids, self.correction_ids, assume_unique=True)
            for ids in (base_ids, self.base_ids)
        )
        active_ids = np.concatenate([self.base_ids, self.recent_ids])
        return np.array_equal(imported_ids, expected_ids) and bool(
            np.isin(base_ids, active_ids).all()
        )

    def list_base_id_sets(self) -> list[EventIds]:
        return [ids for ids in (self.base_ids, self.next_base_ids) if ids is not None]


class BaseFit(NamedTuple):
    model: Model
    statistics: FeatureStatistics
    events: NDArray[Any]  # Of `_EVENT_DTYPE`, sorted by id.


def compute_boundary_step(store: Store, options: FitOptions) -> int:
    """Return by how many corrections the boundary advances, or 0 if every fit is a full fit."""
    counts = store.samples.count_samples().values()
    limit = min(MAX_STEP, MAX_STEP_FRACTION * sum(counts), MAX_STEP_LABEL_FRACTION * min(counts))
    if options.kind != "weighted" or limit < MIN_STEP:
        return 0
    return 1 << int(limit).bit_length() - 1


def plan_fit(store: Store, options: FitOptions) -> FitPlan | None:
    """Split the active events, or return None if the model is a single full fit."""
    if not (step := compute_boundary_step(store, options)):
        return None
    active_ids, correction_ids = store.validation.read_active_ids()
    lag = min(step, MAX_LAG)
    recent_ids = correction_ids[max(0, len(correction_ids) - lag) // step * step :]
    next_base_ids = None
    if len(recent_ids) >= step + lag // 2:
        next_base_ids = _remove_ids(active_ids, recent_ids[step:])
    return FitPlan(_remove_ids(active_ids, recent_ids), recent_ids, next_base_ids, correction_ids)


def _remove_ids(ids: EventIds, removed_ids: EventIds) -> EventIds:
    return np.delete(ids, ids.searchsorted(removed_ids))


def fit_base(store: Store, dataset: Dataset, ids: EventIds) -> BaseFit:
    """Fit the events with `ids`, except those that have become inactive since."""
    selected_ids = set(ids.tolist())
    events = dataset.load_features(
        [event for event in store.validation.list_active_events() if event.id in selected_ids]
    )
    training_events = dataset.select_training_events(events)
    result = dataset.fit_events(training_events)
    assert result.statistics is not None
    fitted_ids = {event.id for event in training_events}
    rows = [
        (e.id, dataset.build_example(e).source.key, e.is_spam, e.is_correction, e.id in fitted_ids)
        for e in events
    ]
    return BaseFit(result.model, result.statistics, np.array(rows, _EVENT_DTYPE))


class BaseFitCache:
    """One file per base fit, named by a hash of the fit's inputs."""

    def __init__(self, directory: Path, store: Store, config_hash: str) -> None:
        self._directory = directory
        self._store = store
        self._config_hash = config_hash

    def has_fit(self, ids: EventIds) -> bool:
        return self._get_path(ids).exists()

    def load_fit(self, ids: EventIds) -> BaseFit | None:
        """Return the fit of the events with `ids`, or None if its file is missing or invalid."""
        return self._read_file(self._get_path(ids))

    def load_newest_fit(self) -> BaseFit | None:
        """Return the fit with the newest event, among those of this store and configuration."""
        fits = (
            base
            for path in self._list_paths()
            if (base := self._read_file(path)) and path == self._get_path(base.events["id"])
        )
        return max(fits, key=lambda base: base.events["id"][-1:].tolist(), default=None)

    def _read_file(self, path: Path) -> BaseFit | None:
        try:
            # Reading a member of the archive verifies its CRC-32.
            with path.open("rb") as file, np.load(file) as arrays:
                return BaseFit(
                    Model.from_buffer(arrays["model"].data),
                    FeatureStatistics(arrays["statistics"], arrays["eviction_order"]),
                    arrays["events"],
                )
        except FileNotFoundError:
            return None
        # A damaged archive or array header raises many types besides BadZipFile.
        except Exception as error:
            log.warning("ignoring the cache file %s: %s", path, error)
            return None

    def save_fit(self, base: BaseFit, retained_ids: Iterable[EventIds] = ()) -> None:
        """Write `base`, and delete all other fits but those of `retained_ids`."""
        buffer = io.BytesIO()
        np.savez(
            buffer,
            model=np.frombuffer(base.model.to_bytes(), np.uint8),
            statistics=base.statistics.table,
            eviction_order=base.statistics.eviction_order,
            events=base.events,
        )
        path = self._get_path(base.events["id"])
        try:
            write_durably(path, [buffer.getvalue()])
        except OSError as error:
            log.warning("the cache file %s can't be written: %s", path, error)
        self.delete_fits([base.events["id"], *retained_ids])

    def delete_fits(self, retained_ids: Iterable[EventIds] = ()) -> None:
        retained_paths = set(map(self._get_path, retained_ids))
        for path in set(self._list_paths()) - retained_paths:
            path.unlink(missing_ok=True)

    def _list_paths(self) -> list[Path]:
        return sorted(self._directory.glob(f"{_FILE_PREFIX}*"))

    def _get_path(self, ids: EventIds) -> Path:
        # After a restore, the same ids can belong to other events.
        newest = [
            (event.time, event.fingerprint)
            for event in self._store.samples.list_events(ids=ids[-1:].tolist())
        ]
        inputs = repr((_CACHE_VERSION, self._config_hash, newest)).encode() + ids.tobytes()
        return self._directory / f"{_FILE_PREFIX}{hashlib.sha256(inputs).hexdigest()[:32]}"
