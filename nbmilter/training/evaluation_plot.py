"""The figure that `nbmilter evaluate --plot` writes."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from nbmilter.classifier.training_set import FloatArray
from nbmilter.config.policy import Thresholds
from nbmilter.training.evaluation import Replay

_HAM_COLOR, _SPAM_COLOR, _THRESHOLD_COLOR = "#0072b2", "#d55e00", "#444444"


def save_plot(replay: Replay, thresholds: Thresholds, path: Path) -> None:
    figure = Figure(figsize=(11, 4.4), dpi=120, layout="constrained")
    ham_scores, spam_scores = replay.scores[~replay.is_spam], replay.scores[replay.is_spam]
    configured = {"spam": thresholds.spam, "quarantine": thresholds.quarantine}
    enabled = {name: value for name, value in configured.items() if value is not None}
    _draw_histograms(figure.add_subplot(1, 2, 1), ham_scores, spam_scores, enabled)
    _draw_error_tradeoff(figure.add_subplot(1, 2, 2), ham_scores, spam_scores, enabled)
    figure.savefig(path)


def _draw_histograms(
    axes: Axes, ham_scores: FloatArray, spam_scores: FloatArray, thresholds: dict[str, float]
) -> None:
    bin_edges = (np.arange(22) / 2 - 0.01).tolist()
    for label, scores, color in (
        ("ham", ham_scores, _HAM_COLOR),
        ("spam", spam_scores, _SPAM_COLOR),
    ):
        axes.hist(
            scores, bin_edges, log=True, alpha=0.6, color=color, label=f"{len(scores):,} {label}"
        )
    for name, threshold in thresholds.items():
        axes.axvline(threshold, color=_THRESHOLD_COLOR, linestyle="--", linewidth=1)
        axes.text(threshold, 0.98, f" {name}", transform=axes.get_xaxis_transform(), va="top")
    axes.set(title="Scores", xlabel="Score", ylabel="Messages")
    axes.legend(loc="upper left", bbox_to_anchor=(0.08, 1))


def _draw_error_tradeoff(
    axes: Axes, ham_scores: FloatArray, spam_scores: FloatArray, thresholds: dict[str, float]
) -> None:
    def compute_error_percentages(threshold: float) -> tuple[float, float]:
        return (
            100 * float((ham_scores >= threshold).mean()),
            100 * float((spam_scores < threshold).mean()),
        )

    points = [compute_error_percentages(tenths / 10) for tenths in range(101)]
    axes.plot(*zip(*points, strict=True), color=_SPAM_COLOR)
    for name, threshold in thresholds.items():
        point = compute_error_percentages(threshold)
        axes.plot(*point, "o", color=_THRESHOLD_COLOR, clip_on=False)
        axes.annotate(f"{name} {threshold}", point, (8, -3), textcoords="offset points")
    # Logarithmic, but linear near zero, so that a rate of 0 can be drawn.
    axes.set_xscale("symlog", linthresh=0.01)
    axes.set_yscale("symlog", linthresh=0.1)
    axes.xaxis.set_major_formatter("{x:g}%")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set(
        title="Errors at each threshold", xlabel="False positive rate", ylabel="False negative rate"
    )
    axes.set(xlim=(0, 100), ylim=(0, 100))
    axes.grid(alpha=0.3)
