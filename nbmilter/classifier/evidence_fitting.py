"""Fitting and cross-validating the sender history, the reference model and the spam sketches."""

import math
from collections import defaultdict

import numpy as np

from nbmilter.classifier.evidence import Evidence, apply_adjustments
from nbmilter.classifier.history import SourceHistory
from nbmilter.classifier.model import SPAM_SCORE, ErrorCounts, KindCoverage
from nbmilter.classifier.near_duplicates import SKETCH_BYTES, compute_sketch
from nbmilter.classifier.reference import count_buckets, fit_reference_weights
from nbmilter.classifier.sender import MailKind
from nbmilter.classifier.training_set import (
    FOLD_COUNT,
    BoolArray,
    FloatArray,
    IndexArray,
    TrainingSet,
)

MAX_REFERENCE_SAMPLES = 3000  # Of each label.
MAX_SKETCHES = 20_000
MAX_VALIDATED_SPAM = 2000
_SUBSAMPLE_STEP = 100  # A step of the samples' random draws that fitting does not use.


class EvidenceFitter:
    def __init__(self, samples: TrainingSet) -> None:
        self._samples = samples
        # Corrections first, so that no subsample lacks them.
        priorities = samples.draw_uniform(_SUBSAMPLE_STEP) - samples.is_correction
        self._order = np.argsort(priorities, kind="stable")
        self._fold_counts = [
            [
                count_buckets(
                    [samples.features[i] for i in indices[samples.folds[indices] == fold]]
                )
                for fold in range(FOLD_COUNT)
            ]
            for indices in (
                self._select_samples(is_label, MAX_REFERENCE_SAMPLES)
                for is_label in (~samples.is_spam, samples.is_spam)
            )
        ]
        sketches = {
            index: sketch
            for index in self._select_samples(samples.is_spam, MAX_SKETCHES).tolist()
            if (sketch := compute_sketch(samples.features[index])) is not None
        }
        self._sketch_folds = samples.folds[list(sketches)]
        self._sketches = np.array(list(sketches.values()), np.uint8).reshape(-1, SKETCH_BYTES)
        self.is_known = self._find_known_sources()

    def fit_evidence(self, excluded_fold: int = -1) -> Evidence:
        samples = self._samples
        indices = np.flatnonzero((samples.folds != excluded_fold) & ~samples.is_sent).tolist()
        ham_counts, spam_counts = (
            np.sum([row for fold, row in enumerate(rows) if fold != excluded_fold], axis=0)
            for rows in self._fold_counts
        )
        labels = samples.is_spam.tolist()
        return Evidence(
            SourceHistory.build((samples.sources[index], labels[index]) for index in indices),
            fit_reference_weights(ham_counts, spam_counts),
            np.ascontiguousarray(self._sketches[self._sketch_folds != excluded_fold].T),
        )

    def measure_coverage(self, held_out_scores: FloatArray) -> tuple[KindCoverage, ...]:
        """For each MailKind, count the new senders of ham, and those that the model flags."""
        samples = self._samples
        outcomes: list[defaultdict[int, list[bool]]] = [defaultdict(list) for _ in MailKind]
        for index in np.flatnonzero(~(samples.is_spam | samples.is_sent | self.is_known)).tolist():
            source = samples.sources[index]
            outcomes[source.kind][source.key].append(held_out_scores[index] >= SPAM_SCORE)
        return tuple(
            KindCoverage(len(rows), math.fsum(sum(row) / len(row) for row in rows.values()))
            for rows in outcomes
        )

    def count_errors(
        self, held_out_scores: FloatArray, coverage: tuple[KindCoverage, ...]
    ) -> tuple[ErrorCounts, ErrorCounts]:
        """Return the errors for known and for new senders, after the adjustments of each fold."""
        samples = self._samples
        is_counted = ~(samples.is_spam | samples.is_sent)
        is_counted[self._select_samples(samples.is_spam, MAX_VALIDATED_SPAM)] = True
        scores = held_out_scores.copy()
        for fold in range(FOLD_COUNT):
            evidence = self.fit_evidence(fold)
            for index in np.flatnonzero(is_counted & (samples.folds == fold)).tolist():
                source = samples.sources[index]
                trust = coverage[source.kind].trust
                adjustments = evidence.adjust_score(
                    float(scores[index]), samples.features[index], source, trust
                )
                scores[index] = apply_adjustments(float(scores[index]), adjustments)
        is_flagged = scores >= SPAM_SCORE
        known, new = (
            ErrorCounts.tally(samples.is_spam[is_selected], is_flagged[is_selected])
            for is_selected in (is_counted & self.is_known, is_counted & ~self.is_known)
        )
        return known, new

    def _select_samples(self, is_eligible: BoolArray, max_count: int) -> IndexArray:
        return self._order[is_eligible[self._order]][:max_count]

    def _find_known_sources(self) -> BoolArray:
        """Return whether each sample's source has received ham in another fold."""
        samples = self._samples
        keys, folds = [source.key for source in samples.sources], samples.folds.tolist()
        fold_masks: defaultdict[int, int] = defaultdict(int)
        for index in np.flatnonzero(~(samples.is_spam | samples.is_sent)).tolist():
            fold_masks[keys[index]] |= 1 << folds[index]
        return np.array(
            [fold_masks[key] & ~(1 << fold) for key, fold in zip(keys, folds, strict=True)],
            np.bool_,
        )
