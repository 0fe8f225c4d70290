"""Parser processes, which start on first use and are reused until one fails.

They are not `multiprocessing` processes, which a pool worker cannot start.
"""

import atexit
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress

import msgspec

from nbmilter.mail.attachments.content import MAX_RECORD_BYTES, NO_CONTENT, AttachmentContent
from nbmilter.mail.attachments.framing import receive_frame, send_frame

log = logging.getLogger(__name__)

MAX_MEMORY_BYTES = 512 << 20
MAX_CPU_SECONDS = 3.0
TIMEOUT_SECONDS = 15.0


class _ParserProcess:
    def __init__(self) -> None:
        self.connection, child_connection = socket.socketpair()
        self.connection.settimeout(TIMEOUT_SECONDS)
        module = f"{__package__}.parser_main"
        with child_connection:
            self.process = subprocess.Popen(
                [sys.executable, "-BPm", module, str(MAX_MEMORY_BYTES), str(MAX_CPU_SECONDS)],
                stdin=child_connection.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # Other variables may contain secrets.
                env={
                    name: value
                    for name, value in os.environ.items()
                    if name.startswith(("PYTHON", "LD_")) or name == "HOME"
                },
                start_new_session=True,
            )

    def parse(self, file_format: str, charset: str, chunks: Iterable[bytes]) -> AttachmentContent:
        send_frame(self.connection, f"{file_format} {charset}".encode())
        for chunk in filter(None, chunks):
            send_frame(self.connection, chunk)
        send_frame(self.connection, b"")
        reply = receive_frame(self.connection, MAX_RECORD_BYTES)
        return msgspec.json.decode(reply, type=AttachmentContent)

    def stop(self) -> int:
        """Kill the process, and return its exit status."""
        self.process.kill()
        self.connection.close()
        return self.process.wait()


# `pop` and `append` are atomic, so each concurrent thread gets its own process.
_idle_processes: list[_ParserProcess] = []


def parse_in_subprocess(
    file_format: str, charset: str, chunks: Iterable[bytes]
) -> AttachmentContent:
    """Return the content of the file in `chunks`, or `NO_CONTENT` if the process fails. Blocks."""
    parser = None
    try:
        parser = _acquire_process()
        content = parser.parse(file_format, charset, chunks)
    except (OSError, EOFError, ValueError, msgspec.DecodeError) as error:
        status = parser.stop() if parser else None
        log.warning(
            "skipped an attachment: %s parser exited with %s: %s",
            file_format,
            status,
            error,
        )
        return NO_CONTENT
    _idle_processes.append(parser)
    return content


def _acquire_process() -> _ParserProcess:
    while True:
        try:
            parser = _idle_processes.pop()
        except IndexError:
            return _ParserProcess()
        if parser.process.poll() is None:
            return parser
        parser.stop()


@atexit.register
def stop_idle_processes() -> None:
    with suppress(IndexError):  # Another thread may take the last one at any time.
        while True:
            _idle_processes.pop().stop()


def _discard_inherited_processes() -> None:
    while _idle_processes:
        _idle_processes.pop().connection.close()


os.register_at_fork(after_in_child=_discard_inherited_processes)
