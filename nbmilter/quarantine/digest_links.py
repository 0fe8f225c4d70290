"""Sends a fresh link to a recipient's pages, to that recipient's own mailbox only."""

import asyncio

from nbmilter.auth.tokens import TokenSigner
from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.root import Settings
from nbmilter.delivery.reinjection import send_generated_message
from nbmilter.errors import InvalidInputError
from nbmilter.quarantine.digest_messages import compose_link_message
from nbmilter.storage import Store
from nbmilter.storage.quarantine.digests import RateLimit

_MAILBOX_BURST_LIMIT = RateLimit("link burst", interval_seconds=300, burst=1)
_MAILBOX_LIMIT = RateLimit("link", interval_seconds=4 * 3600, burst=5)
# Shared by the addresses that never had quarantined mail, which may not exist.
_UNKNOWN_MAILBOX_LIMIT = RateLimit("link unknown", interval_seconds=120, burst=30)


async def send_link(settings: Settings, store: Store, address: str) -> None:
    """Raises UserError or OSError if the link can't be sent within the site."""
    resolver = await asyncio.to_thread(load_alias_resolver, settings)
    mailbox = await asyncio.to_thread(resolver.query_mailbox, address)
    if not (destinations := await asyncio.to_thread(resolver.list_local_addresses, mailbox)):
        raise InvalidInputError("it is forwarded outside the site, so it gets no digest or link")
    signer = await asyncio.to_thread(TokenSigner, store)
    content = compose_link_message(settings, signer, mailbox)
    sender = str(settings.digest.sender)
    for destination in destinations:
        await send_generated_message(settings, store, sender, destination, content)


def admit_link_request(settings: Settings, store: Store, address: str) -> bool:
    """Count an unauthenticated request, and return whether to send the link. Blocks."""
    if address.rpartition("@")[2] not in settings.digest.domains:
        return False
    mailbox, digests = load_alias_resolver(settings).query_mailbox(address), store.digests
    return (
        digests.consume_rate_limit(_MAILBOX_BURST_LIMIT, mailbox)
        and (
            digests.has_history({mailbox, address})
            or digests.consume_rate_limit(_UNKNOWN_MAILBOX_LIMIT)
        )
        and digests.consume_rate_limit(_MAILBOX_LIMIT, mailbox)
    )
