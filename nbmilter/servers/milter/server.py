"""The milter server: accepts connections from Postfix, and dispatches their commands."""

import asyncio
import logging
import socket
from typing import cast

from nbmilter import metrics
from nbmilter.config.correspondents import SubmissionSettings
from nbmilter.config.listeners import MilterSettings
from nbmilter.delivery.routes import REINJECTION_DAEMON_NAME
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.protocol import milter as codec
from nbmilter.protocol.milter import Command, ProtocolError
from nbmilter.servers.base import Server
from nbmilter.servers.connections import ConnectionRegistry, TrustedClients, normalize_ip_address
from nbmilter.servers.milter.message import MilterMessage
from nbmilter.servers.milter.submission import SubmissionMessage

log = logging.getLogger(__name__)

# Before it accepts a report, a submission service sends a policy request to see if nbmilter is up.
_POLICY_REQUEST_PREFIX, _POLICY_REPLY = b"request=smtpd_access_policy\n", b"action=DUNNO\n\n"


class MilterServer(Server[MilterSettings | SubmissionSettings]):
    section_name = "milter"
    message_class: type[MilterMessage | SubmissionMessage] = MilterMessage

    def __init__(
        self,
        settings: MilterSettings | SubmissionSettings,
        pipeline: Pipeline,
        connections: ConnectionRegistry,
    ) -> None:
        super().__init__(settings, pipeline, connections)
        self.trusted_clients = TrustedClients(settings.trusted_clients)
        self.is_tcp = settings.listen.path is None

    def create_session(self) -> asyncio.Protocol:
        return _MilterSession(self)


class SubmissionServer(MilterServer):
    section_name = "submission"
    message_class = SubmissionMessage


class _MilterSession(asyncio.Protocol):
    def __init__(self, server: MilterServer) -> None:
        self._server = server
        self._decoder = codec.Decoder()
        self._is_negotiated = False
        self._needs_reply: frozenset[int] = frozenset()
        self._client = Client()
        self._macros = b""
        self._message: MilterMessage | SubmissionMessage | None = None
        self._response_task: asyncio.Task[None] | None = None
        self._socket: socket.socket | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        server, address = self._server, ""
        if server.is_tcp:
            peer = transport.get_extra_info("peername")
            address = normalize_ip_address(peer[0]) if peer else ""
            if not server.trusted_clients.includes(address):
                log.warning("%s is not in %s.trusted_clients", address, server.section_name)
                transport.close()
                return
            self._socket = transport.get_extra_info("socket")
        limit = server.pipeline.settings.current.limits.connections
        if not server.connections.try_register(self, address, limit, limit):
            log.warning("limits.connections (%d) reached: Postfix will defer a message", limit)
            transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._discard_message()
        if self._response_task is None:
            self._server.connections.unregister(self)

    def close_if_idle(self) -> None:
        if self._message is None and self._response_task is None:
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        replies = []
        try:
            for command, payload in self._decoder.feed(data):
                if command == Command.MACROS:
                    self._macros = payload
                elif reply := self._dispatch_command(command, payload):
                    replies.append(reply)
                if command in self._needs_reply:
                    packet_count = payload.count(0) // 2 if command == Command.HEADER else 1
                    replies.append(codec.CONTINUE * packet_count)
        except ProtocolError as error:
            if not self._is_negotiated and data.startswith(_POLICY_REQUEST_PREFIX):
                self._transport.write(_POLICY_REPLY)
                self._transport.close()
                return
            metrics.ERRORS.add("protocol")
            log.warning("closing a milter connection: %s", error)
            self._transport.abort()
            return
        if self._transport.is_closing():
            return
        if replies:
            self._transport.write(b"".join(replies))
        elif self._message and self._socket:
            # With no reply to carry the ACK, delayed ACK would stall Postfix's next write by 40 ms.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def _dispatch_command(self, command: int, payload: bytes) -> bytes | None:
        if not self._is_negotiated and command != Command.OPTIONS:
            raise ProtocolError(f"command {chr(command)!r} received before SMFIC_OPTNEG")
        match command:
            case Command.HEADER:
                self._require_message().add_headers(codec.build_header_block(payload))
            case Command.BODY:
                self._require_message().add_body(payload)
            case Command.OPTIONS:
                reply, self._needs_reply = codec.negotiate_options(payload)
                self._is_negotiated = True
                return reply
            case Command.CONNECT:
                name, port, address = codec.decode_connect(payload)
                self._client = Client(address, port, name)
            case Command.HELO:
                self._client.helo = codec.decode_strings(payload)[0]
            case Command.MAIL:
                self._discard_message()
                daemon_name = codec.find_macro(self._macros, b"{daemon_name}")
                self._client.login = self._pop_macro(b"{auth_authen}")
                envelope = Envelope(_decode_address(payload), [], self._client)
                self._message = self._server.message_class(self._server.pipeline, envelope)
                self._message.requires_token = daemon_name == REINJECTION_DAEMON_NAME
            case Command.RCPT:
                self._require_message().add_recipient(_decode_address(payload))
            case Command.END_OF_MESSAGE:
                message = self._require_message()
                if self._response_task or not message.envelope.recipients:
                    raise ProtocolError(
                        "SMFIC_BODYEOB received with no recipient or a reply pending"
                    )
                message.add_body(payload)
                message.envelope.queue_id = self._pop_macro(b"i")
                self._message = None
                self._response_task = asyncio.create_task(self._send_response(message))
            case Command.ABORT | Command.RECONNECT:
                self._discard_message()
                self._macros = b""
            case Command.QUIT:
                self._transport.close()
            case Command.DATA | Command.END_OF_HEADERS | Command.UNKNOWN:
                pass
            case _:
                raise ProtocolError(f"unexpected command {chr(command)!r}")
        return None

    async def _send_response(self, message: MilterMessage | SubmissionMessage) -> None:
        try:
            response = await message.build_response()
            if not self._transport.is_closing():
                self._transport.write(response)
        except BaseException:
            self._transport.abort()  # Postfix then defers the message.
            raise
        finally:
            self._response_task = None
            if self._transport.is_closing():
                self._server.connections.unregister(self)

    def _pop_macro(self, name: bytes) -> str:
        """Return macro `name` of the current command, and discard all of its macros."""
        payload, self._macros = self._macros, b""
        return codec.find_macro(payload, name)

    def _require_message(self) -> MilterMessage | SubmissionMessage:
        if self._message is None:
            raise ProtocolError("message data received before SMFIC_MAIL")
        return self._message

    def _discard_message(self) -> None:
        if self._message:
            self._message.close()
            self._message = None


def _decode_address(payload: bytes) -> EnvelopeAddress:
    return EnvelopeAddress.parse(payload[:-1].replace(b"\0", b" ").decode(errors="surrogateescape"))
