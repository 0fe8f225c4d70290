"""Metrics of the training samples and the model, computed on each scrape."""

import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.storage.model_file import ReloadableModel
from nbmilter.storage.monitor import StoreMonitor
from nbmilter.storage.training.label_events import LABELS
from nbmilter.training.job_errors import REFIT_JOB, read_job_errors
from nbmilter.training.status import get_model_mtime


class TrainingCollector(Collector):
    def __init__(self, settings: ReloadableSettings, monitor: StoreMonitor) -> None:
        self._settings = settings
        self._monitor = monitor
        self._model = ReloadableModel(settings.current.model_path)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_model_metrics()
        yield from self._collect_sample_metrics()

    def _collect_sample_metrics(self) -> Iterator[Metric]:
        if (store_totals := self._monitor.read_totals()) is None:
            return
        totals = store_totals.training
        samples = GaugeMetricFamily(
            "nbmilter_lessons", "Training samples that the model is fitted to.", labels=["label"]
        )
        corrections = CounterMetricFamily(
            "nbmilter_corrections",
            "Messages submitted as corrections, by the corrected label.",
            labels=["label"],
        )
        for label in LABELS:
            samples.add_metric([label], totals[f"accepted {label}"])
            corrections.add_metric([label], totals[f"corrections {label}"])
        yield samples
        yield corrections
        yield _build_gauge(
            "lessons_waiting",
            "Training samples that failed batch validation and await the administrator's decision.",
            sum(totals[f"waiting {label}"] for label in LABELS),
        )

    def _collect_model_metrics(self) -> Iterator[Metric]:
        settings, model = self._settings.current, self._model.get_model()
        job_errors = read_job_errors(settings)
        yield _build_gauge("model_ready", "1 if there is a model that scores mail.", model.is_ready)
        yield _build_gauge(
            "model_vocabulary_size", "Number of features in the model.", model.vocabulary_size
        )
        if mtime := get_model_mtime(settings):
            yield _build_gauge(
                "model_age_seconds",
                "Seconds since the model file was last written.",
                max(0, time.time() - mtime),
            )
        if quality := model.quality:
            yield _build_gauge(
                "model_ham_flagged_ratio",
                "The model's cross-validated false positive rate at score 5.0.",
                quality.false_positive_rate,
            )
            yield _build_gauge(
                "model_spam_missed_ratio",
                "The model's cross-validated false negative rate at score 5.0.",
                quality.false_negative_rate,
            )
        yield _build_gauge(
            "refit_failing", "1 if the last refit of the model failed.", REFIT_JOB in job_errors
        )
        yield _build_gauge(
            "learning_problems",
            "Number of failing training jobs. `nbmilter status` lists them.",
            len(job_errors),
        )


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"nbmilter_{name}", description, value=float(value))
