"""The snapshot of recipients' corrections, and the search for the one that a message matches."""

from collections.abc import Mapping
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from nbmilter.classifier.analysis import Analysis
from nbmilter.classifier.near_duplicates import MIN_SIMILARITY, SKETCH_BYTES, compute_sketch
from nbmilter.classifier.resemblance import hash_link_domains, list_sender_names
from nbmilter.classifier.sender import Authentication, authenticate_author, get_list_domain
from nbmilter.config.root import Settings
from nbmilter.mail.parser import ParsedMessage
lazy from nbmilter.storage import Store

MAX_CORRECTIONS_PER_MAILBOX = 1000
# Higher than for spam, because phishing copies the text of wanted mail.
MIN_HAM_SIMILARITY = 0.75
# Unauthenticated mail with this score is not rescued by a correction of better authenticated mail.
MAX_RESCUED_FORGERY_SCORE = 8.0

_CORRECTION_DTYPE = np.dtype(
    [
        ("sender_hash", "i8"),
        ("is_spam", "?"),
        ("authentication", "u1"),
        ("link_domains_hash", "u4"),
        ("has_sketch", "?"),
        ("sketch", "u1", SKETCH_BYTES),
    ]
)


class PersonalMatch(NamedTuple):
    is_spam: bool
    is_same_sender: bool  # Otherwise the message is a near-duplicate.


class PersonalVerdicts(Struct, frozen=True):
    revision: int = 0
    # Records of `_CORRECTION_DTYPE`, newest first. Bytes are smaller than an array object.
    corrections_by_mailbox: Mapping[str, bytes] = frozendict()

    def refresh(self, store: Store, settings: Settings) -> PersonalVerdicts:
        repository = store.personal_verdicts
        revision = repository.get_revision()
        if revision == self.revision:
            return self
        if revision < self.revision:  # A backup was restored.
            return PersonalVerdicts().refresh(store, settings)
        changed = repository.list_changed_mailboxes(self.revision)
        corrections = dict(self.corrections_by_mailbox)
        for mailbox in changed:
            corrections.pop(mailbox, None)
        for mailbox, rows in groupby(
            repository.iter_active_verdicts(changed), attrgetter("mailbox")
        ):
            records = list(map(_build_record, islice(rows, MAX_CORRECTIONS_PER_MAILBOX)))
            corrections[mailbox] = np.array(records, _CORRECTION_DTYPE).tobytes()
        return PersonalVerdicts(revision, corrections)


class CorrectionMatcher:
    """Compares one message with the corrections of any number of mailboxes."""

    def __init__(
        self, message: ParsedMessage, analysis: Analysis, score: float, *, has_good_history: bool
    ) -> None:
        self._analysis = analysis
        self._message = message
        self._score = score
        self._has_good_history = has_good_history
        self._sender_hashes = {
            hash(name) for name in list_sender_names(message, analysis.sender) if name
        }
        self._sketch = compute_sketch(analysis.features)

    def find_match(self, records: bytes) -> PersonalMatch | None:
        """Return the newest of the corrections in `records` that applies to the message."""
        corrections = np.frombuffer(records, _CORRECTION_DTYPE)
        sender_hashes = corrections["sender_hash"].tolist()
        match_counts = [0] * len(corrections)
        if self._sketch is not None:
            match_counts = np.add.reduce(corrections["sketch"] == self._sketch, axis=1).tolist()
        min_match_count = MIN_SIMILARITY * SKETCH_BYTES
        if max(match_counts) < min_match_count and self._sender_hashes.isdisjoint(sender_hashes):
            return None
        for index, match_count in enumerate(match_counts):
            is_same_sender = sender_hashes[index] in self._sender_hashes
            if is_same_sender or match_count >= min_match_count:
                correction = corrections[index]
                similarity = correction["has_sketch"] * match_count / SKETCH_BYTES
                is_spam = bool(correction["is_spam"])
                applies = self._applies_as_spam if is_spam else self._applies_as_ham
                if applies(correction, is_same_sender, similarity):
                    return PersonalMatch(is_spam, is_same_sender)
        return None

    def _applies_as_spam(
        self, correction: np.void, is_same_sender: bool, similarity: float
    ) -> bool:
        """A report of a forgery or an imitation does not count against the genuine sender."""
        if not is_same_sender:
            return similarity >= MIN_SIMILARITY and not self._has_good_history
        was_forged = correction["authentication"] == Authentication.FAILED
        return not was_forged or self._analysis.source.authentication is not Authentication.PASSED

    def _applies_as_ham(self, correction: np.void, is_same_sender: bool, similarity: float) -> bool:
        source, previous = self._analysis.source, Authentication(correction["authentication"])
        if previous is not Authentication.FAILED:
            if source.has_decisive_check:
                return False
            if self._authenticate_sender(correction) is Authentication.FAILED and (
                previous is Authentication.PASSED or self._score >= MAX_RESCUED_FORGERY_SCORE
            ):
                return False
        return is_same_sender or (
            similarity >= MIN_HAM_SIMILARITY
            and int(correction["link_domains_hash"]) == hash_link_domains(self._analysis.sender)
        )

    def _authenticate_sender(self, correction: np.void) -> Authentication:
        """Return the authentication of the list that `correction` names, or else of the author."""
        sender = self._analysis.sender
        source, results = sender.source, sender.results
        if not source.is_discussion_list or correction["sender_hash"] != hash(sender.source_name):
            return authenticate_author(self._message, sender)
        # A list need not send from its List-Id's domain, but one that did so before must.
        is_forged = (
            correction["authentication"] == Authentication.PASSED
            and source.authentication is not Authentication.PASSED
            and results is not None
            and results.spf is not None
            and not results.has_dns_failure_for(get_list_domain(sender))
        )
        return Authentication.FAILED if is_forged else source.authentication


def _build_record(row: Any) -> tuple[object, ...]:
    sketch = np.frombuffer(row.sketch or bytes(SKETCH_BYTES), np.uint8)
    fields = row.is_spam, row.authentication, row.link_domains_hash, bool(row.sketch)
    return hash(row.sender), *fields, sketch
