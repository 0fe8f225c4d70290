"""Submits replies as ham samples. Each submission causes a refit, so they are few and batched."""

import threading
import time

from nbmilter import metrics
from nbmilter.mail.correspondence import is_automatic
from nbmilter.mail.parser import ParsedMessage
from nbmilter.mail.signed_results import SIGNED_RESULTS_HEADER, sign_results
from nbmilter.storage import Store
from nbmilter.storage.results_key import read_results_key
from nbmilter.storage.training.sample_content import TrainingSample

SOURCE = "reply"
SUBMITTER = "replies"  # One name for all users, so that batch validation sees them together.
# A worker submits once per window. Windows are aligned, so busy workers cause one refit together.
WINDOW_SECONDS = 1800
MAX_SAMPLES_PER_WINDOW = 25
NEW_SITE_HAM_COUNT = 2000
MAX_DAILY_SAMPLES_NEW_SITE = 200
MAX_DAILY_SAMPLES = 10  # Replies are one kind of ham, and must not displace the others.
_DAY_SECONDS = 86_400


class ReplySampler:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._replies_by_author: dict[str, ParsedMessage] = {}
        self._submitted_window: float | None = None

    def add_reply(self, message: ParsedMessage, sender: str) -> None:
        """Keep the first reply of each author in a window. `sender` is the envelope sender."""
        if not is_automatic(message, sender):
            with self._lock:
                if len(self._replies_by_author) < MAX_SAMPLES_PER_WINDOW:
                    self._replies_by_author.setdefault(message.sender_address.lower(), message)

    def submit_due_samples(self) -> None:
        """Blocks, and may raise StoreError. The replies are then discarded."""
        window = time.time() // WINDOW_SECONDS
        if not self._replies_by_author or window == self._submitted_window:
            return
        with self._lock:
            replies, self._replies_by_author = list(self._replies_by_author.values()), {}
        self._submitted_window = window
        key = read_results_key(self._store.key_values)
        samples = (_build_sample(each, key) for each in replies[: self._compute_remaining_quota()])
        outcomes = self._store.samples.submit_samples(samples, source=SOURCE)
        metrics.CORRESPONDENT_MESSAGES.add("learned", outcomes["learned"])

    def _compute_remaining_quota(self) -> int:
        samples = self._store.samples
        is_new_site = samples.count_samples()["ham"] < NEW_SITE_HAM_COUNT
        limit = MAX_DAILY_SAMPLES_NEW_SITE if is_new_site else MAX_DAILY_SAMPLES
        since = time.time() - _DAY_SECONDS
        return limit - len(samples.list_events(source=SOURCE, since=since, limit=limit))


def _build_sample(reply: ParsedMessage, results_key: bytes) -> TrainingSample:
    """The sample has the check results of `reply` in a signed header, as the delivered copy has."""
    sample = TrainingSample.from_content(
        reply.source, "ham", SUBMITTER, is_correction=False, check_results=reply.check_results
    )
    if reply.check_results is None or not results_key:
        return sample
    value = sign_results(reply.check_results, sample.message, results_key)
    content = f"{SIGNED_RESULTS_HEADER}: {value}\r\n".encode() + sample.content
    return TrainingSample.from_content(content, "ham", SUBMITTER, is_correction=False)
