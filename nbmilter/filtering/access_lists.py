"""Finds the allow or deny entry that applies to a message. No I/O."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from nbmilter.config.policy import AllowEntry, DenyEntry, ListEntry
from nbmilter.config.root import Settings
from nbmilter.mail.authentication import get_check_results
from nbmilter.mail.envelope import Envelope
from nbmilter.mail.parser import ParsedMessage

type _Specificity = tuple[int, int]  # The kind of match, then its label count or prefix length.

_NETWORK, _DOMAIN, _ADDRESS = range(3)

DNS_FAILURE_RESTRICTION = "DNS failed for an allowed sender"


class ListMatch(NamedTuple):
    entry: ListEntry | None = None
    # The allow entry that would apply instead, if the sender were authenticated.
    unauthenticated_entry: AllowEntry | None = None
    has_dns_failure: bool = False  # Whether a DNS failure prevented that authentication.

    @property
    def note(self) -> str:
        if self.unauthenticated_entry is None:
            return ""
        sender = self.unauthenticated_entry.sender
        return f"allow entry {sender} matches, but the sender is not authenticated"


_NO_MATCH = ListMatch()


def match_access_lists(
    settings: Settings, envelope: Envelope | None, message: ParsedMessage
) -> ListMatch:
    """Find the most specific entry: address, longest domain, narrowest network.

    A deny entry wins a tie. Behind a gateway, a network matches the gateway or its client.
    """
    if not settings.allow and not settings.deny:
        return _NO_MATCH
    results = get_check_results(message, settings.trusted_verifier)
    clients = {
        envelope.client.address if envelope else "",
        results.client_address if results else "",
    }
    senders = {message.sender_address.lower(), envelope.sender.address.lower() if envelope else ""}
    if not (candidates := list(_iter_candidates(settings, senders - {""}, clients - {""}))):
        return _NO_MATCH

    def select_entry(is_proven: Callable[[str], bool]) -> ListEntry | None:
        matches = (each for each in candidates if each.domain is None or is_proven(each.domain))
        best_match = max(matches, key=lambda match: match.specificity, default=None)
        return best_match.entry if best_match else None

    entry = select_entry(lambda domain: bool(results and results.is_authenticated(domain)))
    if isinstance(entry, AllowEntry):
        return ListMatch(entry)
    failed = select_entry(lambda domain: bool(results and results.has_dns_failure_for(domain)))
    if isinstance(failed, AllowEntry):
        return ListMatch(entry, failed, has_dns_failure=True)
    unauthenticated = select_entry(lambda _: True)
    return ListMatch(entry, unauthenticated if isinstance(unauthenticated, AllowEntry) else None)


class _Candidate(NamedTuple):
    specificity: _Specificity
    entry: ListEntry
    domain: str | None = None  # The domain that must be authenticated, if any.


def _iter_candidates(
    settings: Settings, senders: set[str], clients: set[str]
) -> Iterator[_Candidate]:
    # Deny entries come first, because `max` returns the first of equal items.
    for index in (settings.deny_index, settings.allow_index):
        for address in senders:
            for entry in index.match_sender(address):
                if _applies_to_clients(entry, clients):
                    sender = entry.sender or ""
                    specificity = (_ADDRESS, 0) if "@" in sender else (_DOMAIN, sender.count("."))
                    needs_proof = isinstance(entry, AllowEntry) and not (
                        entry.unauthenticated or entry.network
                    )
                    domain = address.rpartition("@")[2] if needs_proof else None
                    yield _Candidate(specificity, entry, domain)
        for client in clients:
            for prefix_length, entry in index.match_client(client):
                if _applies_to_clients(entry, clients):
                    yield _Candidate((_NETWORK, prefix_length), entry)


def _applies_to_clients(entry: ListEntry, clients: set[str]) -> bool:
    if entry.network and not any(client in entry.network for client in clients):
        return False
    exceptions = entry.except_networks if isinstance(entry, DenyEntry) else ()
    return not any(client in network for network in exceptions for client in clients)
