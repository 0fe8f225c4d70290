"""Batch validation: withholds a user's batch of samples if it causes a model regression."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nbmilter.classifier.model import SPAM_SCORE, Model
from nbmilter.storage import Store
from nbmilter.storage.training.label_events import ACTIVE_STATES, LabelEvent
from nbmilter.storage.training.validation import BatchKey, DeferredTrial
from nbmilter.training.batch_trial import MIN_BATCH_SIZE, find_regression, load_candidates
from nbmilter.training.dataset import Dataset
from nbmilter.util.text import format_count

log = logging.getLogger(__name__)

# A mail client moves a large selection in increments, so events in this window form one batch.
BATCH_WINDOW_SECONDS = 3600
# A mailbox's events that arrive this soon after its batch failed validation belong to that batch.
BATCH_CONTINUATION_SECONDS = 120
# A larger batch is not scored by a caller that cannot fit either, such as the daemon itself.
MAX_QUICKLY_SCORED_EVENTS = 500
# With this many samples, a batch that has passed and then grows by single corrections gets its next
# trial fit when its number of misclassified samples has grown by this factor.
MIN_SAMPLES_FOR_SPACED_TRIALS = 1000
TRIAL_GROWTH_FACTOR = 1.25
# Up to this many corrections at a time are then accepted before that trial, until the number has
# grown by this factor since the trial became due.
MAX_DEFERRING_EVENTS = 3
MAX_DEFERRED_GROWTH_FACTOR = 2


def validate_pending_batches(
    store: Store, dataset: Dataset, current_model: Model, *, is_enabled: bool, can_fit: bool
) -> Iterator[None]:
    """Accept every pending event, or mark it as waiting if its batch causes a regression.

    Yields after each trial. Unless `can_fit`, a batch that needs a trial fit stays pending.
    """
    batches: dict[BatchKey, list[LabelEvent]] = defaultdict(list)
    for event in store.samples.list_events(states=["pending"], limit=None):
        batches[event.submitter, event.label].append(event)
    waiting_batches = {
        (batch.submitter, batch.label): batch for batch in store.samples.list_waiting_batches()
    }
    for (submitter, label), pending in sorted(batches.items(), key=lambda item: len(item[1])):
        withheld, reason, needs_trial = pending, None, False
        is_from_drop_directory = all(event.source == "feedback" for event in pending)
        waiting = waiting_batches.get((submitter, label))
        if not is_enabled:
            pass
        elif (
            waiting
            and not is_from_drop_directory
            and pending[-1].time - waiting.last_time < BATCH_CONTINUATION_SECONDS
        ):
            reason = waiting.reason
        else:
            if not can_fit and len(pending) > MAX_QUICKLY_SCORED_EVENTS:
                continue
            since = time.time() - BATCH_WINDOW_SECONDS
            batch = pending + _list_active_members(store, (submitter, label), since)
            misclassified = _select_misclassified(batch, dataset, current_model)
            if _is_trial_due(misclassified, store, current_model):
                trial = DeferredTrial(since, len(misclassified), len(misclassified))
                needs_trial = not _defer_trial(store, pending, trial)
            if needs_trial:
                if not can_fit:
                    continue
                reason = find_regression(batch, store, dataset)
            # Several users may share the drop directory, and therefore one submitter name.
            if not is_from_drop_directory or len(pending) < MIN_BATCH_SIZE:
                withheld = batch
        if reason is None:
            store.validation.accept_pending_events(event.id for event in pending)
        else:
            _withhold_events(store, withheld, reason)
        if needs_trial:
            yield


def run_deferred_trials(store: Store, dataset: Dataset, *, is_enabled: bool) -> None:
    """Run each deferred trial, and mark the events of a batch that fails as waiting."""
    for key, trial in store.validation.list_deferred_trials().items():
        batch = _list_active_members(store, key, trial.since) if is_enabled else []
        reason = find_regression(batch, store, dataset) if len(batch) >= MIN_BATCH_SIZE else None
        # The batch may have grown during the trial.
        if reason and (batch := _list_active_members(store, key, trial.since)):
            _withhold_events(store, batch, reason)
        with store.validation.edit_deferred_trials() as trials:
            latest = trials.pop(key, trial)
            if latest != trial and not reason:
                trials[key] = latest._replace(first_count=latest.last_count)


def is_trial_urgent(trial: DeferredTrial) -> bool:
    """Return whether the batch's corrections would have to wait when its next trial is due."""
    next_count = math.ceil(TRIAL_GROWTH_FACTOR * (trial.last_count + 1))
    return next_count >= MAX_DEFERRED_GROWTH_FACTOR * trial.first_count


def _defer_trial(store: Store, pending: Sequence[LabelEvent], trial: DeferredTrial) -> bool:
    """Record `trial` and return True, if the `pending` events may be accepted before it runs."""
    if (
        len(pending) > MAX_DEFERRING_EVENTS
        or not all(event.is_correction for event in pending)
        or not _has_spaced_trials(store)
    ):
        return False
    key = pending[0].submitter, pending[0].label
    with store.validation.edit_deferred_trials() as trials:
        earlier = trials.get(key, trial)
        if trial.last_count >= MAX_DEFERRED_GROWTH_FACTOR * earlier.first_count:
            return False
        trials[key] = earlier._replace(last_count=trial.last_count)
    return True


def _list_active_members(store: Store, key: BatchKey, since: float) -> list[LabelEvent]:
    submitter, label = key
    events = store.samples.list_events(
        submitter=submitter, label=label, states=ACTIVE_STATES, since=since, limit=None
    )
    return [event for event in events if event.is_subject_to_validation]


def _withhold_events(store: Store, events: Sequence[LabelEvent], reason: str) -> None:
    store.validation.mark_events_waiting((event.id for event in events), reason)
    log.warning(
        "%s from %s must wait: %s. See `nbmilter status`",
        format_count(len(events), f"{events[0].label} lesson"),
        events[0].submitter,
        reason,
    )


def _select_misclassified(
    batch: Sequence[LabelEvent], dataset: Dataset, current_model: Model
) -> Sequence[LabelEvent]:
    """Return the events of `batch` that the model disagreed with, if there can be enough."""
    if len(batch) < MIN_BATCH_SIZE:
        return []
    if not current_model.is_ready:
        return batch
    scores = {event.id: event.score_before for event in batch if event.score_before is not None}
    for candidate in load_candidates([e for e in batch if e.id not in scores], dataset):
        scores[candidate.id] = current_model.score_features(dataset.get_features(candidate)).score
    return [
        event
        for event in batch
        if event.id in scores and (scores[event.id] >= SPAM_SCORE) != (event.label == "spam")
    ]


def _is_trial_due(misclassified: Sequence[LabelEvent], store: Store, current_model: Model) -> bool:
    if len(misclassified) < MIN_BATCH_SIZE:
        return False
    passed_count = sum(event.state != "pending" for event in misclassified)
    return (
        not current_model.is_ready
        or min(passed_count, len(misclassified) - passed_count) >= MIN_BATCH_SIZE
        or _count_due_trials(len(misclassified)) > _count_due_trials(passed_count)
        or not _has_spaced_trials(store)
    )


def _has_spaced_trials(store: Store) -> bool:
    return sum(store.samples.count_samples().values()) >= MIN_SAMPLES_FOR_SPACED_TRIALS


def _count_due_trials(misclassified_count: int) -> int:
    if misclassified_count < MIN_BATCH_SIZE:
        return 0
    return 1 + int(math.log(misclassified_count / MIN_BATCH_SIZE, TRIAL_GROWTH_FACTOR))
