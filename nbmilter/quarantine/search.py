"""Paged searches of the quarantine, for an administrator or for a principal with domains."""

from msgspec.structs import replace

from nbmilter.auth.principal import Principal
from nbmilter.auth.redaction import redact_reason
from nbmilter.storage import Store
from nbmilter.storage.quarantine.listing import QuarantineFilter, find_quarantined_messages
from nbmilter.storage.quarantine.messages import QuarantinedMessage
from nbmilter.storage.quarantine.review import MessagePage
from nbmilter.storage.search.matching import collect_page, match_terms
from nbmilter.storage.search.terms import SearchQuery, build_search_terms


def search_quarantine(
    store: Store,
    principal: Principal,
    message_filter: QuarantineFilter,
    *,
    after: int | None = None,
    size: int,
) -> MessagePage:
    """Return one page, newest first. `recipients` is restricted to `principal`, not `envelope`."""
    if not principal.domains:
        principal.require_administrator()
    query = SearchQuery.parse(message_filter.text)

    def restrict_message(message: QuarantinedMessage) -> QuarantinedMessage | None:
        addresses = list(filter(principal.can_access_recipient, message.recipients))
        reason = redact_reason(message.reason, principal)
        message = replace(message, recipients=addresses, reason=reason)
        # The stored terms also name the recipients in other domains.
        is_match = principal.is_administrator or match_terms(query, _build_terms(message))
        return message if addresses and is_match else None

    messages, next_cursor = collect_page(
        lambda below, limit: find_quarantined_messages(
            store, message_filter, principal.domains, below=below, limit=limit
        ),
        restrict_message,
        after=after,
        size=size,
    )
    return MessagePage(messages, next_cursor)


def _build_terms(message: QuarantinedMessage) -> str:
    name, _, address = message.author.removesuffix(">").rpartition(" <")
    return build_search_terms(
        senders=(message.sender, address),
        recipients=message.recipients,
        subject=message.subject,
        message_id=message.message_id,
        client=message.envelope.client.address,
        other_text=f"{message.id} {message.envelope.queue_id}",
        sender_name=name,
    )
