"""The length-prefixed frames that a parser process and its parent exchange."""

import socket

from nbmilter.mail.spool import CHUNK_BYTES

_MAX_FRAME_BYTES = 4 * CHUNK_BYTES
_LENGTH_BYTES = 4


def send_frame(connection: socket.socket, payload: bytes) -> None:
    connection.sendall(len(payload).to_bytes(_LENGTH_BYTES) + payload)


def receive_frame(connection: socket.socket, max_bytes: int = _MAX_FRAME_BYTES) -> bytes:
    size = int.from_bytes(_receive_exactly(connection, _LENGTH_BYTES))
    if size > max_bytes:
        raise ValueError(f"frame is {size} bytes, expected at most {max_bytes}")
    return _receive_exactly(connection, size)


def _receive_exactly(connection: socket.socket, size: int) -> bytes:
    buffer = bytearray()
    while len(buffer) < size:
        if not (chunk := connection.recv(size - len(buffer))):
            raise EOFError("the peer closed the socket")
        buffer += chunk
    return bytes(buffer)
