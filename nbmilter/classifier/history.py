"""How many ham and spam samples each source has sent."""

from collections.abc import Iterable
from enum import Enum, auto
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.sender import Authentication, Source

HISTORY_DTYPE = np.dtype([("key", "<u8"), ("counts", "<u4", 3)])
# One report may be one recipient's taste.
MIN_SPAM_FOR_BAD_HISTORY = 2

_HAM, _PROVEN_SPAM, _SPAM = range(3)


class Reputation(Enum):
    UNKNOWN = auto()  # The source has sent no ham.
    HAM_ONLY = auto()  # It has sent only ham, but this message is not proven to come from it.
    GOOD = auto()
    MIXED = auto()  # The model was trained to tell this source's ham from its spam.
    BAD = auto()


class SourceHistory:
    def __init__(self, table: NDArray[Any]) -> None:
        """Wrap a table of `HISTORY_DTYPE` that is sorted by key."""
        self.table = table
        self._keys = np.ascontiguousarray(table["key"])
        self._counts = table["counts"]

    @classmethod
    def build(cls, samples: Iterable[tuple[Source, bool]]) -> SourceHistory:
        """Count (source, is_spam) pairs. Forged mail neither gains a history nor harms one."""
        counts: dict[int, list[int]] = {}
        for source, is_spam in samples:
            row = counts.setdefault(source.key, [0, 0, 0])
            is_proven = source.authentication is Authentication.PASSED
            if is_spam:
                row[_SPAM] += 1
                # Spam that names a list has nearly always come through it.
                row[_PROVEN_SPAM] += is_proven or source.is_discussion_list
            else:
                row[_HAM] += source.authentication is not Authentication.FAILED
        return cls(np.array(sorted(counts.items()), HISTORY_DTYPE))

    def update_counts(self, added: SourceHistory, removed: SourceHistory) -> SourceHistory:
        """Return a copy with the counts of `added`, and without those of `removed`."""
        indices = self._keys.searchsorted(added._keys)
        is_new = indices == self._keys.searchsorted(added._keys, side="right")
        table = self.table.copy()
        table["counts"][indices[~is_new]] += added._counts[~is_new]
        table["counts"][self._keys.searchsorted(removed._keys)] -= removed._counts
        return SourceHistory(np.insert(table, indices[is_new], added.table[is_new]))

    def get_reputation(self, source: Source) -> Reputation:
        index = int(self._keys.searchsorted(np.uint64(source.key)))
        if index == len(self._keys) or self._keys[index] != source.key:
            return Reputation.UNKNOWN
        ham_count, proven_spam_count, spam_count = self._counts[index].tolist()
        if source.authentication is not Authentication.PASSED:
            if not ham_count:
                return Reputation.UNKNOWN
            return Reputation.MIXED if spam_count else Reputation.HAM_ONLY
        if ham_count:
            return Reputation.MIXED if proven_spam_count else Reputation.GOOD
        is_bad = proven_spam_count >= MIN_SPAM_FOR_BAD_HISTORY
        return Reputation.BAD if is_bad else Reputation.UNKNOWN
