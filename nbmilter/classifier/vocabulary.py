"""The features that a model knows and their weights, as a cuckoo hash table.

A feature can be in only two slots, so all of a message's features are looked up in one gather.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from nbmilter.classifier.features import Features

ENTRY_DTYPE = np.dtype([("feature", "<u4"), ("weight", "<f4")])

_MULTIPLIERS = np.array([[0x7FEB352D], [0x846CA68B]], np.uint32)
_MAX_LOAD = 0.4
_MAX_EVICTION_ROUNDS = 200


class Vocabulary:
    """An immutable map from features to weights. No feature is 0, which marks an empty slot."""

    def __init__(self, table: NDArray[Any]) -> None:
        """Wrap a table of `ENTRY_DTYPE` whose length is a power of two, at least 4."""
        self.table = table
        half = len(table) // 2
        self._shift = np.uint32(33 - half.bit_length())
        self._half_offsets = np.array([[0], [half]], np.uint32)

    @classmethod
    def build(cls, features: Features, weights: NDArray[np.floating]) -> Vocabulary:
        size = max(4, 1 << int(len(features) / _MAX_LOAD).bit_length())
        while True:
            vocabulary = cls(np.zeros(size, ENTRY_DTYPE))
            owners = _assign_slots(vocabulary._compute_slots(features), size)
            if owners is not None:
                break
            size *= 2
        used = np.flatnonzero(owners >= 0)
        vocabulary.table["feature"][used] = features[owners[used]]
        vocabulary.table["weight"][used] = weights[owners[used]]
        return vocabulary

    def get_weights(self, features: Features) -> NDArray[np.float32]:
        """Return the weight of each feature, and 0 for an unknown one."""
        entries = self.table.take(self._compute_slots(features))
        matches = entries["weight"] * (entries["feature"] == features)
        weights: NDArray[np.float32] = matches[0] + matches[1]
        return weights

    def contains_features(self, features: Features) -> NDArray[np.bool_]:
        is_match = self.table.take(self._compute_slots(features))["feature"] == features
        is_contained: NDArray[np.bool_] = is_match[0] | is_match[1]
        return is_contained

    def update_entries(
        self, features: Features, weights: NDArray[np.float32], removed: Features
    ) -> Vocabulary:
        """Return a copy without `removed`, in which the distinct `features` have `weights`."""
        result = Vocabulary(table := self.table.copy())
        slots = self._compute_slots(removed)
        table[slots[table["feature"][slots] == removed]] = 0
        entries = np.empty(len(features), ENTRY_DTYPE)
        entries["feature"], entries["weight"] = features, weights
        slots = self._compute_slots(features)
        halves, indices = np.nonzero(table["feature"][slots] == features)
        table[slots[halves, indices]] = entries[indices]
        unplaced = np.delete(entries, indices)
        for round_number in range(_MAX_EVICTION_ROUNDS):
            if not len(unplaced):
                return result
            target_slots, first = np.unique(
                self._compute_slots(unplaced["feature"])[round_number % 2], return_index=True
            )
            evicted = table[target_slots]
            table[target_slots] = unplaced[first]
            unplaced = np.concatenate([np.delete(unplaced, first), evicted[evicted["feature"] > 0]])
        entries = np.concatenate([table[table["feature"] > 0], unplaced])
        return Vocabulary.build(entries["feature"], entries["weight"])

    def list_entries(self) -> tuple[Features, NDArray[np.float32]]:
        """Return all features, sorted, and their weights."""
        used = self.table[self.table["feature"] != 0]
        used = used[np.argsort(used["feature"])]
        return used["feature"].copy(), used["weight"].copy()

    def _compute_slots(self, features: Features) -> NDArray[np.int64]:
        slots = features * _MULTIPLIERS
        slots >>= self._shift
        slots += self._half_offsets
        return slots.astype(np.int64)


def _assign_slots(slots: NDArray[np.int64], size: int) -> NDArray[np.int64] | None:
    """Return which entry owns each slot (-1 for none), or None if they do not all fit."""
    owners = np.full(size, -1)
    unplaced_indices = np.arange(slots.shape[1])
    for round_number in range(_MAX_EVICTION_ROUNDS):
        if not len(unplaced_indices):
            return owners
        target_slots = slots[round_number % 2].take(unplaced_indices)
        evicted = owners.take(target_slots)
        owners[target_slots] = -1
        np.maximum.at(owners, target_slots, unplaced_indices)  # The highest index gets a slot.
        is_placed = owners.take(target_slots) == unplaced_indices
        unplaced_indices = np.concatenate(
            [unplaced_indices[~is_placed], evicted[is_placed & (evicted >= 0)]]
        )
    return None
