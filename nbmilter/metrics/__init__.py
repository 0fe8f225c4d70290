"""Prometheus metrics that all of the daemon's processes share."""

from nbmilter.metrics.definitions import (
    CORRESPONDENT_MESSAGES,
    DMARC_RESULTS,
    DNS_LIST_RESULTS,
    DNS_QUERIES,
    ERRORS,
    LATENCY,
    MESSAGES,
    NOT_QUARANTINED,
    OUTGOING_MESSAGES,
    RELAY_UNSAFE,
    RELOAD_FAILED,
    SCORES,
)

__all__ = [
    "CORRESPONDENT_MESSAGES",
    "DMARC_RESULTS",
    "DNS_LIST_RESULTS",
    "DNS_QUERIES",
    "ERRORS",
    "LATENCY",
    "MESSAGES",
    "NOT_QUARANTINED",
    "OUTGOING_MESSAGES",
    "RELAY_UNSAFE",
    "RELOAD_FAILED",
    "SCORES",
]
