"""The stored training samples as input to the classifier."""

from collections import defaultdict
from collections.abc import Iterable

from nbmilter.classifier.analysis import decode_analysis
from nbmilter.classifier.features import Features
from nbmilter.classifier.fitting import FitResult, fit_model
from nbmilter.classifier.options import FitOptions
from nbmilter.classifier.reference import ReferenceWeights
from nbmilter.classifier.training_set import Example
from nbmilter.storage import Store
from nbmilter.storage.training.label_events import select_effective_event
from nbmilter.storage.training.validation import LabelEventSummary
from nbmilter.training.disputes import find_disputed_reports

# Batch validation compares two fits. Either is the baseline of the next batch, or the final model.
MAX_CACHED_FITS = 2


def select_effective_events(events: Iterable[LabelEventSummary]) -> list[LabelEventSummary]:
    """Return the effective event of each message among `events`, sorted by id."""
    events_by_fingerprint = defaultdict(list)
    for event in events:
        events_by_fingerprint[event.fingerprint].append(event)
    return sorted(map(select_effective_event, events_by_fingerprint.values()))


class Dataset:
    """Loads the samples' features once, on demand, and fits a model to any subset of them."""

    def __init__(self, store: Store, options: FitOptions) -> None:
        self._content = store.samples.content
        self._personal_verdicts = store.personal_verdicts
        self.options = options
        self._features: dict[str, bytes] = {}
        self._cached_fits: dict[tuple[LabelEventSummary, ...], FitResult] = {}  # Oldest use first.

    def load_features(self, events: list[LabelEventSummary]) -> list[LabelEventSummary]:
        """Load the features of `events`, and return the events whose message still exists."""
        for read_features in (self._content.iter_cached_features, self._content.recompute_features):
            fingerprints = dict.fromkeys(event.fingerprint for event in events)
            if missing := [key for key in fingerprints if key not in self._features]:
                self._features.update(read_features(missing, self.options.verifier))
        return [event for event in events if event.fingerprint in self._features]

    def select_training_events(
        self, events: list[LabelEventSummary], reference_weights: ReferenceWeights | None = None
    ) -> list[LabelEventSummary]:
        """Return the events to fit, with their features loaded, given the active `events`."""
        if any(event.mailbox and event.is_spam for event in events):
            events = self.load_features(sorted(events))
            subscription_ids = self._personal_verdicts.list_subscription_event_ids()
            disputed_ids = find_disputed_reports(
                events, subscription_ids, self.build_example, reference_weights
            )
            events = [event for event in events if event.id not in disputed_ids]
        return self.load_features(select_effective_events(events))

    def get_features(self, event: LabelEventSummary) -> Features:
        return self.build_example(event).features

    def build_example(self, event: LabelEventSummary) -> Example:
        features, source = decode_analysis(self._features[event.fingerprint])
        return Example(
            event.fingerprint, features, event.is_spam, event.is_correction, event.is_sent, source
        )

    def fit_events(self, events: list[LabelEventSummary]) -> FitResult:
        """Fit a model to `events`, which `load_features` returned."""
        key = tuple(events)
        if (result := self._cached_fits.pop(key, None)) is None:
            if len(self._cached_fits) == MAX_CACHED_FITS:
                del self._cached_fits[next(iter(self._cached_fits))]
            result = fit_model(list(map(self.build_example, events)), self.options)
        self._cached_fits[key] = result
        return result
