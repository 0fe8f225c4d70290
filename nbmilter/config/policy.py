"""Settings that determine a message's disposition: thresholds, and allow and deny lists."""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Self

from msgspec import UNSET, UnsetType
from msgspec.structs import asdict, replace

from nbmilter.config.match_lists import normalize_domain
from nbmilter.config.rules import check_authenticatable
from nbmilter.config.senders import SenderPattern, normalize_sender
from nbmilter.config.values import (
    AddressOrDomain,
    KeyConflictError,
    Network,
    Score,
    Section,
    describe_setting,
)

_MAX_DOMAIN_LABELS = 16


class Domain(str):
    """A domain name, in lower case and ASCII form."""

    def __new__(cls, text: str) -> Self:
        with suppress(ValueError):
            if "@" not in (name := AddressOrDomain(normalize_domain(text))):
                return super().__new__(cls, name)
        raise ValueError("write a domain such as example.org")


class ThresholdOverrides(Section, frozen=True):
    unsure: Score | UnsetType | None = UNSET
    spam: Score | UnsetType | None = UNSET
    quarantine: Score | UnsetType | None = UNSET
    reject: Score | UnsetType | None = UNSET


class Thresholds(Section, frozen=True):
    unsure: Annotated[
        Score | None, describe_setting("The score from which mail is labelled unsure.")
    ] = 3.0
    spam: Annotated[
        Score | None, describe_setting("The score from which mail gets X-Spam-Flag: YES.")
    ] = 5.0
    quarantine: Annotated[
        Score | None, describe_setting("The score from which mail is quarantined.")
    ] = 8.0
    reject: Annotated[
        Score | None, describe_setting("The score from which mail is rejected with 550.")
    ] = None

    def apply_overrides(self, overrides: ThresholdOverrides) -> Thresholds:
        values = {name: value for name, value in asdict(overrides).items() if value is not UNSET}
        return replace(self, **values)

    def check_order(self, key: str) -> None:
        """Raise KeyConflictError for `key` if `quarantine` or `reject` is below `spam`."""
        for name, threshold in (("quarantine", self.quarantine), ("reject", self.reject)):
            if threshold is not None and self.spam is not None and threshold < self.spam:
                raise KeyConflictError(
                    key,
                    f"{name} ({threshold}) is below spam ({self.spam}). Raise it, lower spam, or "
                    "disable one with null",
                )


class ListEntry(Section, frozen=True):
    sender: Annotated[
        SenderPattern | None,
        describe_setting(
            "The address, or the domain with its subdomains, to match in the From header or the "
            "envelope sender."
        ),
    ] = None
    network: Annotated[
        Network | None,
        describe_setting(
            "The client IP address or network to match. With `sender`, both must match."
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.sender is None and self.network is None:
            raise KeyConflictError("sender", "give either a sender or a network, or both")

    @classmethod
    def infer_key(cls, text: str) -> str:
        """Return the key for an entry that is written as the scalar `text`."""
        is_network = re.fullmatch(r"[\d./*-]*\d[\d./*-]*|[^@]*:[^@]*", text) and "//" not in text
        return "network" if is_network else "sender"


class AllowEntry(ListEntry, frozen=True):
    unauthenticated: Annotated[
        bool,
        describe_setting(
            "Allow this sender without a DMARC, DKIM or SPF pass. Anyone can forge it."
        ),
    ] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sender and not self.unauthenticated:
            check_authenticatable(self.sender)


class DenyEntry(ListEntry, frozen=True):
    except_networks: Annotated[
        tuple[Network, ...],
        describe_setting(
            "Client networks that this deny entry does not apply to, such as your relay."
        ),
    ] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.network and (denied := self.network.range):
            for exception in self.except_networks:
                if str(denied[0]) in exception and str(denied[-1]) in exception:
                    raise KeyConflictError(
                        "except_networks",
                        f"{exception} contains all of {denied}. Write a smaller network",
                    )


def list_sender_keys(address: str) -> list[str]:
    """Return `address`, its domain and each parent domain. Empty if `address` has no domain."""
    if "@" not in address:
        return []
    address = normalize_sender(address)
    labels = address.rpartition("@")[2].rsplit(".", _MAX_DOMAIN_LABELS)
    return [address, *(".".join(labels[start:]) for start in range(len(labels)))]


class ListIndex:
    """Looks up matching list entries in a time that is independent of the list's length."""

    def __init__(self, entries: Iterable[ListEntry]) -> None:
        self._entries_by_key: dict[object, list[ListEntry]] = {}
        self._prefixes: set[tuple[int, int]] = set()
        for entry in entries:
            network = entry.network.range if entry.network and not entry.sender else None
            key = network or normalize_sender(entry.sender or "")
            self._entries_by_key.setdefault(key, []).append(entry)
            if network:
                self._prefixes.add((network.version, network.prefixlen))

    def match_sender(self, address: str) -> Iterator[ListEntry]:
        """Yield the entries for `address`, for its domain, and for each parent domain."""
        for key in list_sender_keys(address):
            yield from self._entries_by_key.get(key, ())

    def match_client(self, address: str) -> Iterator[tuple[int, ListEntry]]:
        """Yield the prefix length and the entry for each network that contains `address`."""
        for version, prefix_length in self._prefixes:
            if (version == 6) == (":" in address):
                try:
                    network = ipaddress.ip_network((address, prefix_length), strict=False)
                except ValueError:
                    return
                for entry in self._entries_by_key.get(network, ()):
                    yield prefix_length, entry
