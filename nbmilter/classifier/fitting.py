"""Fitting a calibrated model to training samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.calibration import fit_calibration
from nbmilter.classifier.corrections import CorrectionFitter, compute_selection_scores
from nbmilter.classifier.counting import ColumnIndex, count_features, select_features, sum_weights
from nbmilter.classifier.evaluation import compute_one_minus_auc
from nbmilter.classifier.evidence_fitting import EvidenceFitter
from nbmilter.classifier.feature_statistics import FeatureStatistics, StatisticsCollector
from nbmilter.classifier.features import FIRST_PHRASE, FIRST_WORD, Features, extract_word_features
from nbmilter.classifier.model import Calibration, KindCoverage, Model, ModelMetadata, Quality
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL, FitOptions
from nbmilter.classifier.sample_weights import (
    LENGTH_EXPONENT,
    LENGTH_GAIN,
    compute_length_scales,
    compute_log_ratios,
    compute_sample_weights,
)
from nbmilter.classifier.training_set import FOLD_COUNT, Example, FloatArray, TrainingSet

WEIGHTED_VOCABULARY_SIZE = 400_000
BERNOULLI_VOCABULARY_SIZE = 10_000
WEIGHTED_PRIOR_STD = 4.0


@dataclass(frozen=True, slots=True)
class FitResult:
    """A model, and each example's result under the model that was fitted without its fold."""

    model: Model
    held_out_log_odds: FloatArray
    held_out_scores: FloatArray
    statistics: FeatureStatistics | None  # Of a weighted model, for `apply_corrections`.


class _Estimate(NamedTuple):
    columns: ColumnIndex
    weights: NDArray[np.float32]
    bias: float
    length_exponent: float
    held_out: FloatArray
    calibration: Calibration
    statistics: FeatureStatistics | None = None


def fit_model(examples: Sequence[Example], options: FitOptions) -> FitResult:
    """Fit a model. The result depends on the set of examples, and not on their order."""
    samples = TrainingSet(examples)
    estimate = (_fit_weighted if options.kind == "weighted" else _fit_bernoulli)(samples, options)
    held_out, is_spam = estimate.held_out, samples.is_spam
    spam_count, ham_count = int(is_spam.sum()), int((~is_spam).sum())
    scores = np.zeros(len(samples))
    quality = evidence = None
    coverage: tuple[KindCoverage, ...] = ()
    if min(ham_count, spam_count) >= MIN_SAMPLES_PER_LABEL:
        scores[:] = [estimate.calibration.compute_score(log_odds) for log_odds in held_out.tolist()]
        evidence_fitter = EvidenceFitter(samples)
        evidence = evidence_fitter.fit_evidence()
        coverage = evidence_fitter.measure_coverage(scores)
        known, new = evidence_fitter.count_errors(scores, coverage)
        quality = Quality(
            one_minus_auc=compute_one_minus_auc(held_out[~is_spam], held_out[is_spam]).value,
            false_positive_rate=(known.false_positives + new.false_positives)
            / max(1, known.ham + new.ham),
            false_negative_rate=(known.false_negatives + new.false_negatives)
            / (known.spam + new.spam),
            known_senders=known,
            new_senders=new,
        )
    metadata = ModelMetadata(
        kind=options.kind,
        ham_count=ham_count,
        spam_count=spam_count,
        vocabulary_size=len(estimate.columns.features),
        verifier=options.verifier,
        bias=estimate.bias,
        length_exponent=estimate.length_exponent,
        calibration=estimate.calibration,
        quality=quality,
        coverage=coverage,
    )
    model = Model(metadata, estimate.columns.build_vocabulary(estimate.weights), evidence)
    input_order = np.argsort(samples.order)
    return FitResult(model, held_out[input_order], scores[input_order], estimate.statistics)


def _fit_weighted(samples: TrainingSet, options: FitOptions) -> _Estimate:
    sample_weights, excluded_weights = compute_sample_weights(samples)
    collector = StatisticsCollector()
    listed_features = (
        None if options.word_list is None else extract_word_features(options.word_list)
    )

    def score_features(
        features: Features, frequencies: FloatArray, counts: FloatArray
    ) -> FloatArray:
        collector.add_features(features, frequencies, counts)
        return (
            compute_selection_scores(counts, frequencies)
            if listed_features is None
            else frequencies * np.isin(features, listed_features)
        )

    max_count = options.vocabulary_size or WEIGHTED_VOCABULARY_SIZE
    columns = ColumnIndex(*select_features(samples, sample_weights[-1], score_features, max_count))
    *fold_counts, counts = count_features(samples, columns, sample_weights)
    # A held-out sample must not count toward the document frequency of its own features.
    fold_weights = [compute_log_ratios(fold, columns.frequencies - 1) for fold in fold_counts]
    held_out = _sum_held_out_weights(samples, columns, fold_weights)
    held_out *= compute_length_scales(samples)
    calibration = fit_calibration(samples, held_out, WEIGHTED_PRIOR_STD)
    correction_fitter = CorrectionFitter(samples, columns, counts, calibration, excluded_weights)
    if listed_features is None:
        correction_fitter.extend_vocabulary(sample_weights[-1], max_count)
    correction_fitter.reinforce_corrections()
    columns, counts = correction_fitter.columns, correction_fitter.counts
    weights = compute_log_ratios(counts, columns.frequencies) * np.float32(LENGTH_GAIN)
    eviction_order = correction_fitter.rank_evictable_features(max_count)
    statistics = collector.build_statistics(columns, counts, eviction_order)
    return _Estimate(columns, weights, 0.0, LENGTH_EXPONENT, held_out, calibration, statistics)


def _fit_bernoulli(samples: TrainingSet, options: FitOptions) -> _Estimate:
    is_member = samples.folds != np.arange(FOLD_COUNT + 1)[:, None]
    sample_weights = is_member.astype(np.float64)
    listed_features = (
        None if options.word_list is None else extract_word_features(options.word_list)
    )

    def score_features(
        features: Features, frequencies: FloatArray, counts: FloatArray
    ) -> FloatArray:
        return frequencies * (
            (features >= FIRST_WORD) & (features < FIRST_PHRASE)
            if listed_features is None
            else np.isin(features, listed_features)
        )

    if listed_features is not None and len(listed_features) <= (
        options.vocabulary_size or len(listed_features)
    ):
        # A listed word that no sample has still counts, by its absence.
        columns = ColumnIndex(listed_features)
    else:
        max_count = options.vocabulary_size or BERNOULLI_VOCABULARY_SIZE
        columns = ColumnIndex(
            *select_features(samples, sample_weights[-1], score_features, max_count)
        )
    denominator = 2 if options.laplace_denominator == 2 else max(2, len(columns.features))

    weights, biases = [], []
    for counts, members in zip(
        count_features(samples, columns, sample_weights), is_member, strict=True
    ):
        label_counts = np.bincount(samples.is_spam[members], minlength=2)
        present = (counts[:, 1:].astype(np.float64) + 1) / (label_counts[:, None] + denominator)
        odds = np.log(present) - np.log1p(-present)
        weights.append(np.concatenate([[0], odds[1] - odds[0]]).astype(np.float32))
        all_absent = np.log(label_counts.clip(min=1)) + np.log1p(-present).sum(axis=1)
        biases.append(float(all_absent[1] - all_absent[0]))
    held_out = _sum_held_out_weights(samples, columns, weights[:FOLD_COUNT]) + np.take(
        biases, samples.folds
    )
    # These log odds have no natural scale: they grow with the messages' length.
    ham = held_out[~samples.is_spam]
    calibration = fit_calibration(samples, held_out, max(1.0, ham.std() if len(ham) else 0.0))
    return _Estimate(columns, weights[-1], biases[-1], 0.0, held_out, calibration)


def _sum_held_out_weights(
    samples: TrainingSet, columns: ColumnIndex, fold_weights: Sequence[NDArray[np.float32]]
) -> FloatArray:
    sums = np.zeros(len(samples))
    for fold, weights in enumerate(fold_weights):
        sums += sum_weights(samples, np.flatnonzero(samples.folds == fold), columns, weights)
    return sums
