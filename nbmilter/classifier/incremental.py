"""Applies corrections to a fitted model, at a cost that depends on the corrections alone.

The calibration, the reference model and the estimated error rates remain those of the fit.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.corrections import MAX_RARE_FREQUENCY, CorrectionFitter
from nbmilter.classifier.counting import ColumnIndex, merge_features
from nbmilter.classifier.evidence import Evidence
from nbmilter.classifier.feature_statistics import FeatureStatistics, StatisticsTable
from nbmilter.classifier.features import FIRST_WORD, Features
from nbmilter.classifier.fitting import WEIGHTED_VOCABULARY_SIZE
from nbmilter.classifier.history import SourceHistory
from nbmilter.classifier.model import Model
from nbmilter.classifier.near_duplicates import compute_sketch
from nbmilter.classifier.options import FitOptions
from nbmilter.classifier.sample_weights import (
    LENGTH_GAIN,
    MIN_SAMPLE_WEIGHT,
    compute_log_ratios,
    compute_prediction_errors,
)
from nbmilter.classifier.training_set import BoolArray, Example, FloatArray, TrainingSet

# A document frequency at which CorrectionFitter adds practically nothing to a feature's counts.
_FROZEN_FREQUENCY = 1e9


def apply_corrections(
    model: Model,
    statistics: FeatureStatistics,
    corrections: Sequence[Example],
    superseded: Sequence[Example],
    options: FitOptions,
) -> Model:
    """Return the weighted `model` with `corrections`, and without its `superseded` samples."""
    if not corrections and not superseded:
        return model
    samples = TrainingSet(corrections, is_balanced=False)
    rows = _count_frequencies(statistics, corrections, superseded)
    features = np.ascontiguousarray(rows["feature"])
    is_in_model = model.vocabulary.contains_features(features)
    # A few corrections cannot be balanced: a DMARC pass would become evidence of their label.
    is_check_result = features < FIRST_WORD
    rows["frequency"][is_check_result] = _FROZEN_FREQUENCY

    fitter = CorrectionFitter(
        samples,
        *_build_columns(rows[is_in_model]),
        model.metadata.calibration,
        _estimate_sample_weights(model, samples),
    )
    max_count = options.vocabulary_size or WEIGHTED_VOCABULARY_SIZE
    is_added: BoolArray = _find_members(features, fitter.find_unknown_features(max_count))
    is_added &= ~is_check_result & (options.word_list is None)
    is_fitted = is_in_model | is_added
    fitter.columns, fitter.counts = _build_columns(rows[is_fitted])
    fitter.reinforce_corrections()
    weights = np.zeros(len(features), np.float32)
    weights[is_fitted] = compute_log_ratios(fitter.counts, fitter.columns.frequencies)[1:]

    size = model.vocabulary_size + int(is_added.sum())
    evicted = _select_evicted(statistics, features, max(0, size - max_count))
    is_updated = is_fitted & ~is_check_result & ~_find_members(features, np.sort(evicted))
    vocabulary = model.vocabulary.update_entries(
        features[is_updated], weights[is_updated] * np.float32(LENGTH_GAIN), evicted
    )
    spam_delta = sum(e.is_spam for e in corrections) - sum(e.is_spam for e in superseded)
    metadata = msgspec.structs.replace(
        model.metadata,
        ham_count=model.ham_count + len(corrections) - len(superseded) - spam_delta,
        spam_count=model.spam_count + spam_delta,
        vocabulary_size=size - len(evicted),
    )
    return Model(metadata, vocabulary, _update_evidence(model.evidence, corrections, superseded))


def _find_members(features: Features, sorted_set: Features) -> BoolArray:
    """Like `np.isin`, which would sort both arrays again."""
    if not len(sorted_set):
        return np.zeros(len(features), np.bool_)
    is_member: BoolArray = (
        sorted_set.take(sorted_set.searchsorted(features), mode="clip") == features
    )
    return is_member


def _count_frequencies(
    statistics: FeatureStatistics, corrections: Sequence[Example], superseded: Sequence[Example]
) -> StatisticsTable:
    """Return the statistics of the samples' features, with the new document frequencies."""
    features = merge_features(example.features for example in (*corrections, *superseded))
    rows = statistics.find_rows(features)
    frequencies = rows["frequency"]
    for example in superseded:
        indices = features.searchsorted(example.features)
        # A sample's part in the counts is significant only for its rare features.
        rare = indices[frequencies[indices] <= MAX_RARE_FREQUENCY]
        rows["counts"][rare, int(example.is_spam)] *= 1 - 1 / frequencies[rare].clip(min=1)
        frequencies[indices] = (frequencies[indices] - 1).clip(min=0)
    if corrections:
        added = np.sort(np.concatenate([example.features for example in corrections]))
        frequencies += np.diff(added.searchsorted(features), append=len(added))
    return rows


def _build_columns(rows: StatisticsTable) -> tuple[ColumnIndex, NDArray[np.float32]]:
    counts = np.zeros((2, len(rows) + 1), np.float32)
    counts[:, 1:] = rows["counts"].T
    return ColumnIndex(np.ascontiguousarray(rows["feature"]), rows["frequency"]), counts


def _estimate_sample_weights(model: Model, samples: TrainingSet) -> FloatArray:
    """Return the weights that `samples` would have as imports."""
    log_odds = np.array([model.score_features(row).log_odds for row in samples.features])
    errors: FloatArray = compute_prediction_errors(np.where(samples.is_spam, log_odds, -log_odds))
    return errors * (errors > MIN_SAMPLE_WEIGHT)


def _select_evicted(statistics: FeatureStatistics, in_use: Features, count: int) -> Features:
    """Return `count` features to remove from the vocabulary, preferring those not `in_use`."""
    candidates = statistics.eviction_order if count else statistics.eviction_order[:0]
    return candidates[np.argsort(_find_members(candidates, in_use), kind="stable")[:count]]


def _update_evidence(
    evidence: Evidence, corrections: Sequence[Example], superseded: Sequence[Example]
) -> Evidence:
    added, removed = (
        SourceHistory.build((e.source, e.is_spam) for e in examples if e.is_spam or not e.is_sent)
        for examples in (corrections, superseded)
    )
    sketches = evidence.spam_sketches
    for sketch in _compute_spam_sketches(superseded):
        matches = np.flatnonzero((sketches == sketch).all(axis=0))
        sketches = np.delete(sketches, matches[:1], axis=1)
    return evidence._replace(
        history=evidence.history.update_counts(added, removed),
        spam_sketches=np.ascontiguousarray(
            np.hstack([sketches, *_compute_spam_sketches(corrections)])
        ),
    )


def _compute_spam_sketches(examples: Sequence[Example]) -> list[NDArray[np.uint8]]:
    """Return the sketch of each spam among `examples`, as a column."""
    sketches = (compute_sketch(example.features) for example in examples if example.is_spam)
    return [sketch[:, None] for sketch in sketches if sketch is not None]
