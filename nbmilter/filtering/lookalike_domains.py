"""Finds domains that imitate one of a set, by look-alike letters or by one typing error."""

from collections.abc import Iterable
from typing import NamedTuple

from nbmilter.mail.confusables import compute_skeleton
from nbmilter.mail.domains import decode_host, get_organizational_domain

# Minimum lengths of the imitated name. A shorter name has too many legitimate neighbors.
MIN_LENGTH_FOR_HOMOGLYPH = 4
MIN_LENGTH_FOR_TRANSPOSITION = 6  # Also for a repeated letter, or a hyphen.
MIN_LENGTH_FOR_ANY_EDIT = 7  # Under the same suffix.
MIN_LENGTH_FOR_ANY_SUFFIX = 9


class _Domain(NamedTuple):
    name: str  # The registered label, in Unicode.
    suffix: str


class LookalikeIndex:
    """A lookup takes a time that is independent of the number of domains."""

    def __init__(self, hosts: Iterable[str]) -> None:
        domains = {_split_domain(host) for host in hosts if "." in host}
        self._names = {domain.name for domain in domains}
        self._domains_by_key: dict[str, list[_Domain]] = {}
        for domain in domains:
            for key in {*_list_keys(domain.name), _join_labels(domain)}:
                self._domains_by_key.setdefault(key, []).append(domain)

    def is_lookalike(self, host: str) -> bool:
        """The same name under another suffix is no look-alike: it often has the same owner."""
        candidate = _split_domain(host)
        return candidate.name not in self._names and any(
            _is_imitation(candidate, domain)
            for key in _list_keys(candidate.name)
            for domain in self._domains_by_key.get(key, ())
        )


def has_distinctive_name(host: str) -> bool:
    """Return whether a domain with the same skeleton as that of `host` is no coincidence."""
    name = _split_domain(host).name
    return len(name) >= MIN_LENGTH_FOR_HOMOGLYPH or not name.isascii()


def _split_domain(host: str) -> _Domain:
    name, _, suffix = decode_host(get_organizational_domain(host)).partition(".")
    return _Domain(name, suffix)


def _join_labels(domain: _Domain) -> str:
    return f"{domain.name}-{domain.suffix.replace('.', '-')}"


def _list_keys(name: str) -> list[str]:
    """Two names share a key if they have one skeleton, or differ by one edit."""
    return [name, compute_skeleton(name), *(name[:i] + name[i + 1 :] for i in range(len(name)))]


def _count_common_prefix(first: str, second: str) -> int:
    length = min(len(first), len(second))
    return next((index for index in range(length) if first[index] != second[index]), length)


def _is_imitation(candidate: _Domain, domain: _Domain) -> bool:
    length = len(domain.name)
    if compute_skeleton(candidate.name) == compute_skeleton(domain.name):
        return length >= MIN_LENGTH_FOR_HOMOGLYPH or not candidate.name.isascii()
    if candidate.name == _join_labels(domain):
        return length >= MIN_LENGTH_FOR_HOMOGLYPH
    prefix = domain.name[: _count_common_prefix(candidate.name, domain.name)]
    added, removed = candidate.name[len(prefix) :], domain.name[len(prefix) :]
    common_length = _count_common_prefix(added[::-1], removed[::-1])
    added, removed = added[: len(added) - common_length], removed[: len(removed) - common_length]
    is_transposition = len(added) == 2 and added == removed[::-1]
    if is_transposition or added + removed in ("-", prefix[-1:]):
        return length >= MIN_LENGTH_FOR_TRANSPOSITION
    # Another initial or another number usually makes an unrelated name.
    if len(added) > 1 or len(removed) > 1 or not prefix or (added + removed).isdecimal():
        return False
    is_same_suffix = candidate.suffix == domain.suffix
    return length >= (MIN_LENGTH_FOR_ANY_EDIT if is_same_suffix else MIN_LENGTH_FOR_ANY_SUFFIX)
