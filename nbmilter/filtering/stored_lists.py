"""The snapshot of the stored allow and deny entries, and of the tag-only preferences.

An entry takes 8 bytes in its scope's sorted array: the hash of its pattern, with flags in the
three low bits. The hash of a `str` is keyed per process, so a sender can't construct a collision.
"""

import ipaddress
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct

from nbmilter.config.root import Settings
lazy from nbmilter.storage import Store

SITE_SCOPE = ""
_ALLOW_FLAG, _UNAUTHENTICATED_FLAG, _RECIPIENT_FLAG = 1, 2, 4
_HASH_MASK = ~7
_MAX_DOMAIN_LABELS = 16
_MAX_DOMAIN_CHARACTERS = 255

type _Prefix = tuple[int, int]  # An IP version and a prefix length.


class StoredMatch(NamedTuple):
    pattern: str
    is_allowed: bool
    required_domain: str  # If set, the entry applies only if this domain is authenticated.
    is_by_recipient: bool = False  # Whether a recipient, and no administrator, allowed it.


class StoredLists(Struct, frozen=True):
    revision: int = 0
    entries_by_scope: Mapping[str, array[int]] = frozendict()
    prefixes: frozenset[_Prefix] = frozenset()
    tag_only_mailboxes: frozenset[str] = frozenset()

    def refresh(self, store: Store, settings: Settings) -> StoredLists:
        repository = store.preferences
        # Read first: a row that is written meanwhile is then read again, and never skipped.
        revision = repository.get_revision()
        if revision == self.revision:
            return self
        if revision < self.revision:  # A backup was restored.
            return StoredLists().refresh(store, settings)
        entries_by_scope, prefixes = dict(self.entries_by_scope), set(self.prefixes)
        for scope, rows in groupby(repository.iter_entry_changes(self.revision), itemgetter(0)):
            if entries := _apply_changes(entries_by_scope.pop(scope, array("q")), rows, prefixes):
                entries_by_scope[scope] = entries
        tag_only = self.tag_only_mailboxes
        if changes := dict(repository.iter_tag_only_changes(self.revision)):
            tag_only = tag_only.difference(changes).union(filter(changes.get, changes))
        return StoredLists(revision, entries_by_scope, frozenset(prefixes), tag_only)

    def list_patterns(
        self, senders: Iterable[str], clients: Iterable[str]
    ) -> list[tuple[str, str]]:
        """Return each pattern that would match, with its sender's domain, or "" for a network."""
        patterns = []
        for address in senders:
            _, separator, domain = address.rpartition("@")
            if separator and domain:
                patterns.append((address, domain))
                patterns += _list_parent_domains(domain[-_MAX_DOMAIN_CHARACTERS:])
        for client_address in clients if self.prefixes else ():
            patterns += _list_networks(client_address, self.prefixes)
        return patterns

    def iter_matches(self, scope: str, patterns: list[tuple[str, str]]) -> Iterator[StoredMatch]:
        """Yield the entries of `scope` among `patterns`, which `list_patterns` returned."""
        entries = self.entries_by_scope[scope]
        entry_count = len(entries)
        for pattern, domain in patterns:
            key = hash(pattern) & _HASH_MASK
            index = bisect_left(entries, key)
            if index < entry_count and (flags := entries[index] - key) <= ~_HASH_MASK:
                is_allowed = bool(flags & _ALLOW_FLAG)
                required_domain = domain if is_allowed and not flags & _UNAUTHENTICATED_FLAG else ""
                is_by_recipient = bool(flags & _RECIPIENT_FLAG)
                yield StoredMatch(pattern, is_allowed, required_domain, is_by_recipient)


def get_specificity(pattern: str) -> tuple[int, int]:
    """An address outranks the longest domain, which outranks the narrowest network."""
    if "@" in pattern:
        return 2, 0
    _, separator, prefix_length = pattern.partition("/")
    return (0, int(prefix_length)) if separator else (1, pattern.count("."))


def _apply_changes(
    entries: array[int], rows: Iterable[tuple[str, str, str, bool, str]], prefixes: set[_Prefix]
) -> array[int]:
    """Return a copy of `entries` with the changed `rows`, and add their networks to `prefixes`."""
    entries, added = entries[:], array("q")
    for scope, pattern, list_name, is_unauthenticated, created_by in rows:
        key = hash(pattern) & _HASH_MASK
        index = bisect_left(entries, key)
        if index < len(entries) and entries[index] & _HASH_MASK == key:
            del entries[index]
        if list_name:
            is_by_recipient = (
                "@" in scope and "@" in created_by
            )  # A recipient's name is an address.
            flags = (list_name == "allow") * (
                _ALLOW_FLAG
                + is_unauthenticated * _UNAUTHENTICATED_FLAG
                + is_by_recipient * _RECIPIENT_FLAG
            )
            added.append(key | flags)
            if "/" in pattern and "@" not in pattern:
                prefixes.add((6 if ":" in pattern else 4, int(pattern.partition("/")[2])))
    if len(added) > len(entries) // 100:
        return array("q", sorted(entries + added))
    for value in added:
        entries.insert(bisect_left(entries, value), value)
    return entries


@lru_cache(maxsize=4096)
def _list_parent_domains(domain: str) -> tuple[tuple[str, str], ...]:
    if "/" in domain:  # It could equal a network's pattern.
        return ()
    labels = domain.rsplit(".", _MAX_DOMAIN_LABELS)
    return tuple((".".join(labels[start:]), domain) for start in range(len(labels)))


@lru_cache(maxsize=4096)
def _list_networks(address: str, prefixes: frozenset[_Prefix]) -> tuple[tuple[str, str], ...]:
    try:
        return tuple(
            (str(ipaddress.ip_network((address, length), strict=False)), "")
            for version, length in prefixes
            if (version == 6) == (":" in address)
        )
    except ValueError:
        return ()
