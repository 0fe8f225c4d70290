"""Service state notifications for systemd, as specified in sd_notify(3)."""

import os
import socket
from contextlib import suppress


def send_notification(state: str) -> None:
    """Send `state`, such as "READY=1", to $NOTIFY_SOCKET if that is set."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client, suppress(OSError):
            client.sendto(state.encode(), "\0" + path[1:] if path[0] == "@" else path)
