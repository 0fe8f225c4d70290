"""One client connection to the proxy. Addresses and content are forwarded unparsed."""

import asyncio
import logging
import ssl
from abc import abstractmethod
from collections.abc import Awaitable

from aiosmtpd.smtp import TLSSetupException

from nbmilter import metrics
from nbmilter.delivery.throttling import yield_to_event_loop
from nbmilter.filtering.filter_job import FilterJob
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.mail.envelope import EnvelopeAddress
from nbmilter.mail.spool import CHUNK_BYTES, Spool
from nbmilter.protocol import smtp_replies as replies
from nbmilter.protocol.smtp_data import DataDecoder
from nbmilter.protocol.smtp_replies import Reply
from nbmilter.servers.connections import ConnectionRegistry, normalize_ip_address
from nbmilter.servers.smtp.aiosmtpd_adapter import AiosmtpdAdapter
from nbmilter.servers.smtp.transaction import Transaction

log = logging.getLogger(__name__)

_CONNECTION_ERRORS = (OSError, TLSSetupException, asyncio.IncompleteReadError)


class Session(AiosmtpdAdapter):
    """The commands of all placements. Subclasses admit clients, and select the upstream route."""

    verbs: tuple[str, ...] = ("HELO", "EHLO", "MAIL", "RCPT", "DATA", "RSET", "NOOP", "QUIT")

    def __init__(
        self,
        pipeline: Pipeline,
        connections: ConnectionRegistry,
        idle_timeout_seconds: float,
        tls_context: ssl.SSLContext | None = None,
    ) -> None:
        hostname = pipeline.settings.current.effective_hostname
        super().__init__(hostname, idle_timeout_seconds, tls_context)
        self.pipeline = pipeline
        self.connections = connections
        self.client_address = ""
        self.client_port = 0
        self.helo = ""
        self.transaction: Transaction | None = None
        self._no_transaction_reply = replies.BAD_SEQUENCE

    @abstractmethod
    def admit_client(self) -> Reply | None:
        """Register the session in `connections`, or return the reply that refuses the client."""

    @abstractmethod
    def list_extensions(self) -> list[str]:
        """Return the EHLO keywords, with their parameters."""

    @abstractmethod
    async def create_transaction(self, sender: EnvelopeAddress) -> Transaction | Reply:
        """Return a transaction for MAIL FROM `sender`, or the reply that refuses it."""

    def handle_connect(self, address: str, port: int) -> Reply | None:
        self.client_address, self.client_port = normalize_ip_address(address), port
        return self.admit_client()

    def handle_disconnect(self) -> None:
        self.reset_transaction()
        self.connections.unregister(self)

    def send_reply(self, reply: Reply) -> Awaitable[None]:
        return self.push(reply.wire)

    def close_if_idle(self) -> None:
        if self.transaction is None:
            self.disconnect(replies.SHUTTING_DOWN)

    def reset_transaction(self) -> None:
        if self.transaction:
            self.transaction.close()
            self.transaction.job.close()
        self.transaction = None
        self._no_transaction_reply = replies.BAD_SEQUENCE

    async def handle_exception(self, error: Exception) -> str:
        """Reply with a 4xx. aiosmtpd's default is a 500, which would bounce the message."""
        self.reset_transaction()
        self._no_transaction_reply = replies.LOCAL_ERROR
        if not self.is_connected or isinstance(error, _CONNECTION_ERRORS):
            self.close_stream()
        else:
            metrics.ERRORS.add("internal")
            log.error("deferred an SMTP command after an internal error", exc_info=error)
        return str(replies.LOCAL_ERROR)

    async def smtp_HELO(self, hostname: str) -> None:
        await self._reply_to_hello(hostname, [], is_extended=False)

    async def smtp_EHLO(self, hostname: str) -> None:
        await self._reply_to_hello(hostname, self.list_extensions(), is_extended=True)

    async def _reply_to_hello(
        self, name: str | None, extensions: list[str], *, is_extended: bool
    ) -> None:
        if not name:
            return await self.send_reply(replies.BAD_SYNTAX)
        assert self.session
        self.reset_transaction()
        self.helo, self.session.extended_smtp = name, is_extended
        *lines, last = self.hostname, *extensions
        return await self.push("".join([f"250-{line}\r\n" for line in lines]) + f"250 {last}")

    async def smtp_MAIL(self, arg: str | None) -> None:
        if self.connections.is_stopping:
            return self.disconnect(replies.SHUTTING_DOWN)
        if self.transaction or not self.helo:
            return await self.send_reply(replies.BAD_SEQUENCE)
        if not arg or arg[:5].upper() != "FROM:":
            return await self.send_reply(replies.BAD_SYNTAX)
        reply = await self.create_transaction(EnvelopeAddress.parse(arg[5:]))
        if isinstance(reply, Transaction):
            self.transaction = reply
            reply = await reply.send_mail_command()
        if not reply.ok:
            self.reset_transaction()
        if reply.code // 100 == 4:
            # A pipelining client has already sent RCPT and DATA, which must not get a 5xx.
            self._no_transaction_reply = reply
        return await self.send_reply(reply)

    async def smtp_RCPT(self, arg: str | None) -> None:
        if not self.transaction:
            return await self.send_reply(self._no_transaction_reply)
        if not arg or arg[:3].upper() != "TO:":
            return await self.send_reply(replies.BAD_SYNTAX)
        return await self.send_reply(
            await self.transaction.add_recipient(EnvelopeAddress.parse(arg[3:]))
        )

    async def smtp_RSET(self, arg: str) -> None:
        self.reset_transaction()
        await self.send_reply(replies.OK)

    async def smtp_QUIT(self, arg: str) -> None:
        self.disconnect(replies.BYE)
        self.stop_command_loop()

    async def smtp_DATA(self, arg: str) -> None:
        transaction = self.transaction
        if not transaction:
            return await self.send_reply(self._no_transaction_reply)
        if not transaction.envelope.recipients:
            return await self.send_reply(transaction.get_no_recipients_reply())
        await self.push(b"354 End data with <CR><LF>.<CR><LF>")
        spool = transaction.job.create_spool()
        try:
            await self._read_message(spool, transaction.job)
        except BaseException:
            spool.close()
            raise
        reply = await self.run_uninterrupted(transaction.filter_message(spool))
        self.reset_transaction()
        return await self.send_reply(reply)

    async def _read_message(self, spool: Spool, job: FilterJob) -> None:
        decoder, has_header = DataDecoder(), False
        while True:
            if not (data := await self.read_chunk(CHUNK_BYTES)):
                raise ConnectionResetError
            spool.write(decoder.feed(data))
            if decoder.leftover is not None:
                self.unread_bytes(decoder.leftover)
                return
            if not has_header and b"\r\n\r\n" in data:
                has_header = True
                job.start_header_checks(spool)
            self.restart_idle_timeout()
            if spool.size > CHUNK_BYTES:
                await yield_to_event_loop()


def format_size_extension(size_limit: int | None) -> str:
    """Return the EHLO keyword of RFC 1870, which has no parameter if there is no limit."""
    return f"SIZE {size_limit}" if size_limit else "SIZE"
