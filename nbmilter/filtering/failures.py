"""The reply that a sender gets for each error that ends a transaction."""

import logging

from nbmilter import metrics
from nbmilter.delivery.smtp_client import UpstreamError
from nbmilter.protocol import smtp_replies as replies
from nbmilter.protocol.smtp_replies import Reply
from nbmilter.storage.database import StoreError

log = logging.getLogger(__name__)


class TransactionAbortedError(Exception):
    """The sender must get `reply`, which is not a 2xx."""

    def __init__(self, reply: Reply, reason: str = "") -> None:
        super().__init__(reason or f"the message got {reply}")
        self.reply = reply


def report_failure(error: Exception) -> tuple[Reply, str]:
    """Count `error` in the metrics, and return the sender's reply and the journal's reason."""
    match error:
        case TransactionAbortedError():
            return error.reply, str(error)
        case UpstreamError():
            metrics.ERRORS.add("upstream")
            return replies.UPSTREAM_ERROR, str(error)
        case StoreError() | OSError():
            metrics.ERRORS.add("storage")
            return replies.STORAGE_ERROR, f"storage failed: {error}"
        case _:
            metrics.ERRORS.add("internal")
            log.error("deferred a message after an internal error", exc_info=error)
            return replies.LOCAL_ERROR, "internal error"
