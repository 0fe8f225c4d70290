"""Sends mail that must bypass the filter: released messages and digests."""

import asyncio
import re
from collections.abc import Sequence

from msgspec.structs import replace

from nbmilter.config.root import Settings
from nbmilter.delivery.routes import (
    LOCAL_CLIENT,
    FrontRoute,
    MilterBypassRoute,
    Route,
    XforwardRoute,
)
from nbmilter.delivery.smtp_client import MessageRefusedError, UpstreamError
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.header_block import find_header_end
from nbmilter.mail.header_rewriting import Header, rewrite_headers
from nbmilter.mail.spool import Content
from nbmilter.protocol.smtp_data import convert_to_crlf
from nbmilter.protocol.smtp_replies import Reply
from nbmilter.storage import Store
from nbmilter.storage.quarantine.messages import LEASE_SECONDS

BYPASS_TOKEN_HEADER = "X-Nbmilter-Pass"
# Postfix 3.11 treats this header like the REQUIRETLS parameter, which it accepts only over TLS.
_REQUIRE_TLS_HEADER = ("Require-TLS-ESMTP", "yes")
_REQUIRE_TLS_LINE = re.compile(rb"(?im)^Require-TLS-ESMTP:[ \t]*yes[ \t]*\r?$")


def create_reinjection_route(settings: Settings, listener: str) -> Route:
    """Return the route into Postfix for mail that was received by `listener`.

    If `listener` is no longer configured, return the route of the one that is.
    """
    proxy = settings.effective_proxy
    if settings.milter and (listener == "milter" or proxy is None):
        return MilterBypassRoute(settings.milter, settings.effective_hostname)
    assert proxy
    return (FrontRoute if proxy.placement == "front" else XforwardRoute)(
        proxy, settings.effective_hostname
    )


async def send_unfiltered(
    route: Route,
    store: Store,
    envelope: Envelope,
    content: Content,
    headers: Sequence[Header],
    *,
    strip: bool,
    authserv_id: str = "",
    subject_tag: str = "",
    timeout_seconds: float = LEASE_SECONDS / 2,
) -> Reply:
    """Send `content` to `envelope.recipients`, bypassing the filter, with `headers` prepended.

    Makes no database call. Raises UpstreamError unless Postfix accepted the message for all
    recipients, and OSError if the key file of the bypass token is unusable.
    """
    if envelope.sender.get_parameter("REQUIRETLS") is not None and not _has_require_tls_header(
        content
    ):
        headers = [*headers, _REQUIRE_TLS_HEADER]
    # These parameters applied to the original SMTP session only.
    envelope = replace(
        envelope, sender=envelope.sender.remove_parameters("SIZE", "AUTH", "REQUIRETLS")
    )
    if isinstance(route, MilterBypassRoute):
        # The milter removes the header, so no recipient or sender sees a token.
        headers = [(BYPASS_TOKEN_HEADER, store.bypass_tokens.issue_token(envelope)), *headers]
    try:
        async with asyncio.timeout(timeout_seconds):
            upstream = await route.replay_envelope(envelope, envelope.recipients)
            reply = await upstream.send_message(
                rewrite_headers(
                    content, headers, strip=strip, authserv_id=authserv_id, subject_tag=subject_tag
                )
            )
    except TimeoutError:
        raise UpstreamError(
            f"Postfix did not accept the message within {timeout_seconds:g} s"
        ) from None
    upstream.quit()
    if not reply.ok:
        raise MessageRefusedError(reply)
    return reply


def _has_require_tls_header(content: Content) -> bool:
    return bool(_REQUIRE_TLS_LINE.search(content, 0, find_header_end(content).offset))


async def send_generated_message(
    settings: Settings, store: Store, sender: str, recipient: str, content: bytes
) -> None:
    """Send a message that nbmilter generated. Raises UpstreamError unless Postfix accepts it."""
    parameters = "" if (sender + recipient).isascii() else " SMTPUTF8"
    addresses = (
        EnvelopeAddress(sender, f"<{sender}>{parameters}"),
        EnvelopeAddress(recipient, f"<{recipient}>"),
    )
    envelope = Envelope(addresses[0], [addresses[1]], LOCAL_CLIENT)
    route = create_reinjection_route(settings, "proxy")
    await send_unfiltered(route, store, envelope, convert_to_crlf(content), [], strip=False)
