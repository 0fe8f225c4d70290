"""Queries alias tables that can't be listed, such as SQL or LDAP, before a message is scanned."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from nbmilter.filtering.scanner import Scanner
from nbmilter.mail.envelope import Envelope

LOOKUP_TIMEOUT_SECONDS = 2.0

_executor = ThreadPoolExecutor(2, "alias-lookup")


async def query_recipient_aliases(scanner: Scanner, envelope: Envelope) -> None:
    """Cache the recipients' mailboxes. After a timeout, the scan treats them as no aliases."""
    snapshot = scanner.snapshot
    if not (snapshot.lists.revision or scanner.settings.recipients) and not (
        snapshot.personal_verdicts.corrections_by_mailbox
    ):
        return
    addresses = {recipient.address.lower() for recipient in envelope.recipients}
    if not all(map(snapshot.aliases.is_resolved, addresses)):
        query = asyncio.wrap_future(_executor.submit(snapshot.aliases.query_mailboxes, addresses))
        with suppress(TimeoutError):
            await asyncio.wait_for(query, LOOKUP_TIMEOUT_SECONDS)
