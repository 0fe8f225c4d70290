"""Truncation of a message to the content that is parsed.

The result has the message's headers, then its text parts without padding and its attachments
without content, in one flat multipart that the MIME library always accepts.
"""

import codecs
import re
from collections import Counter
from collections.abc import Iterator

from nbmilter.mail.charsets import CharsetResolver
from nbmilter.mail.header_block import FIELD, FIELD_VALUE
from nbmilter.mail.html.extraction import condense_html
from nbmilter.mail.mime_scanner import (
    MAX_HEADER_SEARCH_BYTES,
    Entity,
    iter_body_chunks,
    iter_leaf_parts,
    scan_root_entity,
)
from nbmilter.mail.parameters import parse_charset
from nbmilter.mail.parser_cost import fold_costly_field
from nbmilter.mail.spool import Content
from nbmilter.mail.text import GTUBE, collapse_whitespace, decode_text

MAX_MESSAGE_BYTES = 256 << 10
MAX_ATTACHMENTS = 20
MAX_HEADER_BYTES = 48 << 10
MAX_FIELD_BYTES = 10 << 10
MAX_LATE_FIELD_BYTES = 1 << 10
MAX_PART_FIELD_BYTES = 1_120
MAX_TEXT_CHARACTERS = 6_000
MAX_TEXT_BYTES = 34 << 10  # For each of: plain or HTML, inline or attached.
# Padding is scanned until its cost reaches MAX_COST. A byte costs 1, a tag or entity MARKUP_COST,
# and a CSS declaration DECLARATION_COST.
MAX_COST = 128 << 20
MARKUP_COST = 300
DECLARATION_COST = 20
MAX_LATE_PART_BYTES = 4 << 10  # Bytes scanned per part once `MAX_COST` is exceeded.

# The parser removes this header, which precedes the original Content-Type. Stored training samples
# contain the value, so it must not change.
TRUNCATED_CONTENT_TYPE = "multipart/mixed; boundary=nbmilter-abridged"

BODY_TYPES = ("text/plain", "text/html")

_DELIMITER = b"\n--nbmilter-abridged"
_ESSENTIAL_FIELD = re.compile(
    rb"^(from|to|cc|reply-to|subject|date|message-id|content-type):%b" % FIELD_VALUE,
    re.IGNORECASE | re.MULTILINE,
)


def truncate_message(raw: Content) -> bytes:
    """Return a message of at most `MAX_MESSAGE_BYTES` that parses to the same fields as `raw`."""
    return raw[:] if len(raw) <= MAX_MESSAGE_BYTES else rebuild_message(raw)


def rebuild_message(raw: Content) -> bytes:
    """Return `raw` in the truncated form, even if it is within `MAX_MESSAGE_BYTES`."""
    message = scan_root_entity(raw, 0, len(raw))
    start = message.start
    header_block = raw[start : min(message.header_end, start + MAX_HEADER_SEARCH_BYTES)]
    chunks = [
        f"Content-Type: {TRUNCATED_CONTENT_TYPE}\n".encode(),
        *_truncate_header_block(header_block),
    ]
    for part in _PartTruncator().iter_truncated_parts(message):
        chunks += [_DELIMITER, b"\n", part]
    return b"".join([*chunks, _DELIMITER, b"--\n"])


def _truncate_header_block(block: bytes) -> Iterator[bytes]:
    size = 0
    for field in FIELD.finditer(block):
        truncated = _truncate_field(field[0], MAX_FIELD_BYTES)
        yield truncated
        size += max(min(len(field[0]), MAX_FIELD_BYTES) + 1, len(truncated))
        if size > MAX_HEADER_BYTES:
            late_fields: dict[bytes, bytes] = {}
            for essential in _ESSENTIAL_FIELD.finditer(block, field.end()):
                late_fields.setdefault(essential[1].lower(), essential[0])
            yield from (
                _truncate_field(value, MAX_LATE_FIELD_BYTES) for value in late_fields.values()
            )
            return


def _truncate_field(field: bytes, limit: int) -> bytes:
    name, _, value = fold_costly_field(field[:limit])[:limit].partition(b":")
    return name + b":" + value.rstrip() + b"\n"


def format_part_headers(part: Entity, media_type: bytes) -> bytes:
    """Return the Content-Type and Content-Disposition fields of `part`, with `media_type`."""
    parameters = part.content_type.partition(b";")[2]
    fields = [b"Content-Type: %b;%b" % (media_type[:100], parameters)]
    if part.disposition:
        fields.append(b"Content-Disposition: %b" % part.disposition)
    return b"".join([_truncate_field(field, MAX_PART_FIELD_BYTES) for field in fields])


class _PartTruncator:
    def __init__(self) -> None:
        self._cost = 0
        self._charsets = CharsetResolver()
        self._has_gtube = self._kept_gtube = False

    def iter_truncated_parts(self, message: Entity) -> Iterator[bytes]:
        attachment_count = 0
        used_bytes: Counter[tuple[bool, bool]] = Counter()
        for part in iter_leaf_parts(message):
            is_text = part.media_type.startswith(b"text/")
            is_attached = part.media_type.decode() not in BODY_TYPES or part.is_attachment
            kind = (part.media_type == b"text/html", is_attached)
            headers = format_part_headers(part, part.media_type)
            remaining_bytes = MAX_TEXT_BYTES - used_bytes[kind] - len(headers) - 50
            body = self._truncate_text(part, remaining_bytes) if is_text else b""
            if body:
                used_bytes[kind] += len(headers) + len(body) + 50
                # The byte-order mark overrides the charset, and prevents the text from matching a
                # delimiter.
                yield b"%b\n%b%b\n" % (headers, codecs.BOM_UTF8, body)
            elif is_attached and attachment_count < MAX_ATTACHMENTS:
                yield headers + b"\n"
            attachment_count += is_attached
        if self._has_gtube and not self._kept_gtube:
            yield b"Content-Type: text/plain\n\n%b\n" % GTUBE.encode()

    def _truncate_text(self, part: Entity, remaining_bytes: int) -> bytes:
        if self._cost > MAX_COST:
            part = part._replace(end=min(part.end, part.body_start + MAX_LATE_PART_BYTES))
        chunks = self._iter_charged_chunks(part)
        decoded = self._decode_chunks(part, chunks)
        text = ""
        if remaining_bytes > 0 and part.media_type == b"text/html":
            text = "".join(condense_html(self._charge_markup(decoded), MAX_TEXT_CHARACTERS))
        elif remaining_bytes > 0:
            for chunk in decoded:
                text = collapse_whitespace(f"{text} {chunk}", MAX_TEXT_CHARACTERS)
                if len(text) >= MAX_TEXT_CHARACTERS - 1:
                    break
        for _ in chunks:  # Scan the remaining chunks for GTUBE only.
            pass
        body = text.encode(errors="replace")[: max(remaining_bytes, 0)]
        self._kept_gtube |= GTUBE.encode() in body
        return body

    def _decode_chunks(self, part: Entity, chunks: Iterator[bytes]) -> Iterator[str]:
        # Parsing a character of the field costs about as much as a tag.
        content_type = (
            part.content_type[:MAX_FIELD_BYTES]
            if self._cost <= MAX_COST
            else part.content_type[:100]
        )
        self._cost += MARKUP_COST * len(content_type)
        charset = parse_charset(content_type.decode("latin-1"))
        is_html = part.media_type == b"text/html"
        for chunk in chunks:
            charset = self._charsets.resolve(chunk, charset, is_html=is_html)
            yield decode_text(chunk, charset)

    def _charge_markup(self, chunks: Iterator[str]) -> Iterator[str]:
        """Add the cost of markup in decoded `chunks`, since UTF-7 can conceal it in the bytes."""
        for chunk in chunks:
            self._cost += MARKUP_COST * (chunk.count("<") + chunk.count("&"))
            self._cost += DECLARATION_COST * chunk.count(";")
            yield chunk

    def _iter_charged_chunks(self, part: Entity) -> Iterator[bytes]:
        for chunk in iter_body_chunks(part):
            self._cost += len(chunk)
            self._has_gtube |= GTUBE.encode() in chunk
            yield chunk
            if self._cost > MAX_COST:
                return
