"""Delivery of a quarantined message, at most once for each recipient."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from nbmilter.config.root import Settings
from nbmilter.delivery.reinjection import create_reinjection_route, send_unfiltered
from nbmilter.delivery.smtp_client import EnvelopeRefusedError, MessageRefusedError
from nbmilter.enums import Classification
from nbmilter.errors import ConflictError, UnavailableError, UserError
from nbmilter.filtering.headers import add_check_headers, build_spam_headers
from nbmilter.filtering.scan_result import Rule
from nbmilter.mail.header_rewriting import Header
from nbmilter.mail.parser import parse_message
from nbmilter.mail.spool import Content
from nbmilter.storage import Store
from nbmilter.storage.database import StoreError
from nbmilter.storage.quarantine.messages import (
    LEASE_SECONDS,
    QuarantinedMessage,
    ReleaseInProgressError,
    restrict_recipients,
)
from nbmilter.storage.results_key import read_results_key
from nbmilter.util.text import format_count

_REMOVAL_TIMEOUT_SECONDS = 45
_REMOVAL_RETRY_DELAY_SECONDS = 0.5


class ReleaseRefusedError(ConflictError):
    """Postfix refused a release with a 5xx reply, so a retry would fail too."""


class MessageReleaser:
    """Does no authorization, which is the job of QuarantineService."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store

    async def release_recipients(
        self,
        message: QuarantinedMessage,
        addresses: list[str],
        content: Content,
        on_release: Callable[[str, str], None],
    ) -> tuple[list[str], list[UserError]]:
        """Deliver `content` under a lease. Return the released addresses, and the others' errors.

        `on_release` runs in a thread after each delivery, with the address and the queue id.
        """
        quarantine = self._store.quarantine
        lease_id, leased = await asyncio.to_thread(quarantine.acquire_lease, message.id, addresses)
        if not leased:
            # It may just have been released.
            await asyncio.to_thread(quarantine.get_message, message.id)
            raise ReleaseInProgressError(message.id)
        released: list[str] = []
        errors: list[UserError] = []
        # A delivery may take LEASE_SECONDS / 2, and must finish before the lease expires.
        start_deadline = time.monotonic() + LEASE_SECONDS / 2
        may_release_lease = True
        try:
            # One transaction per recipient, so that a rejected recipient does not block the others.
            for address in sorted(leased):
                if time.monotonic() > start_deadline:
                    errors.append(
                        UnavailableError(
                            "Postfix is too slow to accept it for all recipients at once"
                        )
                    )
                    break
                try:
                    queue_id = await self._deliver_message(message, address, content)
                except UserError as error:
                    errors.append(error)
                    continue
                may_release_lease = False
                await self._remove_delivered_recipient(message.id, address)
                may_release_lease = True
                released.append(address)
                await asyncio.to_thread(on_release, address, queue_id)
        finally:
            if may_release_lease:
                with suppress(StoreError):  # The lease also expires after LEASE_SECONDS.
                    await asyncio.to_thread(quarantine.release_lease, message.id, lease_id)
        return released, errors

    async def _deliver_message(
        self, message: QuarantinedMessage, address: str, content: Content
    ) -> str:
        """Reinject `content` for `address`, and return the Postfix queue id."""
        envelope = restrict_recipients(message, [address]).envelope
        # With the original score, Sieve rules would file the message in Junk.
        threshold = self._settings.get_thresholds(address).spam
        headers = build_spam_headers(0.0, Rule.RELEASED, Classification.HAM, threshold)
        if envelope.check_results and self._settings.authserv_id:
            headers = await asyncio.to_thread(self._add_check_headers, headers, message, content)
        route = create_reinjection_route(self._settings, message.listener)
        reply = await send_unfiltered(
            route,
            self._store,
            envelope,
            content,
            headers,
            strip=True,
            authserv_id=self._settings.authserv_id,
        )
        return reply.queue_id

    def _add_check_headers(
        self, headers: tuple[Header, ...], message: QuarantinedMessage, content: Content
    ) -> tuple[Header, ...]:
        parsed_message = parse_message(content)
        parsed_message.check_results = message.envelope.check_results
        key = read_results_key(self._store.key_values)
        return add_check_headers(headers, parsed_message, self._settings.authserv_id, key)

    async def _remove_delivered_recipient(self, quarantine_id: str, address: str) -> None:
        """Retry through a database restart, because a remaining row allows a second delivery."""
        remove_message = self._store.quarantine.remove_message
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(StoreError),
            stop=stop_after_delay(_REMOVAL_TIMEOUT_SECONDS),
            wait=wait_fixed(_REMOVAL_RETRY_DELAY_SECONDS),
            reraise=True,
        )
        try:
            await retrying(asyncio.to_thread, remove_message, quarantine_id, [address])
        except StoreError as error:
            raise UnavailableError(
                f"{quarantine_id} was delivered to {address}, but is still listed because "
                f"{error}. Delete it later, and don't release it again"
            ) from error


def build_release_error(
    message: QuarantinedMessage, released: list[str], errors: list[UserError]
) -> UserError:
    is_permanent = all(
        isinstance(error, EnvelopeRefusedError | MessageRefusedError) and error.reply.code >= 500
        for error in errors
    )
    outcome = "stays in the quarantine"
    if released:
        count_text = format_count(len(released), "recipient")
        outcome = f"was released to {count_text}, and {outcome} for the rest"
    error_class = ReleaseRefusedError if is_permanent else UnavailableError
    return error_class(f"{message.id} {outcome}: {errors[0]}")
