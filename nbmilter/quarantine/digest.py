"""Digests: the periodic list of newly quarantined messages that each recipient is sent."""

import asyncio
import logging
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import NamedTuple

from nbmilter.auth.tokens import TokenSigner
from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.root import Settings
from nbmilter.delivery.reinjection import send_generated_message
from nbmilter.errors import UserError
from nbmilter.quarantine.digest_links import send_link
from nbmilter.quarantine.digest_messages import compose_digest
from nbmilter.quarantine.digest_plan import PlannedDigest, plan_digests
from nbmilter.storage import Store
from nbmilter.storage.quarantine.messages import normalize_recipient
from nbmilter.util.text import sanitize_text

log = logging.getLogger(__name__)


class DigestResult(NamedTuple):
    recipient: str
    message_count: int
    error: str | None


def get_missing_digest_settings(settings: Settings) -> list[str]:
    """Return the keys that must still be set. Digests are configured if there are none."""
    required_values = {
        "digest.sender": settings.digest.sender,
        "digest.domains": settings.digest.domains,
        "http.base_url": settings.http.base_url,
    }
    return [key for key, value in required_values.items() if not value]


def get_last_scheduled_time(times: Sequence[str], now: float) -> float:
    """Return the latest occurrence of the daily `times` that is not after `now`."""
    today = datetime.fromtimestamp(now).date()
    timestamps = (
        datetime.combine(day, time.fromisoformat(time_of_day)).timestamp()
        for day in (today - timedelta(days=1), today)
        for time_of_day in times
    )
    return max(timestamp for timestamp in timestamps if timestamp <= now)


async def send_digests(
    settings: Settings, store: Store, scheduled_time: float, *, only: Sequence[str] = ()
) -> list[DigestResult]:
    """Send the digest of `scheduled_time` to all due mailboxes, or to those of `only`."""
    results = []
    for digest in await asyncio.to_thread(plan_digests, settings, store, scheduled_time, only):
        if await asyncio.to_thread(store.digests.acquire_lease, digest.mailbox, scheduled_time):
            results.append(await _send_digest(settings, store, digest, scheduled_time))
    return [result for result in results if result.message_count or result.error]


async def send_digests_or_links(
    settings: Settings, store: Store, now: float, addresses: Sequence[str]
) -> list[DigestResult]:
    """Send each of `addresses` its digest, or a fresh link if it has no new mail."""
    results = await send_digests(settings, store, now, only=addresses)
    resolver = await asyncio.to_thread(load_alias_resolver, settings)
    mailboxes = await asyncio.to_thread(resolver.query_mailboxes, addresses)
    for mailbox in sorted(set(mailboxes.values()) - {result.recipient for result in results}):
        try:
            await send_link(settings, store, mailbox)
        except (UserError, OSError) as error:
            results.append(DigestResult(mailbox, 0, sanitize_text(str(error))))
        else:
            results.append(DigestResult(mailbox, 0, None))
    return results


async def _send_digest(
    settings: Settings, store: Store, digest: PlannedDigest, scheduled_time: float
) -> DigestResult:
    mailbox, limit = digest.mailbox, settings.digest.max_messages
    try:
        if digest.error:
            raise digest.error
        messages, total_count = await asyncio.to_thread(
            store.digests.list_unnotified_messages,
            mailbox,
            scheduled_time,
            limit=limit,
            aliases=digest.aliases,
        )
        if messages:
            signer = await asyncio.to_thread(TokenSigner, store)
            content, listed_count = await asyncio.to_thread(
                compose_digest, settings, signer, mailbox, messages, total_count
            )
            messages = messages[:listed_count]
            # A mailbox may be case-sensitive, so its address is used as a sender wrote it.
            original_addresses = {
                normalize_recipient(item.address): item.address
                for item in messages[0].envelope.recipients
            }
            for address in digest.destinations:
                recipient = original_addresses.get(address, address)
                await send_generated_message(
                    settings, store, str(settings.digest.sender), recipient, content
                )
    except Exception as error:  # An error for one recipient must not abort the other digests.
        if not isinstance(error, UserError | OSError):
            log.exception("could not compose the digest for %s", mailbox)
        await asyncio.to_thread(store.digests.mark_failed, mailbox, scheduled_time)
        return DigestResult(mailbox, 0, sanitize_text(str(error)))
    quarantine_ids = [message.id for message in messages]
    await asyncio.to_thread(store.digests.mark_sent, mailbox, quarantine_ids, digest.aliases)
    return DigestResult(mailbox, len(messages), None)
