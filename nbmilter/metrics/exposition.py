"""Rendering of metrics in the Prometheus text format."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from nbmilter.metrics.definitions import EXPORTED_METRICS


class SharedMetricsCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        for metric in EXPORTED_METRICS:
            yield metric.collect()


def render_metrics(collectors: Iterable[Collector]) -> bytes:
    registry = CollectorRegistry(auto_describe=False)
    for collector in collectors:
        registry.register(collector)
    return generate_latest(registry)
