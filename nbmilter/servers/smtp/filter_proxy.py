"""The proxy behind Postfix: as its `smtpd_proxy_filter`, or as its `content_filter`."""

import logging

from nbmilter.config.listeners import ProxySettings
from nbmilter.delivery.client_identity import (
    XFORWARD_ATTRIBUTES,
    decode_xforward_value,
    parse_xforward_client,
)
from nbmilter.delivery.routes import XforwardRoute
from nbmilter.filtering.filter_job import ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.protocol import smtp_replies as replies
from nbmilter.protocol.smtp_replies import Reply
from nbmilter.servers.base import Server
from nbmilter.servers.connections import ConnectionRegistry, TrustedClients
from nbmilter.servers.smtp.session import Session, format_size_extension
from nbmilter.servers.smtp.transaction import BeforeQueueTransaction, Transaction
from nbmilter.util.parallel import get_default_process_count

log = logging.getLogger(__name__)

# Postfix times out its own clients, and sends nothing while it waits for a slow one.
_IDLE_TIMEOUT_SECONDS = 3600
_EXTENSIONS = ["PIPELINING", "8BITMIME", "SMTPUTF8", "DSN", f"XFORWARD {XFORWARD_ATTRIBUTES}"]
_KNOWN_ATTRIBUTES = frozenset(XFORWARD_ATTRIBUTES.split())


class FilterProxy(Server[ProxySettings]):
    def __init__(
        self, settings: ProxySettings, pipeline: Pipeline, connections: ConnectionRegistry
    ) -> None:
        super().__init__(settings, pipeline, connections)
        root_settings = pipeline.settings.current
        worker_count = root_settings.workers or get_default_process_count()
        self.route = XforwardRoute(settings, root_settings.effective_hostname, worker_count)
        self.trusted_clients = TrustedClients(settings.trusted_clients)
        self.profile = ListenerProfile("proxy", settings.may_refuse)

    def create_session(self) -> Session:
        return _FilterSession(self)


class _FilterSession(Session):
    verbs = (*Session.verbs, "XFORWARD")

    def __init__(self, proxy: FilterProxy) -> None:
        super().__init__(proxy.pipeline, proxy.connections, _IDLE_TIMEOUT_SECONDS)
        self._proxy = proxy
        self._xforward: dict[str, str] = {}

    def admit_client(self) -> Reply | None:
        if not self._proxy.trusted_clients.includes(self.client_address):
            log.warning("%s is not in proxy.trusted_clients", self.client_address)
            return replies.UNTRUSTED_CLIENT
        limit = self.pipeline.settings.current.limits.connections
        is_admitted = self.connections.try_register(self, self.client_address, limit, limit)
        return None if is_admitted else replies.TOO_MANY_CONNECTIONS

    def list_extensions(self) -> list[str]:
        size_limit = self._proxy.profile.get_size_limit(self.pipeline.settings.current)
        return [format_size_extension(size_limit), *_EXTENSIONS]

    def reset_transaction(self) -> None:
        super().reset_transaction()
        self._xforward = {}  # XFORWARD attributes apply to one transaction.

    async def smtp_XFORWARD(self, arg: str | None) -> None:
        if self.transaction:
            return await self.send_reply(replies.BAD_SEQUENCE)
        if not arg:
            return await self.send_reply(replies.BAD_SYNTAX)
        for attribute in arg.split():
            name, _, value = attribute.partition("=")
            if value and name.upper() in _KNOWN_ATTRIBUTES:
                self._xforward[name.upper()] = value
        return await self.send_reply(replies.OK)

    async def create_transaction(self, sender: EnvelopeAddress) -> Transaction:
        proxy, xforward = self._proxy, self._xforward
        client = parse_xforward_client(xforward)
        if not client.address and decode_xforward_value(xforward, "SOURCE") == "LOCAL":
            client.address = "127.0.0.1"  # Submitted with sendmail(1). A milter sees this address.
        envelope = Envelope(sender, [], client, decode_xforward_value(xforward, "IDENT"))
        job = self.pipeline.create_job(envelope, proxy.profile)
        transaction_class = BeforeQueueTransaction if proxy.profile.may_refuse else Transaction
        return transaction_class(job, proxy.route, xforward=xforward)
