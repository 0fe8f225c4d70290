"""Applies the corrections after the boundary to a base fit, reading only the related events."""

from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.incremental import apply_corrections
from nbmilter.classifier.model import Model
from nbmilter.storage import Store
from nbmilter.storage.training.validation import LabelEventSummary
from nbmilter.training.base_fit import BaseFit, EventIds
from nbmilter.training.dataset import Dataset

# Of one source's imports or corrections with one label, the newest decide disputed reports.
MAX_RELATED_EVENTS = 10


def apply_recent_corrections(
    store: Store, dataset: Dataset, base: BaseFit, recent_ids: EventIds
) -> Model:
    recent = dataset.load_features(store.validation.list_events_by_id(recent_ids.tolist()))
    # The events of the same sources decide which recipients' reports are disputed. A ham
    # correction can also dispute a report in the base fit.
    source_keys = {event.id: dataset.build_example(event).source.key for event in recent}
    ham_keys = {source_keys[event.id] for event in recent if not event.is_spam}
    report_keys = {source_keys[event.id] for event in recent if event.mailbox and event.is_spam}
    related = dataset.load_features(
        store.validation.list_events_by_id(_find_related_ids(base.events, ham_keys | report_keys))
    )
    fingerprints = {event.fingerprint for event in recent} | {
        event.fingerprint
        for event in related
        if event.mailbox and event.is_spam and dataset.build_example(event).source.key in ham_keys
    }
    histories = dataset.load_features(store.validation.list_events_by_fingerprint(fingerprints))
    effective = dataset.select_training_events(
        sorted({*related, *histories}), base.model.evidence.reference_weights
    )
    selected = {event for event in effective if event.fingerprint in fingerprints}
    fitted = _select_fitted_events(base.events, histories)
    added, superseded = (
        [dataset.build_example(event) for event in sorted(events)]
        for events in (selected - fitted, fitted - selected)
    )
    return apply_corrections(base.model, base.statistics, added, superseded, dataset.options)


def _find_related_ids(base_events: NDArray[Any], source_keys: set[int]) -> list[int]:
    is_related = np.isin(base_events["source_key"], np.array(list(source_keys), np.uint64))
    rows = base_events[is_related][["id", "source_key", "is_spam", "is_correction"]]
    counts: Counter[tuple[int, ...]] = Counter()
    ids = []
    for event_id, *group in rows[::-1].tolist():
        counts[*group] += 1
        if counts[*group] <= MAX_RELATED_EVENTS:
            ids.append(event_id)
    return ids


def _select_fitted_events(
    base_events: NDArray[Any], events: list[LabelEventSummary]
) -> set[LabelEventSummary]:
    fitted_ids = base_events["id"][base_events["is_fitted"]]
    is_fitted = np.isin([event.id for event in events], fitted_ids)
    return {events[index] for index in np.flatnonzero(is_fitted).tolist()}
