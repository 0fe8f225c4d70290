"""The recipients of a quarantined message to which a search refers."""

from collections.abc import Iterable

from nbmilter.storage.quarantine.messages import QuarantinedMessage, normalize_recipient
from nbmilter.storage.search.terms import SearchQuery, build_search_terms


def select_searched_recipients(message: QuarantinedMessage, search_text: str) -> list[str]:
    """Return the `message.recipients` that `search_text` names, or all if it names none.

    The result is empty if it names only recipients for whom `message` is no longer quarantined.
    """
    if not (groups := SearchQuery.parse(search_text).groups):
        return message.recipients
    addresses = {normalize_recipient(item.address) for item in message.envelope.recipients}
    terms_by_address = {address: _build_terms(recipients=[address]) for address in addresses}
    other_terms = _build_terms(text=f"{message.subject} {message.author} {message.sender}")
    selections = [
        matches
        for group in groups
        # A word of the subject or the sender matches the message for all of its recipients.
        if other_terms.isdisjoint(group)
        if (matches := {key for key, terms in terms_by_address.items() if terms & set(group)})
    ]
    if not selections:
        return message.recipients
    selected = set.intersection(*selections) or set.union(*selections)
    return [address for address in message.recipients if address in selected]


def _build_terms(*, recipients: Iterable[str] = (), text: str = "") -> set[str]:
    terms = build_search_terms(
        senders=(), recipients=recipients, subject="", message_id="", client="", other_text=text
    )
    return set(terms.split())
