"""Checks of the reinjection routes, relay control and the TLS certificate."""

import asyncio
import time
from collections.abc import Iterator
from pathlib import Path

from nbmilter.config.listeners import ProxySettings
from nbmilter.config.root import Settings
from nbmilter.delivery.reinjection import create_reinjection_route
from nbmilter.delivery.relay_probe import probe_open_relay
from nbmilter.delivery.routes import UNTRUSTED_CLIENT, FrontRoute, XforwardRoute
from nbmilter.delivery.smtp_client import UpstreamError
from nbmilter.diagnostics.finding import APPLY_POSTFIX_CONFIG, Finding
from nbmilter.errors import UserError
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.header_rewriting import MAX_ADDED_HEADER_BYTES
from nbmilter.servers.smtp.tls import Certificate

_CERTIFICATE_WARNING_DAYS = 14


def check_proxy(
    settings: Settings, proxy: ProxySettings, postfix_limit: str | None
) -> Iterator[Finding]:
    finding, extensions = check_reinjection_route(settings, "proxy")
    yield finding
    upstream_limit = int(extensions.get("SIZE") or 0)
    if (
        upstream_limit
        and postfix_limit
        and not 0 < int(postfix_limit) <= upstream_limit - MAX_ADDED_HEADER_BYTES
    ):
        text = f"{proxy.upstream} has no room for nbmilter's headers on mail near the size limit"
        yield Finding("warning", "size", text, APPLY_POSTFIX_CONFIG)
    if proxy.placement == "front":
        try:
            asyncio.run(probe_open_relay(FrontRoute(proxy, settings.effective_hostname)))
            yield Finding("ok", "relay", "Postfix gets each client's address, and refuses to relay")
        except UserError as error:
            fix = f"{APPLY_POSTFIX_CONFIG} Check mynetworks and smtpd_relay_restrictions."
            yield Finding("problem", "relay", str(error), fix)
    else:
        public_networks = [
            str(network) for network in proxy.trusted_clients if not network.range.is_private
        ]
        if public_networks and not proxy.listen.is_loopback:
            text = f"{', '.join(public_networks)} can relay through the proxy"
            fix = "Keep only your Postfix hosts in `proxy.trusted_clients`."
            yield Finding("warning", "relay", text, fix)
        else:
            yield Finding("ok", "relay", "only `proxy.trusted_clients` can use the proxy")
    if proxy.tls_certificate:
        yield _check_certificate(proxy.tls_certificate, proxy.tls_key)


def _check_certificate(chain: Path, key: Path | None) -> Finding:
    try:
        remaining_days = (Certificate(chain, key).get_expiry_timestamp() - time.time()) // 86400
    except UserError as error:
        return Finding("problem", "tls", str(error), "Check the files, and who may read them.")
    if remaining_days < _CERTIFICATE_WARNING_DAYS:
        text = "has expired" if remaining_days < 0 else f"expires in {remaining_days:.0f} days"
        return Finding("warning", "tls", f"the certificate {text}", "Renew it.")
    return Finding("ok", "tls", f"the certificate is valid for {remaining_days:.0f} days")


def check_reinjection_route(settings: Settings, listener: str) -> tuple[Finding, dict[str, str]]:
    """Send MAIL on the reinjection route of `listener`. Also return Postfix's extensions."""
    topic, mail_kind = (
        ("release", "released") if listener == "milter" else ("upstream", "filtered and released")
    )

    async def send_mail_command() -> tuple[Finding, dict[str, str]]:
        envelope = Envelope(EnvelopeAddress.parse("<>"), client=UNTRUSTED_CLIENT)
        route = create_reinjection_route(settings, listener)
        upstream, reply = await route.begin_transaction(envelope)
        upstream.quit()
        if isinstance(route, XforwardRoute) and "XFORWARD" not in upstream.extensions:
            raise UpstreamError(
                f"Postfix at {upstream.address} does not offer XFORWARD to nbmilter: it is not the "
                "reinjection listener, or smtpd_authorized_xforward_hosts lacks nbmilter's "
                "address"
            )
        if not reply.ok:
            raise UpstreamError(f"Postfix at {upstream.address} answered {reply}")
        text = f"Postfix at {upstream.address} is ready for {mail_kind} mail"
        return Finding("ok", topic, text), upstream.extensions

    try:
        return asyncio.run(send_mail_command())
    except UserError as error:
        return Finding(
            "problem", topic, str(error), f"Check `{listener}.upstream`. {APPLY_POSTFIX_CONFIG}"
        ), {}
