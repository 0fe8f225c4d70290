"""The postmaster's daily summary of the quarantined mail of recipients who get no digest."""

import asyncio
import logging
from collections.abc import Collection

from nbmilter.auth.tokens import TokenSigner
from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.root import Settings
from nbmilter.delivery.reinjection import send_generated_message
from nbmilter.delivery.smtp_client import EnvelopeRefusedError
from nbmilter.errors import UserError
from nbmilter.quarantine.digest import (
    DigestResult,
    get_last_scheduled_time,
    get_missing_digest_settings,
)
from nbmilter.quarantine.digest_messages import compose_summary, get_summary_sender
from nbmilter.quarantine.digest_plan import select_digest_recipients
from nbmilter.storage import Store
from nbmilter.storage.quarantine.summaries import SUMMARY_LEASE_KEY
from nbmilter.util.text import sanitize_text

log = logging.getLogger(__name__)

# RFC 5321, section 4.5.1: every server accepts this recipient without a domain.
_POSTMASTER = "postmaster"
_DEFAULT_TIME = "08:00"


def get_summary_time(settings: Settings, now: float) -> float:
    """Return the scheduled time of the latest summary: that of the day's first digest."""
    return get_last_scheduled_time([min(settings.digest.times, default=_DEFAULT_TIME)], now)


async def send_summary(
    settings: Settings, store: Store, scheduled_time: float
) -> DigestResult | None:
    """Return None if the summary of `scheduled_time` is not due, or would be empty.

    Unlike a digest, a summary does not start the retention period.
    """
    if not await asyncio.to_thread(store.digests.acquire_lease, SUMMARY_LEASE_KEY, scheduled_time):
        return None
    result = None
    try:
        if counts := await asyncio.to_thread(_count_messages, settings, store, scheduled_time):
            result = await _deliver_summary(settings, store, scheduled_time, counts)
    except Exception as error:  # Any failure must release the lease, and schedule a retry.
        if not isinstance(error, UserError | OSError):
            log.exception("could not compose the summary")
        await asyncio.to_thread(store.digests.mark_failed, SUMMARY_LEASE_KEY, scheduled_time)
        recipient = settings.digest.summary_recipient or _POSTMASTER
        return DigestResult(recipient, 0, sanitize_text(str(error)))
    await asyncio.to_thread(store.summaries.mark_sent, counts, scheduled_time)
    return result


def _count_messages(settings: Settings, store: Store, scheduled_time: float) -> dict[str, int]:
    """Return the count of unreported messages of each recipient who gets no digest."""
    counts = store.summaries.count_unreported_messages(scheduled_time)
    if counts and settings.digest.times and not get_missing_digest_settings(settings):
        for address in select_digest_recipients(settings, store, counts):
            del counts[address]
    return counts


async def _deliver_summary(
    settings: Settings, store: Store, scheduled_time: float, counts: dict[str, int]
) -> DigestResult:
    def compose_content() -> tuple[str, bytes, int]:
        recipient = _find_recipient(settings, counts)
        address = recipient if "@" in recipient else f"{recipient}@{settings.effective_hostname}"
        messages, total_count = store.summaries.list_unreported_messages(
            counts, scheduled_time, limit=settings.digest.max_messages
        )
        content = compose_summary(
            settings,
            TokenSigner(store),
            address,
            load_alias_resolver(settings).query_mailbox(address),
            messages=messages,
            total_count=total_count,
            counts_by_recipient=counts,
        )
        return recipient, content, total_count

    recipient, content, total_count = await asyncio.to_thread(compose_content)
    sender = get_summary_sender(
        settings, recipient if "@" in recipient else f"@{settings.effective_hostname}"
    )
    try:
        await send_generated_message(settings, store, sender, recipient, content)
    except EnvelopeRefusedError as error:
        if settings.digest.summary_recipient or recipient == _POSTMASTER or error.reply.code < 500:
            raise
        recipient = _POSTMASTER  # A virtual domain may have no postmaster address.
        await send_generated_message(settings, store, sender, recipient, content)
    return DigestResult(recipient, total_count, None)


def _find_recipient(settings: Settings, addresses: Collection[str]) -> str:
    if settings.digest.summary_recipient:
        return settings.digest.summary_recipient
    recipient_domains = sorted({address.rpartition("@")[2] for address in addresses})
    domain = load_alias_resolver(settings).find_primary_domain(recipient_domains)
    return f"{_POSTMASTER}@{domain}" if domain else _POSTMASTER
