"""The MTA's side of the milter protocol, for loads at which Postfix would be the bottleneck."""

import asyncio
import struct
from typing import Self

from nbmilter.protocol import milter as codec
from nbmilter.protocol.milter import encode_packet

CONTINUE, DISCARD, TEMPFAIL, REPLY_CODE = b"c", b"d", b"t", b"y"
_HEADER_MODIFICATIONS = (b"i", b"m")
_MAX_BODY_CHUNK_BYTES = 65535


def encode_connect_packets(hostname: str, address: str) -> bytes:
    name = hostname.encode() + b"\0"
    payload = b"%b4%b%b\0" % (name, struct.pack(">H", 40000), address.encode())
    return encode_packet(b"C", payload) + encode_packet(b"H", name)


def encode_message_packets(
    message: bytes, sender: str = "sender@client.test", recipient: str = "inbox@example.test"
) -> bytes:
    headers, _, body = message.partition(b"\r\n\r\n")
    fields = headers.replace(b"\r\n ", b"\n ").replace(b"\r\n\t", b"\n\t").split(b"\r\n")
    return b"".join(
        [
            encode_packet(b"M", f"<{sender}>\0".encode()),
            encode_packet(b"R", f"<{recipient}>\0".encode()),
            *(encode_packet(b"L", field.replace(b":", b"\0", 1) + b"\0") for field in fields),
            *(
                encode_packet(b"B", body[start : start + _MAX_BODY_CHUNK_BYTES])
                for start in range(0, len(body), _MAX_BODY_CHUNK_BYTES)
            ),
            encode_packet(b"E"),
        ]
    )


class MilterClient:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def connect(cls, port: int) -> Self:
        """Connect to `port` on loopback, and negotiate no reply before the end of a message."""
        client = cls(*await asyncio.open_connection("127.0.0.1", port))
        options = struct.pack(">III", codec.VERSION, 0x1FF, 0x1FFFFF)
        try:
            await client.send_packets(encode_packet(b"O", options))
        except BaseException:
            client.close()
            raise
        return client

    async def send_packets(self, packets: bytes) -> tuple[bytes, bytes]:
        """Return the final reply, and the concatenated header modifications that precede it."""
        self._writer.write(packets)
        modifications = b""
        while (reply := await self._read_reply())[:1] in _HEADER_MODIFICATIONS:
            modifications += reply
        return reply, modifications

    def close(self) -> None:
        self._writer.close()

    async def _read_reply(self) -> bytes:
        return await self._reader.readexactly(int.from_bytes(await self._reader.readexactly(4)))
