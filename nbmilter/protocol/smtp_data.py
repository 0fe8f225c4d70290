"""Dot-stuffing of SMTP DATA (RFC 5321 section 4.5.2), chunk by chunk and with no I/O."""

import re
from collections.abc import Iterable, Iterator

_TERMINATOR = b"\r\n.\r\n"
_TERMINATOR_PREFIXES = (_TERMINATOR[:4], _TERMINATOR[:3], _TERMINATOR[:2], _TERMINATOR[:1])
# A regular expression finds these in one pass, and faster than the methods of `bytes`.
_DOT_OR_BARE_LF = re.compile(rb"\n(?<!\r\n(?!\.))")
_LEADING_DOT = re.compile(rb"\n\.")
_WRITE_BYTES = 64 * 1024
_MAX_CHUNKS_PER_WRITE = 16


class DataDecoder:
    """Removes dot-stuffing from a stream. Only CRLF.CRLF terminates a message.

    A bare LF becomes CRLF here, and `encode_data` then stuffs any dot after it. Postfix ends DATA
    at LF.LF too, so forwarding that unchanged would allow SMTP smuggling.
    """

    def __init__(self) -> None:
        self.leftover: bytes | None = None  # The bytes after the terminator, once it is seen.
        self._pending = b"\r\n"  # So that the first line needs no special case.
        self._bytes_to_drop = 2

    def feed(self, data: bytes) -> bytes:
        """Decode `data`, and buffer any suffix that could be the start of the terminator."""
        text = self._pending + data
        match = _DOT_OR_BARE_LF.search(text)
        verbatim_length = match.start() if match else len(text)
        verbatim_length -= text.endswith(b"\r", 0, verbatim_length)
        if (end := text.find(_TERMINATOR, verbatim_length)) >= 0:
            end, self.leftover = end + 2, text[end + len(_TERMINATOR) :]
        else:
            self._pending = next(filter(text.endswith, _TERMINATOR_PREFIXES), b"")
            end = len(text) - len(self._pending)
        if not end:
            return b""
        converted = convert_to_crlf(text[verbatim_length:end].replace(b"\r\n.", b"\r\n"))
        start, self._bytes_to_drop = self._bytes_to_drop, 0
        return (text[: min(verbatim_length, end)] + converted)[start:]


def convert_to_crlf(text: bytes) -> bytes:
    if text.count(b"\n") == text.count(b"\r\n"):
        return text
    return text.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def encode_data(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `chunks` dot-stuffed and terminated, coalesced into writes of `_WRITE_BYTES`.

    An empty or short chunk can be costly to produce, as when forged headers are removed. So a
    write, possibly empty, also ends every `_MAX_CHUNKS_PER_WRITE` chunks, which lets the caller
    yield to the event loop.
    """
    pending, last_byte = bytearray(), b"\n"
    for chunk_count, chunk in enumerate(chunks, 1):
        if len(pending) >= _WRITE_BYTES or chunk_count % _MAX_CHUNKS_PER_WRITE == 0:
            yield bytes(pending)
            pending.clear()
        if last_byte == b"\n" and chunk.startswith(b"."):
            pending += b"."
        pending += _LEADING_DOT.sub(b"\n..", chunk)
        last_byte = chunk[-1:] or last_byte
    pending += _TERMINATOR[2:] if last_byte == b"\n" else _TERMINATOR
    yield bytes(pending)
