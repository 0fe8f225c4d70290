"""The wire format of SpamAssassin's spamd protocol, versions 1.0 to 1.5. No I/O."""

import re
import zlib
from collections.abc import Iterator, Sequence
from enum import IntEnum, StrEnum
from typing import Literal

from msgspec import Struct

MAX_HEAD_BYTES = 8192  # The request line and the request headers.
_INFLATE_CHUNK_BYTES = 256 << 10
_REQUEST_LINE = re.compile(r"([A-Z_]++) SPAMC/(\d{1,3})\.(\d{1,3})")


class Verb(StrEnum):
    CHECK = "CHECK"
    SYMBOLS = "SYMBOLS"
    REPORT = "REPORT"
    REPORT_IFSPAM = "REPORT_IFSPAM"
    PROCESS = "PROCESS"
    HEADERS = "HEADERS"
    PING = "PING"
    SKIP = "SKIP"
    TELL = "TELL"


class Status(IntEnum):
    """The codes of sysexits.h, and spamd's own for a timeout."""

    EX_OK = 0
    EX_DATAERR = 65
    EX_UNAVAILABLE = 69
    EX_TEMPFAIL = 75
    EX_PROTOCOL = 76
    EX_NOPERM = 77
    EX_TIMEOUT = 79


class RequestError(Exception):
    """The request is answered with `status` and the message, and is not processed."""

    def __init__(self, message: str, status: Status = Status.EX_PROTOCOL) -> None:
        super().__init__(message)
        self.status = status


class Request(Struct):
    verb: Verb
    version: tuple[int, int]
    content_length: int | None = None  # Without it, the message ends when the client's data ends.
    user: str = ""
    is_compressed: bool = False
    message_class: Literal["ham", "spam"] | None = None
    sets_local: bool = False
    removes_local: bool = False


def decode_request_line(line: bytes) -> Request:
    text = line.decode(errors="replace").rstrip()
    match = _REQUEST_LINE.fullmatch(text)
    if not match or match[1] not in Verb:
        raise RequestError(f"request line is {text[:60]!a}, expected one like 'CHECK SPAMC/1.5'")
    return Request(Verb(match[1]), (int(match[2]), int(match[3])))


def apply_request_header(request: Request, line: bytes) -> None:
    """Set the field of `request` that the header `line` gives. Unknown headers are ignored."""
    name, colon, value = line.decode(errors="replace").partition(":")
    if not colon:
        raise RequestError(f"request header {name[:60]!a} has no colon")
    value = value.strip()
    match name.lower(), value.lower():
        case "content-length", digits if re.fullmatch(r"[0-9]{1,18}", digits):
            request.content_length = int(digits)
        case "user", _ if value.isprintable() and len(value) <= 320:
            request.user = value
        case "compress", "zlib":
            request.is_compressed = True
        case "message-class", "ham":
            request.message_class = "ham"
        case "message-class", "spam":
            request.message_class = "spam"
        case "set", targets:
            request.sets_local = "local" in targets
        case "remove", targets:
            request.removes_local = "local" in targets
        case "content-length" | "user" | "compress" | "message-class", _:
            raise RequestError(f"request header {name!a} has the invalid value {value[:60]!a}")


class Inflater:
    """Decompresses a `Compress: zlib` message in chunks of bounded size."""

    def __init__(self) -> None:
        self._decompressor = zlib.decompressobj()

    def inflate_data(self, data: bytes) -> Iterator[bytes]:
        decompressor = self._decompressor
        try:
            while chunk := decompressor.decompress(data, _INFLATE_CHUNK_BYTES):
                yield chunk
                data = decompressor.unconsumed_tail
        except zlib.error as error:
            raise RequestError(f"invalid zlib data: {error}", Status.EX_DATAERR) from None
        if decompressor.unused_data:
            raise RequestError("data follows the end of the zlib stream", Status.EX_DATAERR)

    def check_complete(self) -> None:
        if not self._decompressor.eof:
            raise RequestError("the zlib stream is truncated", Status.EX_DATAERR)


PONG = b"SPAMD/1.5 0 PONG\r\n"


def encode_error(error: RequestError) -> bytes:
    return f"SPAMD/1.0 {error.status:d} {error}\r\n".encode()


def encode_reply_head(header_lines: Sequence[str]) -> bytes:
    return "\r\n".join(["SPAMD/1.1 0 EX_OK", *header_lines, "", ""]).encode()


def encode_verdict_head(
    request: Request, *, is_spam: bool, score: float, threshold: float, body_length: int
) -> bytes:
    """Return a reply up to its body, with only the headers that the client's version expects.

    Exim sends version 1.2, and can't parse a reply that has both headers.
    """
    length = f"Content-length: {body_length}"
    verdict = f"Spam: {is_spam} ; {score:.1f} / {threshold:.1f}"
    if request.verb is Verb.CHECK:
        return encode_reply_head([verdict])
    if request.version >= (1, 3):
        return encode_reply_head([length, verdict])
    if request.verb not in (Verb.PROCESS, Verb.HEADERS):
        return encode_reply_head([verdict])
    return encode_reply_head([length]) if request.version == (1, 2) else b"SPAMD/1.0 0 EX_OK\r\n"
