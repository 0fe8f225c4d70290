"""Sample weights: each is the prediction error of a model that has not yet seen the sample.

This is discriminative frequency estimation. One epoch depends on the order of its samples, so
several are averaged. Each uses only some of the folds, which also provides the cross-validation.
"""

from itertools import combinations, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.training_set import (
    FOLD_COUNT,
    BoolArray,
    FloatArray,
    IndexArray,
    TrainingSet,
)

LENGTH_EXPONENT = 0.6
LENGTH_GAIN = 1.75
SMOOTHING = 0.01
RARITY_SMOOTHING = 0.3
EPOCH_SMOOTHING = 0.1
FOLDS_PER_EPOCH = 2
MIN_SAMPLE_WEIGHT = 0.01
MAX_RARE_CORRECTION_FRACTION = 0.02

# Epochs count in a hash table that ignores collisions, which only perturb a sample weight.
_TABLE_BITS = 22
# A step takes the samples whose draws lie between two bounds, so adding a sample moves no other
# sample to another step. Each step grows the number of processed samples by about 4%.
_STEP_BOUNDS = 1.04 ** np.arange(-400.0, 1.0)


def compute_sample_weights(samples: TrainingSet) -> tuple[FloatArray, FloatArray]:
    """Return a row of sample weights for each cross-validation model, then one for the full model.

    The second array has the weights that the excluded corrections would have in the full model.
    """
    totals = np.zeros((FOLD_COUNT + 1, len(samples)))
    epoch_counts = np.zeros_like(totals)
    counts = np.empty((1 << _TABLE_BITS, 2), np.float32)
    is_trained = _select_trained_samples(samples)
    for epoch, folds in enumerate(combinations(range(FOLD_COUNT), FOLDS_PER_EPOCH)):
        is_in_epoch = np.isin(samples.folds, folds)
        models = [model for model in range(FOLD_COUNT + 1) if model not in folds]
        counts.fill(EPOCH_SMOOTHING)
        totals[models] += _run_epoch(
            samples, np.flatnonzero(is_in_epoch), is_trained, epoch + 2, counts
        )
        epoch_counts[models] += is_in_epoch
    totals /= epoch_counts.clip(min=1)
    return totals * is_trained, totals[-1] * ~is_trained


def _select_trained_samples(samples: TrainingSet) -> BoolArray:
    """Exclude corrections from the epochs while they are rare: CorrectionFitter handles them.

    A hard sample in an epoch perturbs every later sample weight, and so the scores of other mail.
    """
    is_trained = np.ones(len(samples), np.bool_)
    for label in (samples.is_spam, ~samples.is_spam):
        corrections = label & samples.is_correction
        if corrections.sum() <= MAX_RARE_CORRECTION_FRACTION * label.sum():
            is_trained &= ~corrections
    return is_trained


def compute_length_scales(samples: TrainingSet) -> FloatArray:
    scales: FloatArray = LENGTH_GAIN * samples.lengths.clip(min=1) ** -LENGTH_EXPONENT
    return scales


def compute_smoothing[Float: np.floating](frequencies: NDArray[Float]) -> NDArray[Float]:
    """Rare features are smoothed more, or one sample would determine a whole language's label."""
    smoothing: NDArray[Any] = SMOOTHING + RARITY_SMOOTHING / frequencies.clip(min=1)
    return smoothing


def compute_log_ratios(
    counts: NDArray[np.floating], frequencies: FloatArray
) -> NDArray[np.float32]:
    """Return feature weights, from `counts[label, feature]` and the document `frequencies`."""
    smoothing = compute_smoothing(frequencies)
    return np.asarray(np.log((counts[1] + smoothing) / (counts[0] + smoothing)), np.float32)


def compute_prediction_errors(margins: FloatArray) -> FloatArray:
    """Return the probability of the wrong label, given the log odds of the right one."""
    return 0.5 - 0.5 * np.tanh(margins / 2)


def _run_epoch(
    samples: TrainingSet,
    indices: IndexArray,
    is_trained: BoolArray,
    epoch: int,
    counts: NDArray[np.float32],
) -> FloatArray:
    draws = samples.draw_uniform(epoch)[indices]
    order = np.argsort(draws, kind="stable")
    indices = indices[order]
    boundaries = np.unique(np.concatenate([[0], draws[order].searchsorted(_STEP_BOUNDS)]))
    signed_scales = np.where(samples.is_spam, 1, -1) * compute_length_scales(samples)
    sample_weights = np.zeros(len(samples))
    cells = counts.reshape(-1)
    for start, end in pairwise(boundaries.tolist()):
        step = indices[start:end]
        for batch in samples.iterate_batches(step):
            rows = (batch.features & np.uint32(len(counts) - 1)).astype(np.intp)
            batch_counts = counts.take(rows, axis=0)
            margins = (
                batch.sum_by_sample(np.log(batch_counts[:, 1] / batch_counts[:, 0]))
                * signed_scales[batch.sample_indices]
            )
            errors = compute_prediction_errors(margins)
            is_counted = errors > MIN_SAMPLE_WEIGHT
            sample_weights[batch.sample_indices] = errors * is_counted
            is_counted &= is_trained[batch.sample_indices]
            sizes = batch.sizes[is_counted]
            labels = samples.is_spam[batch.sample_indices[is_counted]].repeat(sizes)
            rows = rows[is_counted.repeat(batch.sizes)]
            np.add.at(cells, 2 * rows + labels, errors[is_counted].astype(np.float32).repeat(sizes))
    return sample_weights
