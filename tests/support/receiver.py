"""An SMTP server that records the exact bytes received, with injectable failures."""

import socket
import socketserver
import threading
from contextlib import suppress
from dataclasses import dataclass

from tests.support.basics import wait_until

DISCONNECT, STALL = "disconnect", "stall"


@dataclass
class ReceivedMessage:
    sender: str  # The text after `MAIL FROM:`.
    recipients: list  # The text after each `RCPT TO:`.
    content: bytes
    xforward: list


class Receiver(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, port):
        super().__init__(("127.0.0.1", port), _SmtpHandler)
        self.port = port
        self.messages = []
        # Maps a command prefix, or "." for the end of data, to a reply, HANG_UP or STALL.
        self.replies = {}
        self.one_shot_replies = {}  # Like `replies`, but each is used only once.
        self.connections = []
        self.stores_content = True
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def wait_for_messages(self, count=1):
        wait_until(lambda: len(self.messages) >= count, f"{count} message(s)")
        return self.messages

    def disconnect_clients(self):
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def stop(self):
        self.shutdown()
        self.server_close()
        self.disconnect_clients()


class _SmtpHandler(socketserver.StreamRequestHandler):
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections.append(self.connection)
        with suppress(OSError):
            self.handle_commands()

    def handle_commands(self):
        self.send_reply("connect", "220 receiver.test")
        message = ReceivedMessage("", [], b"", [])
        for raw_line in self.rfile:
            line = raw_line.decode(errors="surrogateescape").removesuffix("\r\n")
            verb = line.partition(" ")[0].upper()
            if verb == "EHLO":
                extensions = "250-PIPELINING\r\n250 XFORWARD NAME ADDR PORT PROTO HELO"
                self.send_reply(line, f"250-receiver.test\r\n{extensions}")
            elif verb == "DATA":
                if self.send_reply(line, "354 Go on"):
                    self.receive_content(message)
                    message = ReceivedMessage("", [], b"", [])
            elif self.send_reply(line, "221 Bye" if verb == "QUIT" else "250 2.1.0 Ok"):
                if verb == "MAIL":
                    message.sender = line[len("MAIL FROM:") :]
                elif verb == "RCPT":
                    message.recipients.append(line[len("RCPT TO:") :])
                elif verb == "XFORWARD":
                    message.xforward += line.split()[1:]

    def receive_content(self, message):
        lines = []
        # Like Postfix 3.7, it also ends a message at a dot between bare line feeds.
        while (line := self.rfile.readline()).rstrip(b"\r\n") != b".":
            if not line:
                raise ConnectionError
            if self.server.stores_content:
                lines.append(line.removeprefix(b"."))
        message.content = b"".join(lines)
        if "." not in self.server.replies:
            self.server.messages.append(message)
        self.send_reply(".", f"250 2.0.0 Ok: queued as Q{len(self.server.messages)}")

    def send_reply(self, line, default_reply):
        """Send the injected reply for `line`, or `default_reply`. Return True for the default."""
        replies = dict(self.server.replies)
        reply = next(
            (replies[prefix] for prefix in replies if line.startswith(prefix)), default_reply
        )
        reply = self.server.one_shot_replies.pop(line, reply)
        if reply == STALL:
            self.rfile.read()
        if reply in (DISCONNECT, STALL):
            raise ConnectionError
        self.wfile.write(f"{reply}\r\n".encode())
        return reply == default_reply
