"""The receiving end of sd_notify(3), in place of systemd."""

import socket
import threading


class NotifySocket:
    """Collects datagrams in a thread, because a full queue would block the daemon."""

    def __init__(self):
        self.states = []
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("")  # Linux assigns an unused abstract address.
        self.address = "@" + self._socket.getsockname()[1:].decode()
        self._thread = threading.Thread(target=self._receive_states, daemon=True)
        self._thread.start()

    def _receive_states(self):
        while datagram := self._socket.recv(4096):
            self.states += datagram.decode().splitlines()

    def close(self):
        """Receive the queued datagrams, and close the socket."""
        self._socket.shutdown(socket.SHUT_RD)
        self._thread.join()
        self._socket.close()
