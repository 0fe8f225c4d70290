"""The metrics that workers and the supervisor update. docs/metrics.md shows the descriptions."""

from nbmilter.enums import LISTENER_ACTIONS
from nbmilter.metrics.instruments import Heartbeat, SharedCounter, SharedFlag, SharedHistogram
from nbmilter.metrics.shared_memory import SharedTable

SHARED_TABLE = SharedTable()

MESSAGES = SharedCounter(
    SHARED_TABLE,
    "nbmilter_messages",
    "Messages processed, by action. `deferred` is any 4xx reply, `rejected` a 5xx reply for spam, "
    "and `refused` any other 5xx reply. A message that is quarantined for some recipients and "
    "delivered to others counts under both actions.",
    "action",
    tuple(action.value for action in LISTENER_ACTIONS),
)
ERRORS = SharedCounter(
    SHARED_TABLE,
    "nbmilter_errors",
    "Errors while processing mail, by the component that failed. `worker` counts child processes "
    "that crashed or hung. The log has the details.",
    "kind",
    (
        "upstream",
        "storage",
        "scoring",
        "protocol",
        "journal",
        "correspondents",
        "snapshot",
        "internal",
        "worker",
    ),
)
NOT_QUARANTINED = SharedCounter(
    SHARED_TABLE,
    "nbmilter_not_held",
    "Messages that reached the quarantine threshold but were delivered flagged, because the "
    "quarantine was full, the model has too few ham samples, or DNS failed for an allowed "
    "sender.",
    "reason",
    ("quarantine_full", "few_lessons", "dns_failure"),
)
OUTGOING_MESSAGES = SharedCounter(
    SHARED_TABLE,
    "nbmilter_outgoing_messages",
    "Outgoing messages whose correspondents were `recorded`, that were `skipped` as automatic or "
    "forwarded, or that were `dropped` in a long database outage.",
    "outcome",
    ("recorded", "skipped", "dropped"),
)
CORRESPONDENT_MESSAGES = SharedCounter(
    SHARED_TABLE,
    "nbmilter_correspondent_messages",
    "Inbound messages that were recognized as a `reply` or as from a `correspondent`, and replies "
    "that were `learned` as ham samples.",
    "kind",
    ("reply", "correspondent", "learned"),
)
DNS_QUERIES = SharedCounter(
    SHARED_TABLE,
    "nbmilter_dns_queries",
    "DNS queries of the sender checks that were not answered from the cache, by result. `failure` "
    "is a timeout or a server error.",
    "result",
    ("ok", "nxdomain", "failure"),
)
DMARC_RESULTS = SharedCounter(
    SHARED_TABLE,
    "nbmilter_dmarc_results",
    "Messages whose sender was checked, by DMARC result.",
    "result",
    ("pass", "fail", "none", "temperror", "permerror"),
)
DNS_LIST_RESULTS = SharedCounter(
    SHARED_TABLE,
    "nbmilter_dns_list_results",
    "Listings in DNS lists (`block` and `allow`), and look-ups that were ignored, by cause.",
    "result",
    ("block", "allow", "temperror", "refused", "invalid_answer", "self_test_failed"),
)
SCORES = SharedHistogram(
    SHARED_TABLE,
    "nbmilter_score",
    "Spam scores of classified messages, from 0.0 to 10.0. Bucket bounds are 0.9, 1.9, up to 9.9.",
    [point + 0.9 for point in range(10)],
)
LATENCY = SharedHistogram(
    SHARED_TABLE,
    "nbmilter_message_seconds",
    "Seconds from the end of a message's content to nbmilter's reply, including the time to "
    "forward it to Postfix or write it to the quarantine.",
    (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1.0, 5.0, 30.0),
)
RELAY_UNSAFE = SharedFlag(
    SHARED_TABLE,
    "nbmilter_relay_unsafe",
    "1 while the front proxy defers all mail because its open-relay probe of Postfix fails.",
)
RELOAD_FAILED = SharedFlag(
    SHARED_TABLE,
    "nbmilter_reload_failed",
    "1 if the last reload found the settings file invalid, so the previous settings still apply.",
)
HEARTBEAT = Heartbeat(SHARED_TABLE)

EXPORTED_METRICS = (
    MESSAGES,
    ERRORS,
    NOT_QUARANTINED,
    DNS_QUERIES,
    DMARC_RESULTS,
    DNS_LIST_RESULTS,
    OUTGOING_MESSAGES,
    CORRESPONDENT_MESSAGES,
    SCORES,
    LATENCY,
    RELAY_UNSAFE,
    RELOAD_FAILED,
)

SHARED_TABLE.allocate_rows(1)  # The supervisor allocates more before it forks.
