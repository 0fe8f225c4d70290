"""Fits the model to the effective training samples, and publishes it."""

import logging
import time
from enum import Enum, auto

import numpy as np

from nbmilter.classifier.model import Model, ModelFormatError
from nbmilter.config.root import Settings
from nbmilter.storage import Store
from nbmilter.storage.model_file import load_model
from nbmilter.training.base_fit import (
    BaseFit,
    BaseFitCache,
    FitPlan,
    compute_boundary_step,
    fit_base,
    plan_fit,
)
from nbmilter.training.batch_validation import (
    is_trial_urgent,
    run_deferred_trials,
    validate_pending_batches,
)
from nbmilter.training.dataset import Dataset
from nbmilter.training.model_sync import (
    build_fit_options,
    expire_samples,
    get_file_sha256,
    hash_fit_options,
    is_model_file_equal,
    is_model_published,
    publish_model,
    synchronize_model,
)
from nbmilter.training.outcomes import format_score_change
from nbmilter.training.recent_corrections import apply_recent_corrections
from nbmilter.util.text import format_count

log = logging.getLogger(__name__)

MAX_LOGGED_SCORE_CHANGES = 20
# Expiry invalidates the base fit. So it waits for a full fit, for the daemon's hourly job, or until
# a label exceeds `learning.max_lessons` by this factor.
MAX_SAMPLE_EXCESS_FACTOR = 1.02
# With more corrections missing from the cached base fit, no interim model is published.
MAX_INTERIM_CORRECTIONS = 1000


class RemainingWork(Enum):
    NONE = auto()
    BACKGROUND = auto()  # The model has all samples. A base fit or a deferred trial is due.
    URGENT = auto()  # The model has the wrong samples, or corrections will soon have to wait.


def refit_model(settings: Settings, store: Store) -> None:
    """Bring the model file up to date. Blocks while another trainer has one of the locks."""
    Trainer(settings, store).update_model()


class Trainer:
    """One update of the model file.

    The lock "train" covers publishing, "fit" the base fit that the model needs, and "validate"
    trials. While that base fit is missing, corrections are applied to an outdated one. The result
    is an interim model, which is recorded as out of date.
    """

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._options = build_fit_options(settings)
        self._config_hash = hash_fit_options(self._options)
        self._dataset = Dataset(store, self._options)
        self._cache = BaseFitCache(settings.state_dir, store, self._config_hash)
        self._interim_model_has_all_samples = False
        self._applied_revision: int | None = None  # The input of the last `_publish_model`.
        self._loaded_models: dict[str | None, Model] = {}  # Only that of the latest file hash.
        self._plans: dict[int, FitPlan | None] = {}  # Only that of the latest revision.

    def update_model(self) -> None:
        """Publish the accepted samples, and then each batch as soon as it passes its trial."""
        if self._apply_accepted_samples() and self._has_base_fit():
            return
        if self._has_pending_events():
            # A full fit before the trials is justified only by corrections that wait for it.
            if self._store.validation.list_unscored_events():
                self._fit_and_publish_model()
            with self._store.database.acquire_lock("validate"):
                self._validate_batches(can_fit=True)
        self._fit_and_publish_model()

    def update_from_cache(self) -> RemainingWork:
        """Do what needs no full fit."""
        if not compute_boundary_step(self._store, self._options):
            is_up_to_date = synchronize_model(self._settings, self._store, self._config_hash)
        else:
            is_up_to_date = self._apply_accepted_samples()
        trials = self._store.validation.list_deferred_trials()
        if any(map(is_trial_urgent, trials.values())):
            return RemainingWork.URGENT
        if not is_up_to_date:
            is_urgent = self._has_pending_events() or not self._interim_model_has_all_samples
            return RemainingWork.URGENT if is_urgent else RemainingWork.BACKGROUND
        plan = self._get_plan()
        if trials or (
            plan
            and (
                self._exceeds_sample_limit()
                or not all(map(self._cache.has_fit, plan.list_base_id_sets()))
            )
        ):
            return RemainingWork.BACKGROUND
        return RemainingWork.NONE

    def has_examined(self, revision: int) -> bool:
        """Return whether another `update_from_cache` at `revision` would repeat the last one."""
        return (
            revision == self._applied_revision
            and revision in self._plans
            and not self._has_pending_events()
        )

    def run_deferred_trials(self) -> None:
        """Validate the batches whose latest corrections were accepted before their trial."""
        if self._store.validation.list_deferred_trials():
            with self._store.database.acquire_lock("validate"):
                run_deferred_trials(
                    self._store, self._dataset, is_enabled=self._settings.learning.guard
                )

    def prepare_base_fits(self) -> None:
        """Cache the current and the next base fit. It takes no lock, and so delays no model."""
        if plan := self._get_plan():
            for ids in plan.list_base_id_sets():
                if not self._cache.has_fit(ids):
                    self._save_base_fit(fit_base(self._store, self._dataset, ids))

    def _get_plan(self) -> FitPlan | None:
        # The revision is read first, so that a concurrent submission invalidates the plan.
        revision = self._store.samples.get_totals()["revision"]
        if revision not in self._plans:
            self._plans = {revision: plan_fit(self._store, self._options)}
        return self._plans[revision]

    def _save_base_fit(self, base: BaseFit) -> None:
        plan = self._get_plan()
        self._cache.save_fit(base, plan.list_base_id_sets() if plan else ())

    def _has_base_fit(self) -> bool:
        plan = None if self._exceeds_sample_limit() else self._get_plan()
        return plan is not None and self._cache.has_fit(plan.base_ids)

    def _exceeds_sample_limit(self) -> bool:
        max_count = MAX_SAMPLE_EXCESS_FACTOR * self._settings.learning.max_lessons
        return max(self._store.samples.count_samples().values()) > max_count

    def _has_pending_events(self) -> bool:
        totals = self._store.samples.get_totals()
        return bool(totals["pending ham"] or totals["pending spam"])

    def _validate_batches(self, *, can_fit: bool) -> None:
        if not self._has_pending_events():
            return
        for _ in validate_pending_batches(
            self._store,
            self._dataset,
            self._load_current_model(),
            is_enabled=self._settings.learning.guard,
            can_fit=can_fit,
        ):
            with self._store.database.acquire_lock("train"):
                # Without a boundary, the model is the trial's last fit, which Dataset has cached.
                self._publish_model(can_fit=True)

    def _apply_accepted_samples(self) -> bool:
        """Publish what needs no full fit, and return whether the model is then up to date."""
        with self._store.database.acquire_lock("train"):
            if synchronize_model(self._settings, self._store, self._config_hash):
                return True
            self._validate_batches(can_fit=False)
            return self._publish_model(can_fit=False) and not self._has_pending_events()

    def _fit_and_publish_model(self) -> None:
        settings, store = self._settings, self._store
        with store.database.acquire_lock("fit"):
            # Only under this lock, or the expiry would invalidate another trainer's running fit.
            if not self._has_base_fit():
                expire_samples(settings, store)
            synchronize_model(settings, store, self._config_hash)
            if is_model_published(settings, store, self._config_hash):
                return
            base, started_at = None, time.monotonic()
            if (plan := self._get_plan()) and not (base := self._cache.load_fit(plan.base_ids)):
                self._save_base_fit(base := fit_base(store, self._dataset, plan.base_ids))
            with store.database.acquire_lock("train"):
                self._publish_model(can_fit=True, base=base, started_at=started_at)

    def _publish_model(
        self, *, can_fit: bool, base: BaseFit | None = None, started_at: float | None = None
    ) -> bool:
        """Publish the accepted samples or an interim model. Return whether it has all of them.

        `can_fit` allows a full fit only if there is no boundary. `base` overrides the cache.
        """
        settings, store = self._settings, self._store
        if is_model_published(settings, store, self._config_hash):
            return True
        started_at = started_at or time.monotonic()
        # Read before the events, so that a concurrent submission marks this model as out of date.
        revision = self._applied_revision = store.samples.get_totals()["revision"]
        corrections = store.validation.list_unscored_events()
        if plan := self._get_plan():
            model, is_complete = self._apply_corrections(plan, base)
        else:
            model, is_complete = self._fit_all_samples() if can_fit else None, True
        if model is None:
            return False
        data = model.to_bytes()
        if not is_complete and not corrections and is_model_file_equal(settings, data):
            return False
        previous_model = self._load_current_model()
        score_changes: dict[int, tuple[float | None, float | None]] = {}
        for event in self._dataset.load_features(corrections):
            example = self._dataset.build_example(event)
            before, after = (
                scorer.score_features(example.features, example.source).score
                if scorer.is_ready
                else None
                for scorer in (previous_model, model)
            )
            score_changes[event.id] = before, after
        publish_model(
            settings, store, self._config_hash, revision if is_complete else revision - 1, data
        )
        store.validation.save_score_changes(score_changes)
        _log_score_changes(store, list(score_changes)[-MAX_LOGGED_SCORE_CHANGES:])
        log.info(
            "fitted a model to %s and %s in %.1f s",
            format_count(model.ham_count, "ham lesson"),
            format_count(model.spam_count, "spam lesson"),
            time.monotonic() - started_at,
        )
        return is_complete

    def _load_current_model(self) -> Model:
        """Return the model file's model, which is read again only if the file has changed."""
        sha256 = get_file_sha256(self._settings.model_path)
        if sha256 not in self._loaded_models:
            self._loaded_models = {sha256: load_model_or_empty(self._settings)}
        return self._loaded_models[sha256]

    def _fit_all_samples(self) -> Model:
        self._cache.delete_fits()
        events = self._dataset.select_training_events(self._store.validation.list_active_events())
        return self._dataset.fit_events(events).model

    def _apply_corrections(self, plan: FitPlan, base: BaseFit | None) -> tuple[Model | None, bool]:
        """Return the model, if any base fit is usable, and whether that is the one of `plan`."""
        base = base or self._cache.load_fit(plan.base_ids) or self._cache.load_newest_fit()
        if base is None:
            return None, False
        missing_ids = plan.correction_ids[~np.isin(plan.correction_ids, base.events["id"])]
        if len(missing_ids) > MAX_INTERIM_CORRECTIONS:
            return None, False
        model = apply_recent_corrections(self._store, self._dataset, base, missing_ids)
        if np.array_equal(base.events["id"], plan.base_ids):
            return model, True
        self._interim_model_has_all_samples = plan.differs_only_in_boundary(base.events["id"])
        return model, False


def load_model_or_empty(settings: Settings) -> Model:
    """Load the model file, or return an empty model if the file is missing or invalid."""
    try:
        return load_model(settings.model_path)
    except ModelFormatError:
        return Model.empty()


def _log_score_changes(store: Store, event_ids: list[int]) -> None:
    for event in store.samples.list_events(ids=event_ids):
        log.info(
            "learned %s from %s by %s: message_id=%s score %s",
            event.label,
            event.submitter,
            event.source,
            event.message_id,
            format_score_change(event.score_before, event.score_after),
        )
