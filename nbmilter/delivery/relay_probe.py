"""Probes of Postfix's relay control, which must apply to each message's original client."""

import asyncio
import logging

from nbmilter import metrics
from nbmilter.config.listeners import MilterSettings
from nbmilter.delivery.routes import (
    EXTERNAL_RCPT_COMMAND,
    MILTER_TIMEOUT_SECONDS,
    UNTRUSTED_CLIENT,
    FrontRoute,
    exchange_greeting,
    get_release_source,
)
from nbmilter.delivery.smtp_client import Upstream, UpstreamError
from nbmilter.mail.envelope import Envelope, EnvelopeAddress

log = logging.getLogger(__name__)

PROBE_INTERVAL_SECONDS = 60
PROBE_RETRY_SECONDS = 1


class RelayMonitor:
    """Keeps the result of the latest `probe_open_relay` on `route`."""

    def __init__(self, route: FrontRoute) -> None:
        self.is_safe = False
        self.postfix_extensions: dict[str, str] = {}
        self._route = route
        self._probe_error = ""

    async def run_periodic_probes(self) -> None:
        while True:
            await asyncio.sleep(PROBE_INTERVAL_SECONDS if self.is_safe else PROBE_RETRY_SECONDS)
            await self.run_probe()

    async def run_probe(self) -> None:
        try:
            self.postfix_extensions = await probe_open_relay(self._route)
            probe_error = ""
        except UpstreamError as error:
            probe_error = str(error)
        if probe_error and probe_error != self._probe_error:
            log.error("not accepting mail: %s. See `nbmilter postfix-config`", probe_error)
        elif self._probe_error and not probe_error:
            log.info("accepting mail: Postfix sees client addresses, and does not relay for them")
        self._probe_error, self.is_safe = probe_error, not probe_error
        metrics.RELAY_UNSAFE.set(not self.is_safe)


async def probe_open_relay(route: FrontRoute) -> dict[str, str]:
    """Return Postfix's ESMTP extensions, after checking that it refuses to relay.

    Raises UpstreamError if it ignores the forwarded client address, or relays for UNTRUSTED_CLIENT.
    """
    upstream, reply = await route.begin_transaction(
        Envelope(EnvelopeAddress.parse("<>"), client=UNTRUSTED_CLIENT)
    )
    if reply.ok and (await upstream.send_command(EXTERNAL_RCPT_COMMAND)).ok:
        raise upstream.abort("would relay mail for an untrusted client")
    upstream.quit()
    return upstream.extensions


async def probe_public_xclient(milter: MilterSettings, hostname: str) -> bool:
    """Return whether `milter.upstream`, which checks no token, offers XCLIENT to this host."""
    source = get_release_source(milter.upstream)
    upstream = await Upstream.connect(milter.upstream, MILTER_TIMEOUT_SECONDS, source=source)
    await exchange_greeting(upstream, hostname)
    upstream.quit()
    return "XCLIENT" in upstream.extensions
