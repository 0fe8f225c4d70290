"""A MIME scanner for messages that are too large or too malformed for the MIME library.

It accepts any input, and copies at most one header block or one body chunk at a time.
"""

import binascii
import re
import string
from collections.abc import Callable, Iterator
from typing import NamedTuple

from nbmilter.mail.header_block import COLON_AND_VALUE, FIELD_SEQUENCE
from nbmilter.mail.spool import CHUNK_BYTES, Content
from nbmilter.mail.text import unquote_from_lines

MAX_PARTS = 10_000
MAX_DELIMITERS = 50_000
# Each nesting level searches its whole body again. The total is limited to MAX_SEARCH_PASSES times
# the message size, clamped to the two bounds below.
MAX_SEARCH_PASSES = 128
MIN_SEARCHED_BYTES = 16 << 20
MAX_SEARCHED_BYTES = 1 << 30
MAX_HEADER_SEARCH_BYTES = 4 << 20
MAX_CONTENT_HEADER_BYTES = 1_000


# What may precede a message in a file: a byte-order mark, whitespace, an mbox separator.
PREAMBLE = re.compile(rb"(?:\xef\xbb\xbf)?(?:[ \t]++|\s++(?=[\w-]++:\s))?(?:From [^\s:][^\n]*+\n)?")
_CONTENT_FIELD = re.compile(
    rb"^content-(type|disposition|transfer-encoding)(%b)" % COLON_AND_VALUE, re.I | re.M
)
_MEDIA_TYPE = re.compile(rb"[\w.+-]++/[\w.+-]++")
_BOUNDARY = re.compile(rb"""boundary\s*+=\s*+(?:"([^"]++)|([^\s;"]++))""", re.I)
_DELIMITER_END = re.compile(rb"(--)|[ \t\r]*+(?:\n|\Z)")
# `a2b_qp` does not recognize a soft line break with trailing whitespace.
_PADDED_SOFT_BREAK = re.compile(rb"=[ \t]++(?=\r?\n)")
_UTF8_CONTINUATIONS = bytes(range(0x80, 0xC0))
_NOT_BASE64 = bytes(set(range(256)) - set(f"{string.ascii_letters}{string.digits}+/".encode()))


class Entity(NamedTuple):
    """A message or a MIME part: its offsets in `buffer`, and its Content-* values."""

    buffer: Content
    start: int
    header_end: int
    body_start: int
    end: int
    content_type: bytes
    disposition: bytes
    encoding: bytes
    media_type: bytes

    @property
    def is_attachment(self) -> bool:
        return self.disposition.lower().startswith(b"attachment")


def scan_root_entity(buffer: Content, start: int, end: int) -> Entity:
    preamble = PREAMBLE.match(buffer, start, end)
    return _scan_entity(buffer, preamble.end() if preamble else start, end)


def _scan_entity(
    buffer: Content, start: int, end: int, default_type: bytes = b"text/plain"
) -> Entity:
    block = FIELD_SEQUENCE.match(buffer, start, end)
    assert block is not None, "the pattern matches the empty string"
    values: dict[bytes, bytes] = {}
    header_block = buffer[start : min(block.end(), start + MAX_HEADER_SEARCH_BYTES)]
    for field in _CONTENT_FIELD.finditer(header_block):
        if field[1].lower() not in values:
            value = b" ".join(field[2].partition(b":")[2].split(None, MAX_CONTENT_HEADER_BYTES))
            values[field[1].lower()] = value[:MAX_CONTENT_HEADER_BYTES]
    content_type = values.get(b"type", b"")
    media_type = _MEDIA_TYPE.match(content_type.lower())
    return Entity(
        buffer,
        start=start,
        header_end=block.end(1),
        body_start=block.end(),
        end=end,
        content_type=content_type,
        disposition=values.get(b"disposition", b""),
        encoding=values.get(b"transfer-encoding", b"").lower(),
        media_type=media_type[0] if media_type else default_type,
    )


def iter_leaf_parts(
    message: Entity, is_opaque: Callable[[Entity], bool] = lambda _: False
) -> Iterator[Entity]:
    """Yield the leaf parts of `message` in order. A container with no parts counts as text.

    A container for which `is_opaque` returns true is yielded as a leaf.
    """
    stack = [(iter([message]), False)]
    part_count = searched_bytes = 0
    search_limit = max(MAX_SEARCH_PASSES * (message.end - message.start), MIN_SEARCHED_BYTES)
    search_limit = min(search_limit, MAX_SEARCHED_BYTES)
    delimiter_budget = iter(range(MAX_DELIMITERS))
    while stack and part_count < MAX_PARTS:
        siblings, in_attachment = stack[-1]
        entity = next(siblings, None)
        if entity is None:
            stack.pop()
            continue
        part_count += 1
        if in_attachment:
            parameters = entity.disposition.partition(b";")[2]
            entity = entity._replace(disposition=b"attachment;" + parameters)
        is_container = entity.media_type.startswith((b"multipart/", b"message/rfc822"))
        if not is_container or is_opaque(entity):
            yield entity
            continue
        searched_bytes += entity.end - entity.body_start
        if searched_bytes > search_limit:
            yield entity._replace(media_type=b"text/plain")
            continue
        if entity.media_type.startswith(b"multipart/"):
            children = _iter_child_parts(entity, delimiter_budget)
        elif entity.encoding.startswith((b"base64", b"quoted-printable")):
            searched_bytes += search_limit // 50  # Decoding copies, so allow at most 50.
            attached = next(iter_body_chunks(entity), b"")
            children = iter([scan_root_entity(attached, 0, len(attached))])
        else:
            children = iter([scan_root_entity(entity.buffer, entity.body_start, entity.end)])
        stack.append((children, entity.is_attachment))


def _iter_child_parts(container: Entity, delimiter_budget: Iterator[int]) -> Iterator[Entity]:
    buffer, end = container.buffer, container.end
    default_type = b"message/rfc822" if container.media_type.endswith(b"/digest") else b"text/plain"
    part_start = None
    if boundary := _BOUNDARY.search(container.content_type):
        delimiter = b"\n--" + (boundary[1] or boundary[2])
        position = container.body_start - 1
        for _ in delimiter_budget:
            offset = buffer.find(delimiter, position, end)
            if offset < 0:
                break
            position = offset + len(delimiter)
            if line_end := _DELIMITER_END.match(buffer, position, end):
                if part_start is not None:
                    yield _scan_entity(buffer, min(part_start, offset), offset, default_type)
                    if line_end[1]:
                        return
                part_start = None if line_end[1] else line_end.end()
    if part_start is None:
        yield container._replace(media_type=b"text/plain")
    elif part_start < end:
        yield _scan_entity(buffer, part_start, end, default_type)


def iter_body_chunks(entity: Entity) -> Iterator[bytes]:
    """Yield the leniently transfer-decoded body of `entity`, split between words if possible."""
    offsets = range(entity.body_start, entity.end, CHUNK_BYTES)
    chunks = (entity.buffer[offset : min(offset + CHUNK_BYTES, entity.end)] for offset in offsets)
    lines: Iterator[bytes]
    lines = (unquote_from_lines(b"\n" + chunk)[1:] for chunk in _realign_chunks(chunks, b"\n"))
    if entity.encoding.startswith(b"base64"):
        lines = _decode_base64(lines)
    elif entity.encoding.startswith(b"quoted-printable"):
        lines = (binascii.a2b_qp(_PADDED_SOFT_BREAK.sub(b"=", chunk)) for chunk in lines)
    return _realign_chunks(lines, b" ")


def _realign_chunks(chunks: Iterator[bytes], separator: bytes) -> Iterator[bytes]:
    pending = next(chunks, b"")
    for chunk in chunks:
        search_start = max(0, len(pending) - CHUNK_BYTES // 16)
        offset = max(pending.rfind(separator, search_start), pending.rfind(b"\n", search_start)) + 1
        if not offset:
            # There is no separator, so split at a UTF-8 character boundary.
            offset = max(len(pending.rstrip(_UTF8_CONTINUATIONS)) - 1, len(pending) - 4, 0)
        yield pending[:offset]
        pending = pending[offset:] + chunk
    yield pending


def _decode_base64(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Decode `chunks`, passing through plain-text lines such as a mailing list's footer."""
    digits = b""
    for chunk in chunks:
        plain_text = b""
        if b" " in chunk:
            lines = chunk.splitlines()
            spaced_lines = b"".join(b"\n" + line for line in lines if b" " in line.strip())
            if _is_plain_text(spaced_lines):
                plain_text, chunk = (
                    spaced_lines,
                    b"".join(line for line in lines if b" " not in line.strip()),
                )
        digits += chunk.translate(None, _NOT_BASE64)
        aligned_length = len(digits) // 4 * 4
        decoded, digits = binascii.a2b_base64(digits[:aligned_length]), digits[aligned_length:]
        if plain_text or b"=" in chunk:
            decoded += binascii.a2b_base64(digits + b"==") if len(digits) > 1 else b""
            digits = b""
        yield decoded + plain_text
    if len(digits) > 1:
        yield binascii.a2b_base64(digits + b"==")


def _is_plain_text(lines: bytes) -> bool:
    """Return whether `lines` are plain text, and not base64 with spaces.

    Mail clients ignore spaces in base64, so the test is the fraction of uppercase letters.
    """
    digits = lines.translate(None, _NOT_BASE64)
    uppercase_count = len(digits) - len(digits.translate(None, string.ascii_uppercase.encode()))
    return 4 * uppercase_count <= len(digits)
