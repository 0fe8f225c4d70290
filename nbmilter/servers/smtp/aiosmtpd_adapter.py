"""The only module that uses private members of aiosmtpd. Review it when aiosmtpd is upgraded."""

import asyncio
import logging
import ssl
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Iterable
from types import SimpleNamespace
from typing import Any, cast

import aiosmtpd.smtp
from aiosmtpd.smtp import SMTP

from nbmilter.delivery.deadline import Deadline
from nbmilter.protocol import smtp_replies as replies
from nbmilter.protocol.smtp_replies import Reply

MAX_COMMAND_BYTES = (
    4096  # Twice what Postfix accepts, so that Postfix's limit is the effective one.
)

# aiosmtpd logs client input unescaped, and its logging costs time per command even when disabled.
_no_op: Any = "".format  # A built-in that accepts any arguments.
aiosmtpd.smtp.sanitized_log = _no_op
aiosmtpd.smtp.log = cast(
    logging.Logger, SimpleNamespace(debug=_no_op, info=_no_op, warning=_no_op, exception=_no_op)
)


class _EmptyHandler:
    def __dir__(self) -> Iterable[str]:
        return ()


class AiosmtpdAdapter(SMTP, ABC):
    """aiosmtpd's command loop and STARTTLS, with raw stream access and a cheaper idle timeout."""

    line_length_limit = 64 * 1024  # Only the read buffer's size: message lines have no limit.
    command_size_limit = MAX_COMMAND_BYTES
    command_size_limits = defaultdict(lambda: MAX_COMMAND_BYTES)  # noqa: RUF012
    verbs: tuple[str, ...]  # Each is dispatched to the method `smtp_<verb>`.

    def __init__(
        self, hostname: str, idle_timeout_seconds: float, tls_context: ssl.SSLContext | None
    ) -> None:
        super().__init__(
            _EmptyHandler(),
            hostname=hostname,
            ident="ESMTP nbmilter",
            enable_SMTPUTF8=True,
            timeout=idle_timeout_seconds,
            tls_context=tls_context,
            loop=asyncio.get_running_loop(),
        )
        self._smtp_methods = {verb: getattr(self, f"smtp_{verb}") for verb in self.verbs}
        self._idle_deadline = Deadline(idle_timeout_seconds, self._timeout_cb)
        # aiosmtpd cancels this handle when the connection is lost.
        self._timeout_handle = cast(asyncio.TimerHandle, self._idle_deadline)

    def __dir__(self) -> Iterable[str]:
        # aiosmtpd discovers commands by listing every attribute, twice per connection.
        return ()

    @abstractmethod
    def handle_connect(self, address: str, port: int) -> Reply | None:
        """Return None to greet the client, or the reply with which to disconnect it."""

    @abstractmethod
    def handle_disconnect(self) -> None:
        """Release the session's resources. It is called for refused clients too."""

    @property
    def is_connected(self) -> bool:
        return self.transport is not None and not self.transport.is_closing()

    @property
    def is_tls_active(self) -> bool:
        return self._tls_protocol is not None

    async def push(self, status: str | bytes) -> None:
        transport: Any = self.transport
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        transport.write((status.encode() if isinstance(status, str) else status) + b"\r\n")
        if self._paused:  # type: ignore[attr-defined]
            await self._writer.drain()

    def disconnect(self, reply: Reply) -> None:
        if self.is_connected:
            self._writer.write(reply.wire + b"\r\n")
            cast(asyncio.Transport, self.transport).close()

    def close_stream(self) -> None:
        self._writer.close()

    def stop_command_loop(self) -> None:
        self.transport = None  # Cheaper than the task cancellation that aiosmtpd uses.

    def read_chunk(self, max_bytes: int) -> Awaitable[bytes]:
        return self._reader.read(max_bytes)

    def unread_bytes(self, data: bytes) -> None:
        """Put `data` back at the start of the input, for the command loop to read."""
        self._reader._buffer[:0] = data  # type: ignore[attr-defined]

    def restart_idle_timeout(self) -> None:
        self._idle_deadline.restart()

    async def run_uninterrupted[Result](self, operation: Awaitable[Result]) -> Result:
        """Await `operation` with the idle timeout paused, even if the client disconnects."""
        # On a disconnect, aiosmtpd cancels `_handler_coroutine`, so it gets a placeholder.
        task = self._handler_coroutine
        self._handler_coroutine = cast(asyncio.Task[None], self.loop.create_future())
        self._idle_deadline.pause()
        try:
            return await operation
        finally:
            self._handler_coroutine = task
            if self.transport:
                self._idle_deadline.restart()

    async def _handle_client(self) -> None:
        assert self.session
        peer: Any = self.session.peer
        try:
            if peer is None:
                return  # The client has already disconnected.
            if refusal := self.handle_connect(peer[0], peer[1]):
                self.disconnect(refusal)
            else:
                await super()._handle_client()
        except OSError:
            pass  # The client disconnected.
        finally:
            self.handle_disconnect()
            self._smtp_methods.clear()  # Breaks a reference cycle.
            self._writer.close()

    def _reset_timeout(self, duration: float | None = None) -> None:
        self._idle_deadline.restart()

    def _timeout_cb(self) -> None:
        self.disconnect(replies.TIMED_OUT)
        # close() waits for the write buffer to drain, which a client that never reads prevents.
        cast(asyncio.Transport, self._original_transport or self._writer.transport).abort()
