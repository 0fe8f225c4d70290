"""The spamd server: accepts connections, and answers one request on each."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

from nbmilter import metrics
from nbmilter.config.spamd import SpamdSettings
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.filtering.policy import Delivery
from nbmilter.filtering.scan_requests import ScanReport, scan_submitted_message
from nbmilter.mail.inferred_envelope import infer_envelope
from nbmilter.mail.spool import CHUNK_BYTES, Content, Spool, iter_chunks
from nbmilter.protocol import spamd as codec
from nbmilter.protocol.spamd import Request, RequestError, Status, Verb
from nbmilter.servers.base import Server
from nbmilter.servers.connections import ConnectionRegistry, TrustedClients, normalize_ip_address
from nbmilter.servers.spamd import replies
from nbmilter.servers.spamd.requests import read_message, read_request_head
from nbmilter.storage.database import StoreError
lazy from nbmilter.servers.spamd.training import apply_tell_request

log = logging.getLogger(__name__)

# Closing with unread input resets the connection, and the client would lose the error reply.
_DISCARD_TIMEOUT_SECONDS = 2


class SpamdServer(Server[SpamdSettings]):
    def __init__(
        self, settings: SpamdSettings, pipeline: Pipeline, connections: ConnectionRegistry
    ) -> None:
        super().__init__(settings, pipeline, connections)
        self._trusted_clients = TrustedClients(settings.trusted_clients)
        self.training_executor = ThreadPoolExecutor(1, "spamd-tell")

    def create_session(self) -> asyncio.BaseProtocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), self._serve_connection)

    async def _serve_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        session = _SpamdSession(self, reader, writer)
        try:
            with suppress(ConnectionError, TimeoutError):
                if error := self._register_session(session, writer):
                    log.warning("refused a spamd connection: %s", error)
                    writer.write(codec.encode_error(error))
                else:
                    await session.serve_request()
                writer.close()
                async with asyncio.timeout(self.settings.timeout):
                    await writer.wait_closed()
        finally:
            writer.transport.abort()
            self.connections.unregister(session)

    def _register_session(
        self, session: _SpamdSession, writer: asyncio.StreamWriter
    ) -> RequestError | None:
        address = ""
        if self.settings.listen.path is None:
            peer = writer.get_extra_info("peername")
            address = normalize_ip_address(peer[0]) if peer else ""
            if not self._trusted_clients.includes(address):
                return RequestError(f"{address} is not in spamd.trusted_clients", Status.EX_NOPERM)
        limit = self.pipeline.settings.current.limits.connections
        if not self.connections.try_register(session, address, limit, limit):
            return RequestError(f"limits.connections ({limit}) reached", Status.EX_TEMPFAIL)
        return None


class _SpamdSession:
    def __init__(
        self, server: SpamdServer, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._server = server
        self._reader = reader
        self._writer = writer

    def close_if_idle(self) -> None:
        """A client connects only to send a request, so no connection is idle."""

    async def serve_request(self) -> None:
        try:
            await self._dispatch_request()
            return
        except RequestError as request_error:
            metrics.ERRORS.add("protocol")
            log.warning("refused a spamd request: %s", request_error)
            error = request_error
        except ConnectionError, TimeoutError:
            raise
        except (StoreError, OSError) as storage_error:
            metrics.ERRORS.add("storage")
            log.error("deferred a spamd request: storage failed: %s", storage_error)
            error = RequestError("storage failed", Status.EX_TEMPFAIL)
        except Exception:
            metrics.ERRORS.add("internal")
            log.exception("deferred a spamd request after an internal error")
            error = RequestError("internal error", Status.EX_TEMPFAIL)
        await self._send_reply(codec.encode_error(error))
        self._writer.write_eof()
        async with asyncio.timeout(_DISCARD_TIMEOUT_SECONDS):
            while await self._reader.read(CHUNK_BYTES):
                pass

    async def _dispatch_request(self) -> None:
        server = self._server
        settings, timeout = server.pipeline.settings.current, server.settings.timeout
        with closing(Spool(settings.state_dir)) as spool:
            try:
                async with asyncio.timeout(timeout):
                    request = await read_request_head(self._reader)
                    if request is None or request.verb is Verb.SKIP:
                        return
                    if request.verb is Verb.PING:
                        self._writer.write(codec.PONG)
                        return
                    if request.verb is Verb.TELL and not server.settings.allow_tell:
                        raise RequestError("TELL needs spamd.allow_tell", Status.EX_UNAVAILABLE)
                    max_bytes = settings.limits.message_size
                    mbox_line = await read_message(self._reader, request, spool, max_bytes)
            except TimeoutError:
                message = f"the request was incomplete after spamd.timeout ({timeout} s)"
                raise RequestError(message, Status.EX_TIMEOUT) from None
            content = spool.get_content()
        if request.verb is Verb.TELL:
            arguments = request, content, settings, server.pipeline.store
            lines = await asyncio.get_running_loop().run_in_executor(
                server.training_executor, apply_tell_request, *arguments
            )
            await self._send_reply(codec.encode_reply_head(lines))
        else:
            await self._answer_scan(request, mbox_line, content)

    async def _answer_scan(self, request: Request, mbox_line: bytes, content: Content) -> None:
        # A user name without a domain is often a service account, such as Exim's `nobody`.
        user = request.user
        envelope = infer_envelope(content, [user] if "@" in user else [], mbox_line)
        if user and not envelope.recipients:
            envelope = infer_envelope(content, [user], mbox_line)
        report = await scan_submitted_message(self._server.pipeline, envelope, content)
        verdict, delivery = replies.build_verdict(report), replies.build_delivery(report)
        body: Content = b""
        omitted_length = 0
        if request.verb in (Verb.PROCESS, Verb.HEADERS):
            body, omitted_length = await report.job.run_scan_step(
                lambda: _process_message(request, report, delivery, mbox_line)
            )
        elif request.verb is Verb.SYMBOLS:
            line_end = "\r\n" if request.version < (1, 3) else ""
            body = f"{','.join(report.result.tests)}{line_end}".encode()
        elif request.verb is Verb.REPORT or (
            request.verb is Verb.REPORT_IFSPAM and verdict.is_spam
        ):
            body = replies.format_report(report)
        length = len(body) - omitted_length
        head = codec.encode_verdict_head(request, **verdict._asdict(), body_length=length)
        report.job.record_disposition(delivery)
        await self._send_reply(head, body, length)

    async def _send_reply(self, head: bytes, body: Content = b"", length: int = 0) -> None:
        chunks = iter_chunks(body, 0, length)
        async with asyncio.timeout(self._server.settings.timeout):
            await self._write_chunk(head + next(chunks, b""))
            for chunk in chunks:
                await self._write_chunk(chunk)

    async def _write_chunk(self, chunk: bytes) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the spamd client closed the connection")
        self._writer.write(chunk)
        await self._writer.drain()


def _process_message(
    request: Request, report: ScanReport, delivery: Delivery, mbox_line: bytes
) -> tuple[Content, int]:
    """Return the edited message, and the length of its end that the reply omits."""
    with closing(Spool(report.job.settings.state_dir)) as spool:
        for chunk in replies.iter_processed_message(report, delivery, mbox_line):
            spool.write(chunk)
        if request.verb is Verb.PROCESS:
            return spool.get_content(), 0
        return spool.get_content(), replies.get_body_length(mbox_line, report.job.content)
