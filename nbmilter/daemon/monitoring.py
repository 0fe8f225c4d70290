"""The data behind /metrics and /healthz."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from nbmilter import __version__, metrics
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.daemon.scheduler import JOB_FAILING
from nbmilter.metrics.exposition import SharedMetricsCollector
from nbmilter.servers.smtp.tls import load_certificate
from nbmilter.storage.monitor import StoreMonitor
from nbmilter.training.metrics import TrainingCollector


def create_collectors(
    reloadable_settings: ReloadableSettings, monitor: StoreMonitor
) -> list[Collector]:
    collectors = [
        SharedMetricsCollector(),
        _SiteCollector(reloadable_settings, monitor),
        TrainingCollector(reloadable_settings, monitor),
        JOB_FAILING,
    ]
    proxy = reloadable_settings.current.effective_proxy
    if proxy and proxy.tls_certificate:
        collectors.append(load_certificate(proxy.tls_certificate, proxy.tls_key))
    return collectors


def get_health_errors(monitor: StoreMonitor) -> list[str]:
    """Return why mail is being deferred, without details, because /healthz is unauthenticated."""
    errors = []
    if not monitor.is_available():
        errors.append("the store is not available")
    if metrics.RELAY_UNSAFE.is_set():
        errors.append("taking no mail, because the probe of Postfix fails")
    return errors


class _SiteCollector(Collector):
    """Reports the version, the mode, store availability and quarantine usage."""

    def __init__(self, reloadable_settings: ReloadableSettings, monitor: StoreMonitor) -> None:
        self._settings = reloadable_settings
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        settings, totals = self._settings.current, self._monitor.read_totals()
        yield InfoMetricFamily(
            "nbmilter",
            "Always 1. The labels give nbmilter's `version` and the value of its `mode` setting.",
            {"version": __version__, "mode": settings.mode},
        )
        yield GaugeMetricFamily(
            "nbmilter_store_up",
            "1 if the database answers queries and accepts writes within 3 s.",
            totals is not None and self._monitor.is_available(),
        )
        yield GaugeMetricFamily(
            "nbmilter_quarantine_limit_bytes",
            "Maximum size of the quarantine in bytes, from the setting `quarantine.max_size`.",
            settings.quarantine.max_size,
        )
        if totals:
            yield GaugeMetricFamily(
                "nbmilter_quarantine_messages",
                "Number of messages in the quarantine.",
                totals.quarantine_messages,
            )
            yield GaugeMetricFamily(
                "nbmilter_quarantine_bytes",
                "Size of the quarantine in bytes, including recipient rows and indexes.",
                totals.quarantine_bytes,
            )
