"""Reinjection routes into Postfix. Each begins a transaction as the original client."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from nbmilter.config.listeners import MilterSettings, ProxySettings
from nbmilter.config.values import Address, SocketAddress
from nbmilter.delivery.client_identity import (
    build_attribute_commands,
    build_proxy_header,
    encode_client_attributes,
)
from nbmilter.delivery.smtp_client import EnvelopeRefusedError, Upstream, UpstreamError
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.protocol.smtp_replies import Reply

# The value of the {daemon_name} macro by which the milter recognizes its reinjection listener.
REINJECTION_DAEMON_NAME = "nbmilter-reinjection"
# The source address for `milter.upstream`, because Postfix and DKIM milters treat mail from
# 127.0.0.1 as internal.
RELEASE_SOURCE = "127.0.0.77"
# An idle connection occupies an smtpd process, of which Postfix allows 100 by default.
MAX_IDLE_CONNECTIONS = 32  # For all workers together.
_POOL_SECONDS = 5
_FALLBACK_TIMEOUT_SECONDS = 3  # A firewall may drop packets to a port that has no listener.
MILTER_TIMEOUT_SECONDS = 90


class Route(ABC):
    @abstractmethod
    async def begin_transaction(
        self, envelope: Envelope, xforward: dict[str, str] | None = None
    ) -> tuple[Upstream, Reply]:
        """Connect and send MAIL. `xforward` has the XFORWARD attributes received, if any."""

    def release_connection(self, upstream: Upstream) -> None:
        """Release a connection after it has delivered a message."""
        upstream.quit()

    async def replay_envelope(
        self,
        envelope: Envelope,
        recipients: Sequence[EnvelopeAddress],
        xforward: dict[str, str] | None = None,
    ) -> Upstream:
        """Send MAIL and every RCPT. Raises UpstreamError if Postfix refuses any of them."""
        upstream, reply = await self.begin_transaction(envelope, xforward)
        last_address = envelope.sender
        for recipient in recipients:
            if reply.ok:
                last_address = recipient
                reply = await upstream.send_command(f"RCPT TO:{recipient.as_sent}")
        if not reply.ok:
            upstream.quit()
            raise EnvelopeRefusedError(last_address.address, reply)
        return upstream


class XforwardRoute(Route):
    """Route to a listener that trusts nbmilter, because Postfix has checked the client already."""

    def __init__(self, proxy: ProxySettings, hostname: str, worker_count: int = 1) -> None:
        self._proxy = proxy
        self._hostname = hostname
        self._max_idle_count = MAX_IDLE_CONNECTIONS // worker_count
        self._idle_connections: dict[Upstream, float] = {}  # Values are monotonic expiry times.
        self._is_expiry_scheduled = False

    async def begin_transaction(
        self, envelope: Envelope, xforward: dict[str, str] | None = None
    ) -> tuple[Upstream, Reply]:
        upstream, (reply,) = await self.send_envelope(envelope, xforward)
        return upstream, reply

    async def send_envelope(
        self, envelope: Envelope, xforward: dict[str, str] | None, *recipients: EnvelopeAddress
    ) -> tuple[Upstream, list[Reply]]:
        """Connect, and return the replies to MAIL and to a RCPT for each of `recipients`."""
        attributes = encode_client_attributes(envelope.client) if xforward is None else xforward
        commands = [f"MAIL FROM:{envelope.sender.as_sent}"]
        commands += [f"RCPT TO:{recipient.as_sent}" for recipient in recipients]
        while self._idle_connections:
            upstream, _ = self._idle_connections.popitem()
            if upstream.is_usable:
                try:
                    return upstream, await _send_with_xforward(upstream, attributes, commands)
                except UpstreamError:
                    break  # Postfix may have restarted since, so try a new connection.
            upstream.quit()
        upstream = await Upstream.connect(self._proxy.upstream, self._proxy.upstream_timeout)
        await exchange_greeting(upstream, self._hostname)
        return upstream, await _send_with_xforward(upstream, attributes, commands)

    def release_connection(self, upstream: Upstream) -> None:
        if len(self._idle_connections) >= self._max_idle_count:
            upstream.quit()
            return
        self._idle_connections[upstream] = time.monotonic() + _POOL_SECONDS
        if not self._is_expiry_scheduled:  # One shared timer is cheaper than one per message.
            self._close_expired_connections()

    def _close_expired_connections(self) -> None:
        for upstream in [
            connection
            for connection, expires_at in self._idle_connections.items()
            if expires_at <= time.monotonic()
        ]:
            del self._idle_connections[upstream]
            upstream.quit()
        self._is_expiry_scheduled = bool(self._idle_connections)
        if self._idle_connections:
            delay_seconds = min(self._idle_connections.values()) - time.monotonic()
            asyncio.get_running_loop().call_later(delay_seconds, self._close_expired_connections)


async def _send_with_xforward(
    upstream: Upstream, attributes: dict[str, str], commands: list[str]
) -> list[Reply]:
    """Send `attributes` and `commands`, in one write if possible. Return the commands' replies."""
    supported_attributes = upstream.extensions.get("XFORWARD", "")
    lines = build_attribute_commands("XFORWARD", attributes, supported_attributes) + commands
    if "PIPELINING" in upstream.extensions:
        upstream.send_lines(*lines)
        replies = [await upstream.read_final_reply() for _ in lines]
    else:
        replies = [await upstream.send_command(line) for line in lines]
    # XFORWARD affects only Postfix's log, so its refusal does not defer the message.
    return replies[-len(commands) :]


class FrontRoute(Route):
    """Route to a listener that needs the original client's address to enforce relay control."""

    def __init__(self, proxy: ProxySettings, hostname: str) -> None:
        self._proxy = proxy
        self._hostname = hostname
        path = proxy.effective_upstream_socket
        self._socket_address = SocketAddress(str(path)) if path else None

    async def begin_transaction(
        self, envelope: Envelope, xforward: dict[str, str] | None = None
    ) -> tuple[Upstream, Reply]:
        # Mail that was quarantined under another placement may have no client address.
        proxy, client = (
            self._proxy,
            envelope.client if envelope.client.address else UNTRUSTED_CLIENT,
        )
        upstream = await _connect_with_fallback(
            self._socket_address, proxy.upstream, proxy.upstream_timeout
        )
        if proxy.uses_xclient:
            await exchange_greeting(upstream, self._hostname)
            await _send_xclient(upstream, client, self._hostname)
        else:
            upstream.send_lines(build_proxy_header(client, proxy.listen.port))
            # A listener that expects no PROXY header sends its greeting and then an error reply,
            # which is read as the reply to EHLO.
            await exchange_greeting(
                upstream, client.helo or self._hostname, "the PROXY header or EHLO"
            )
        return upstream, await upstream.send_command(f"MAIL FROM:{envelope.sender.as_sent}")


class MilterBypassRoute(Route):
    """Route to `milter.reinjection`, with the privileges of the message's original client.

    Mail that nbmilter generated goes to `milter.upstream`, where a DKIM milter can sign it. So does
    all mail while Postfix has no reinjection listener.
    """

    def __init__(self, milter: MilterSettings, hostname: str) -> None:
        self._milter = milter
        self._hostname = hostname

    async def begin_transaction(
        self, envelope: Envelope, xforward: dict[str, str] | None = None
    ) -> tuple[Upstream, Reply]:
        milter = self._milter
        if envelope.client is LOCAL_CLIENT:
            upstream = await Upstream.connect(milter.upstream, MILTER_TIMEOUT_SECONDS)
            await exchange_greeting(upstream, self._hostname)
        else:
            source = get_release_source(milter.upstream)
            upstream = await _connect_with_fallback(
                milter.reinjection_address, milter.upstream, MILTER_TIMEOUT_SECONDS, source
            )
            await exchange_greeting(upstream, self._hostname)
            if "XCLIENT" in upstream.extensions or upstream.address != milter.upstream:
                client = envelope.client if envelope.client.address else UNTRUSTED_CLIENT
                await _send_xclient(upstream, client, self._hostname)
            elif source is None or await _is_relay_permitted(upstream):
                raise upstream.abort(
                    "would trust released mail as the site's own. Add the listener "
                    f"{milter.reinjection_address} from `nbmilter postfix-config` to master.cf"
                )
        return upstream, await upstream.send_command(f"MAIL FROM:{envelope.sender.as_sent}")


LOCAL_CLIENT = Client("127.0.0.1", name="localhost")
# Both are reserved for examples (RFC 5737, RFC 2606). They are only named, never contacted.
UNTRUSTED_CLIENT = Client("192.0.2.1", 25000, helo="relay-probe.invalid")
EXTERNAL_RCPT_COMMAND = "RCPT TO:<nbmilter@relay-probe.invalid>"


def get_release_source(upstream: Address) -> str | None:
    return RELEASE_SOURCE if upstream.host.startswith("127.") else None


async def _connect_with_fallback(
    preferred: Address | None,
    fallback: Address,
    timeout_seconds: float,
    fallback_source: str | None = None,
) -> Upstream:
    """Connect to `preferred`, or to `fallback` if `preferred` is None or unreachable."""
    first_error = ""
    if preferred:
        try:
            return await Upstream.connect(
                preferred, timeout_seconds, connect_timeout_seconds=_FALLBACK_TIMEOUT_SECONDS
            )
        except UpstreamError as error:
            first_error = f"{error}, and "
    try:
        return await Upstream.connect(fallback, timeout_seconds, source=fallback_source)
    except UpstreamError as error:
        raise UpstreamError(f"{first_error}{error}") from error


async def _is_relay_permitted(upstream: Upstream) -> bool:
    await upstream.send_command("MAIL FROM:<>")
    reply = await upstream.send_command(EXTERNAL_RCPT_COMMAND)
    await upstream.send_command("RSET")
    # Only this text proves that the client is untrusted: another restriction may have refused
    # first.
    return b"Relay access denied" not in reply.wire


async def exchange_greeting(upstream: Upstream, name: str, step: str = "EHLO") -> None:
    await upstream.expect_reply(220, "the connection")
    if not (reply := await upstream.send_ehlo(name)).ok:
        raise upstream.abort(f"refused {step}: {reply}")


async def _send_xclient(upstream: Upstream, client: Client, hostname: str) -> None:
    supported_names = upstream.extensions.get("XCLIENT", "").upper().split()
    if "ADDR" not in supported_names:
        raise upstream.abort(
            "does not offer XCLIENT to nbmilter: see smtpd_authorized_xclient_hosts"
        )
    # A single command, because the new client identity is not authorized to send XCLIENT.
    attributes = [
        f"{name}={value}"
        for name, value in encode_client_attributes(client).items()
        if name in supported_names
    ]
    upstream.send_lines(f"XCLIENT {' '.join(attributes)}")
    await exchange_greeting(upstream, client.helo or hostname)
