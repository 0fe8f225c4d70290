"""The entry point of the parser process. Its standard input is a socket to its parent."""

import resource
import signal
import socket
import sys

import msgspec

from nbmilter.mail.attachments.detection import Format
from nbmilter.mail.attachments.formats import parse_document
from nbmilter.mail.attachments.framing import receive_frame, send_frame
from nbmilter.util.memory import release_free_memory


def serve_requests(max_memory_bytes: int, max_cpu_seconds: float) -> None:
    """Answer requests until the parent closes the socket, which raises EOFError."""
    resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # No RLIMIT_FSIZE: under systemd's MemoryDenyWriteExecute, libffi needs a memory-backed file.
    connection = socket.socket(fileno=sys.stdin.fileno())
    connection.setblocking(True)
    while True:
        file_format, charset = receive_frame(connection).decode().split(" ", 1)
        data = b"".join(iter(lambda: receive_frame(connection), b""))
        # The default action of SIGPROF terminates the process, even inside native code.
        signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)
        content = parse_document(Format(file_format), data, charset)
        signal.setitimer(signal.ITIMER_PROF, 0)
        del data
        send_frame(connection, msgspec.json.encode(content))
        release_free_memory()


if __name__ == "__main__":
    serve_requests(int(sys.argv[1]), float(sys.argv[2]))
