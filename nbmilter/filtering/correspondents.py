"""The part of the snapshot that holds correspondents: 8 bytes per hash."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable

import numpy as np
from msgspec import Struct, field

from nbmilter.config.root import Settings
from nbmilter.storage.correspondent_hashes import (
    compute_domain_skeleton,
    compute_hash,
    get_registered_domain,
    normalize_display_name,
)
lazy from nbmilter.storage import Store

MAX_RECENT_HASHES = 5000  # Above this, they are merged into the sorted array.


class Correspondents(Struct, frozen=True):
    """The arguments `user` and `address` are results of `normalize_address`."""

    key: bytes = b""  # Empty if there are no correspondents.
    revision: int = 0
    generation: int = 0
    sorted_hashes: array[int] = field(default_factory=lambda: array("q"))
    recent_hashes: frozenset[int] = frozenset()

    def refresh(self, store: Store, settings: Settings) -> Correspondents:
        state = store.correspondents.get_state() if settings.correspondents.enabled else None
        if state is None:
            return Correspondents() if self.key else self
        key, revision, generation = bytes.fromhex(state.key), state.revision, state.generation
        if key != self.key or generation != self.generation or revision < self.revision:
            all_hashes = _sort_hashes(store.correspondents.read_hashes())
            return Correspondents(key, revision, generation, all_hashes)
        if revision == self.revision:
            return self
        recent = self.recent_hashes.union(store.correspondents.read_hashes(self.revision))
        if len(recent) <= MAX_RECENT_HASHES:
            return Correspondents(key, revision, generation, self.sorted_hashes, recent)
        all_hashes = _sort_hashes(self.sorted_hashes + array("q", recent))
        return Correspondents(key, revision, generation, all_hashes)

    def has_address(self, address: str) -> bool:
        """Return whether any user has written to `address`."""
        return self._has_record("address", address)

    def has_correspondent(self, user: str, address: str) -> bool:
        return self._has_record("correspondent", user, address)

    def has_sent_message(self, user: str, address: str, message_ids: Iterable[str]) -> bool:
        """Return whether `user` sent one of `message_ids` to `address`."""
        return any(self._has_record("message", user, address, each) for each in message_ids)

    def is_lookalike_domain(self, host: str) -> bool:
        """Return whether `host` resembles the domain of a correspondent, and is not in one."""
        if not self.key:
            return False
        domain = get_registered_domain(host)
        is_similar = self._has_record("skeleton", compute_domain_skeleton(domain))
        return is_similar and not self._has_record("domain", domain)

    def has_display_name(self, name: str) -> bool:
        """Return whether a user has sent mail under the display name `name`."""
        return bool(self.key) and self._has_record("name", normalize_display_name(name))

    def _has_record(self, *fields: str) -> bool:
        value, hashes = compute_hash(self.key, *fields), self.sorted_hashes
        index = bisect_left(hashes, value)
        return (index < len(hashes) and hashes[index] == value) or value in self.recent_hashes


def _sort_hashes(hashes: array[int]) -> array[int]:
    """Sort `hashes` in place. Unlike `sorted`, numpy releases the GIL and creates no objects."""
    np.frombuffer(hashes, np.int64).sort()
    return hashes
