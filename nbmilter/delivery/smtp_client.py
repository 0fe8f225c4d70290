"""An SMTP client that relays commands and replies byte for byte."""

import asyncio
import re
from collections import deque
from collections.abc import Iterable
from typing import cast

from nbmilter.config.values import Address, SocketAddress
from nbmilter.delivery.deadline import Deadline
from nbmilter.delivery.throttling import yield_to_event_loop
from nbmilter.errors import UnavailableError
from nbmilter.protocol.smtp_data import encode_data
from nbmilter.protocol.smtp_replies import Reply

_REPLY = re.compile(rb"((?:[2-5]\d\d-[^\r\n]*+\r\n)*([2-5]\d\d)(?: [^\r\n]*+)?)\r\n")
_BYTE_COUNT = re.compile(rb" \d++ bytes(?= queued as )")
_MAX_REPLY_BYTES = 64 * 1024
_TIMED_OUT = "timed out"


class UpstreamError(UnavailableError):
    """Postfix is unreachable, timed out or violated the protocol. The client gets a 4xx reply."""


class DisconnectedBeforeDataError(UpstreamError):
    """Postfix disconnected before it received any content, so a retry causes no duplicate."""


class EnvelopeRefusedError(UpstreamError):
    """Postfix refused the sender or the recipient `address` with `reply`, a 4xx or a 5xx."""

    def __init__(self, address: str, reply: Reply) -> None:
        super().__init__(f"Postfix refused <{address}>: {reply}")
        self.reply = reply


class MessageRefusedError(UpstreamError):
    """Postfix refused a message's content with `reply`, a 4xx or a 5xx."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(f"Postfix refused the message: {reply}")
        self.reply = reply


class Upstream(asyncio.Protocol):
    """One SMTP connection to Postfix. It is closed after any UpstreamError."""

    def __init__(self, address: Address, timeout_seconds: float) -> None:
        self.address = address
        self.extensions: dict[str, str] = {}
        self._deadline = Deadline(timeout_seconds, lambda: self.abort(_TIMED_OUT))
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport
        self._buffer = b""
        self._replies: deque[Reply] = deque()
        self._waiter: asyncio.Future[None] | None = None
        self._failure = ""
        self._is_paused = False

    @classmethod
    async def connect(
        cls,
        address: Address,
        timeout_seconds: float,
        *,
        source: str | None = None,
        connect_timeout_seconds: float | None = None,
    ) -> Upstream:
        upstream = cls(address, timeout_seconds)
        try:
            async with asyncio.timeout(connect_timeout_seconds or timeout_seconds):
                if isinstance(address, SocketAddress) and address.path:
                    await upstream._loop.create_unix_connection(lambda: upstream, address.path)
                else:
                    await upstream._loop.create_connection(
                        lambda: upstream,
                        address.host,
                        address.port,
                        local_addr=(source, 0) if source else None,
                    )
        except OSError as error:
            cause = error.strerror or str(error) or "timed out"
            raise UpstreamError(f"can't connect to Postfix at {address}: {cause}") from error
        return upstream

    @property
    def is_usable(self) -> bool:
        """False after a failure or an unsolicited reply, such as the 421 of an idle timeout."""
        return not (self._failure or self._replies or self._buffer)

    def send_lines(self, *lines: str) -> None:
        self.write("\r\n".join((*lines, "")).encode(errors="surrogateescape"))

    def write(self, data: bytes) -> None:
        if not self._failure:
            self._transport.write(data)

    async def read_reply(self) -> Reply:
        while not self._replies:
            await self._wait_for_event()
        reply = self._replies.popleft()
        if reply.code == 421:
            raise self.abort(f"is closing the connection: {reply}")
        return reply

    async def send_command(self, line: str) -> Reply:
        self.send_lines(line)
        return await self.read_final_reply()

    async def read_final_reply(self) -> Reply:
        """Read the reply to a command that has no intermediate 3xx reply."""
        reply = await self.read_reply()
        if reply.code // 100 == 3:
            raise self.abort(f"sent an unexpected 3xx reply: {reply}")
        return reply

    async def expect_reply(self, code: int, step: str) -> Reply:
        reply = await self.read_reply()
        if reply.code != code:
            raise self.abort(f"refused {step}: {reply}")
        return reply

    async def send_ehlo(self, name: str) -> Reply:
        reply = await self.send_command(f"EHLO {name}")
        lines = (line[4:].partition(" ") for line in reply.wire.decode("latin-1").split("\r\n")[1:])
        self.extensions = {keyword.upper(): arguments for keyword, _, arguments in lines}
        return reply

    async def send_message(self, chunks: Iterable[bytes]) -> Reply:
        self.send_lines("DATA")
        try:
            reply = await self.read_reply()
        except UpstreamError as error:
            if self._failure == _TIMED_OUT:
                raise
            raise DisconnectedBeforeDataError(str(error)) from error
        if reply.code >= 400:
            return reply
        if reply.code != 354:
            raise self.abort(f"sent an unexpected reply to DATA: {reply}")
        for index, data in enumerate(encode_data(chunks)):
            if index:
                await yield_to_event_loop()
            while self._is_paused or self._failure:
                await self._wait_for_event()
            if self._replies:
                raise self.abort(f"replied before the end of DATA: {self._replies[0]}")
            self.write(data)
        return await self._read_content_reply()

    async def send_last_chunk(self, content: bytes) -> Reply:
        """Send the whole `content` with BDAT (RFC 3030), which saves the round trip of DATA."""
        self.write(b"BDAT %d LAST\r\n%b" % (len(content), content))
        reply = await self._read_content_reply()
        # The byte count would tell the sender which headers were added, and so the verdict.
        return Reply(reply.code, _BYTE_COUNT.sub(b"", reply.wire))

    async def _read_content_reply(self) -> Reply:
        reply = await self.read_reply()
        if reply.code != 250 and reply.code < 400:
            raise self.abort(f"sent an unexpected reply to the end of DATA: {reply}")
        return reply

    def quit(self) -> None:
        """Send QUIT and close. Call only between commands, or QUIT becomes message content."""
        if not self._failure:
            self.send_lines("QUIT")
            self._failure = "was disconnected by QUIT"
            self._transport.close()

    def abort(self, failure: str) -> UpstreamError:
        """Close the connection, and return an error that describes `failure`."""
        self._failure = self._failure or failure
        self._transport.abort()
        self._wake_waiter()
        return UpstreamError(f"Postfix at {self.address} {failure}")

    async def _wait_for_event(self) -> None:
        if self._failure:
            raise self.abort(self._failure)
        self._waiter = self._loop.create_future()
        self._deadline.restart()
        try:
            await self._waiter
        except asyncio.CancelledError:
            self.abort("was disconnected because the command was cancelled")
            raise
        finally:
            self._deadline.pause()

    def _wake_waiter(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while self._buffer and (match := _REPLY.match(self._buffer)):
            self._replies.append(Reply(int(match[2]), match[1]))
            self._buffer = self._buffer[match.end() :]
        is_malformed = self._buffer.endswith(b"\n") and not _REPLY.match(self._buffer + b"250\r\n")
        if is_malformed or len(self._buffer) + len(self._replies) > _MAX_REPLY_BYTES:
            self.abort("sent a malformed SMTP reply")
        self._wake_waiter()

    def connection_lost(self, exc: Exception | None) -> None:
        self._failure = self._failure or "closed the connection"
        self._deadline.cancel()
        self._wake_waiter()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._wake_waiter()
