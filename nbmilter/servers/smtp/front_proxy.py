"""The proxy on port 25, in front of Postfix, where every client is untrusted."""

import asyncio
import re
import socket
from email.utils import formatdate

from nbmilter.config.listeners import ProxySettings
from nbmilter.delivery.client_identity import NAME_LOOKUP_FAILED
from nbmilter.delivery.relay_probe import RelayMonitor
from nbmilter.delivery.routes import FrontRoute
from nbmilter.filtering.filter_job import ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.header_rewriting import MAX_ADDED_HEADER_BYTES, Header
from nbmilter.protocol import smtp_replies as replies
from nbmilter.protocol.smtp_replies import Reply
from nbmilter.servers.base import Server
from nbmilter.servers.connections import ConnectionRegistry
from nbmilter.servers.smtp.session import Session, format_size_extension
from nbmilter.servers.smtp.tls import load_certificate
from nbmilter.servers.smtp.transaction import Transaction

_LOOKUP_TIMEOUT_SECONDS = 10
_MAX_COMMANDS = 100  # Per message, not counting RCPT.
_FORWARDED_EXTENSIONS = ("8BITMIME", "SMTPUTF8", "DSN")


class FrontProxy(Server[ProxySettings]):
    """Accepts mail only while a periodic probe shows that Postfix is not an open relay."""

    def __init__(
        self, settings: ProxySettings, pipeline: Pipeline, connections: ConnectionRegistry
    ) -> None:
        super().__init__(settings, pipeline, connections)
        self.route = FrontRoute(settings, pipeline.settings.current.effective_hostname)
        chain = settings.tls_certificate
        self.certificate = load_certificate(chain, settings.tls_key) if chain else None
        self.relay_monitor = RelayMonitor(self.route)

    @property
    def profile(self) -> ListenerProfile:
        """Its limit is Postfix's, minus the margin that `postfix-config` adds for headers."""
        size = self.relay_monitor.postfix_extensions.get("SIZE", "")
        has_limit = size.isdecimal() and int(size) > 2**20
        max_bytes = int(size) - MAX_ADDED_HEADER_BYTES if has_limit else None
        return ListenerProfile("proxy", max_bytes=max_bytes)

    def create_session(self) -> Session:
        return _FrontSession(self)

    async def start(self) -> None:
        await self.relay_monitor.run_probe()

    async def run_background_tasks(self) -> None:
        await self.relay_monitor.run_periodic_probes()


class _FrontSession(Session):
    verbs = (*Session.verbs, "STARTTLS", "VRFY", "XCLIENT", "XFORWARD")

    def __init__(self, proxy: FrontProxy) -> None:
        self._limits = proxy.pipeline.settings.current.limits
        tls = proxy.certificate.get_context() if proxy.certificate else None
        super().__init__(proxy.pipeline, proxy.connections, self._limits.idle_time, tls)
        self._proxy = proxy
        self._client_name: str | None = None
        self._error_count = 0
        self._command_count = 0

    def admit_client(self) -> Reply | None:
        limits = self._limits.connections, self._limits.connections_per_client
        is_admitted = self.connections.try_register(self, self.client_address, *limits)
        return None if is_admitted else replies.TOO_MANY_CONNECTIONS

    def list_extensions(self) -> list[str]:
        size_limit = self._proxy.profile.get_size_limit(self.pipeline.settings.current)
        forwarded = [
            name
            for name in _FORWARDED_EXTENSIONS
            if name in self._proxy.relay_monitor.postfix_extensions
        ]
        tls = ["STARTTLS"] if self.tls_context and not self.is_tls_active else []
        return [format_size_extension(size_limit), "PIPELINING", *forwarded, *tls]

    async def push(self, status: str | bytes) -> None:
        await super().push(status)
        code = int(status[:3])
        # RFC 5321 section 4.5.3.1.10: exceeding the recipient limit is not a client error.
        self._error_count += code >= 400 and code != 452
        self._command_count += 1
        if code == 354:
            self._error_count = self._command_count = 0
        max_command_count = _MAX_COMMANDS + 2 * self._limits.recipients * bool(self.transaction)
        if self._error_count >= self._limits.errors or self._command_count > max_command_count:
            self.disconnect(replies.TOO_MANY_ERRORS)
            raise ConnectionResetError

    async def smtp_STARTTLS(self, arg: str) -> None:
        if self.is_tls_active or self.transaction:
            return await self.send_reply(replies.BAD_SEQUENCE)
        if self.tls_context:
            self.helo = ""  # RFC 3207 section 4.2: discard state from before the handshake.
        await super().smtp_STARTTLS(arg)
        return None

    async def smtp_VRFY(self, arg: str) -> None:
        await self.push("252 2.0.0 Cannot verify the address")

    async def smtp_XCLIENT(self, arg: str | None) -> None:
        await self.send_reply(replies.NOT_AUTHORIZED)

    smtp_XFORWARD = smtp_XCLIENT

    async def smtp_RCPT(self, arg: str | None) -> None:
        if (
            self.transaction
            and len(self.transaction.envelope.recipients) >= self._limits.recipients
        ):
            return await self.send_reply(replies.TOO_MANY_RECIPIENTS)
        return await super().smtp_RCPT(arg)

    async def create_transaction(self, sender: EnvelopeAddress) -> Transaction | Reply:
        proxy = self._proxy
        if not proxy.relay_monitor.is_safe:
            return replies.NOT_ACCEPTING_MAIL
        if self._client_name is None and proxy.settings.uses_xclient:
            self._client_name = await _resolve_client_name(self.client_address)
        client = Client(self.client_address, self.client_port, self._client_name or "", self.helo)
        job = self.pipeline.create_job(Envelope(sender, [], client), proxy.profile)
        return Transaction(job, proxy.route, received_header=self._build_received_header())

    def _build_received_header(self) -> Header:
        """RFC 5321 section 4.4, with the protocol names of RFC 3848."""
        assert self.session
        helo = re.sub(r"[^A-Za-z0-9.:\[\]_-]", "?", self.helo[:255])
        address = f"IPv6:{self.client_address}" if ":" in self.client_address else None
        protocol = "ESMTPS" if self.is_tls_active else "ESMTP"
        return (
            "Received",
            f"from {helo} ([{address or self.client_address}])\r\n\tby {self.hostname} (nbmilter) "
            f"with {protocol if self.session.extended_smtp else 'SMTP'};\r\n"
            f"\t{formatdate(localtime=True)}",
        )


async def _resolve_client_name(address: str) -> str:
    """Return the forward-confirmed hostname of `address`, or "". Postfix trusts it via XCLIENT."""
    if address.startswith("127.") or address == "::1":  # RFC 6303: never asked of the DNS.
        return "localhost" if address in ("127.0.0.1", "::1") else ""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS):
            name, _ = await loop.getnameinfo((address, 0), socket.NI_NAMEREQD)
            records = await loop.getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        is_temporary = isinstance(error, TimeoutError) or error.args[0] == socket.EAI_AGAIN
        return NAME_LOOKUP_FAILED if is_temporary else ""
    return name if name != address and any(entry[4][0] == address for entry in records) else ""
