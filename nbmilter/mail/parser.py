"""Message parsing: headers, visible text, links and attachments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from fast_mail_parser import (
    DecodeError,
    MimeStructureError,
    ParseError,
    PyLazyMimePart,
    parse_email,
    parse_email_tree,
)
from msgspec import Struct

from nbmilter.mail.attachments.content import NO_CONTENT, AttachmentContent
from nbmilter.mail.attachments.detection import PendingAttachments, find_pending_attachments
from nbmilter.mail.charsets import CharsetResolver
from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.confusables import has_disguised_letters
from nbmilter.mail.header_block import FIELD, FIELD_VALUE
from nbmilter.mail.html.extraction import parse_html
from nbmilter.mail.links import MAX_LINKS, Link, find_text_links
from nbmilter.mail.mime_scanner import PREAMBLE, iter_leaf_parts, scan_root_entity
from nbmilter.mail.parameters import parse_charset, parse_file_name
from nbmilter.mail.parser_cost import is_cheap_to_parse
from nbmilter.mail.spool import Content
from nbmilter.mail.text import (
    GTUBE,
    collapse_whitespace,
    decode_text,
    decode_words,
    unquote_from_lines,
)
from nbmilter.mail.truncation import (
    BODY_TYPES,
    MAX_ATTACHMENTS,
    MAX_PART_FIELD_BYTES,
    MAX_TEXT_CHARACTERS,
    TRUNCATED_CONTENT_TYPE,
    rebuild_message,
    truncate_message,
)

__all__ = ["GTUBE", "Attachment", "Link", "ParsedMessage", "parse_message"]

MAX_PART_CHARACTERS = 4_000
MAX_FROM_BYTES = 10_000
MAX_DISPLAYED_CHARACTERS = 300

_MEDIA_TYPE = re.compile(r"[\w.+-]++/[\w.+-]++")
_ENCODINGS = ("base64", "quoted-printable")
_RAW_FIELDS = {
    name: re.compile(rb"^%b[ \t]*+:(%b)" % (name.encode(), FIELD_VALUE), re.IGNORECASE)
    for name in ("from", "subject")
}
_LATER_RAW_FIELDS = {
    name: re.compile(rb"\n" + pattern.pattern[1:], re.IGNORECASE)
    for name, pattern in _RAW_FIELDS.items()
}
_NON_LATIN_BYTES = re.compile(rb"[\x80-\xff]{4}")
_LINE_BREAK = re.compile(rb"\r?\n[ \t]*+")
_BRACKETED_ADDRESS = re.compile(rb"<([^<>@\s]++@[^<>@\s]++)>")


class Attachment(NamedTuple):
    name: str
    type: str


@dataclass(slots=True)
class ParsedMessage:
    """The parsed fields of a message. All strings are untrusted and may have control characters."""

    headers: dict[str, list[str]] = field(default_factory=dict)  # By lower-case name, decoded.
    subject: str = ""
    message_id: str = ""
    sender_name: str = ""
    sender_address: str = ""
    text: str = ""  # The visible text, with whitespace collapsed and one line per part.
    markup: str = ""  # The first HTML tags.
    links: list[Link] = field(default_factory=list)
    image_hosts: list[str] = field(default_factory=list)
    attachments: list[Attachment] = field(default_factory=list)
    has_hidden_text: bool = False
    has_disguised_header: bool = False  # Look-alike letters in the subject or the display name.
    has_gtube: bool = False
    has_inline_file: bool = field(default=False, compare=False)  # A body part with a file name.
    # The text, links and attachments that the fingerprint covers. What attachment parsers add to
    # those fields is not in it, because they may fail.
    fingerprint_content: tuple[str, Sequence[Link], Sequence[Attachment]] = field(
        default=("", (), ()), repr=False, compare=False
    )
    # The results of nbmilter's own checks on arrival. They outrank Authentication-Results.
    check_results: CheckResults | None = None
    # `attachments.extraction.load_attachment_content` turns the first into the second.
    pending_attachments: PendingAttachments | None = field(default=None, repr=False, compare=False)
    attachment_content: AttachmentContent = field(default=NO_CONTENT, compare=False)
    source: bytes = field(default=b"", repr=False, compare=False)  # The truncated message.

    def get_undecoded_headers(self, name: str) -> list[str]:
        """Return the values of the header `name` without decoding RFC 2047 encoded words."""
        if name not in self.headers:
            return []
        end = scan_root_entity(self.source, 0, len(self.source)).header_end
        return [
            match[0].partition(b":")[2].decode(errors="replace")
            for match in FIELD.finditer(self.source, 0, end)
            if match[1].lower().decode() == name
        ]


def parse_message(raw: Content) -> ParsedMessage:
    """Parse `raw` in bounded time and memory. Accepts any bytes, and never raises."""
    message = _parse_truncated(raw)
    if message.attachments or message.has_inline_file:
        message.pending_attachments = find_pending_attachments(raw)
    return message


def _parse_truncated(raw: Content) -> ParsedMessage:
    source = unquote_from_lines(truncate_message(raw))
    if preamble := PREAMBLE.match(source):
        source = source[preamble.end() :]
    if is_cheap_to_parse(source):
        try:
            return _parse_source(source)
        except ParseError:
            pass
    try:
        return _parse_source(rebuild_message(source))
    except ParseError:
        text = decode_text(source, "")
        visible = collapse_whitespace(text, MAX_PART_CHARACTERS)
        return ParsedMessage(
            text=visible, has_gtube=GTUBE in text, fingerprint_content=(visible, (), ())
        )


def _parse_source(source: bytes) -> ParsedMessage:
    root = parse_email_tree(source, mode="lazy")
    message = ParsedMessage(_lowercase_header_names(root.headers), source=source)
    text_parts = _collect_parts(message, root)
    # The text limit goes to inline parts before attachments, and to HTML before its plain-text
    # alternative, which may be a decoy.
    text_parts.sort(key=lambda text: (text.is_attached, not text.is_html))
    _extract_visible_text(message, text_parts)
    _extract_header_fields(message, source, text_parts[0].charset if text_parts else "")
    if message.attachments:
        _repair_file_names(message)
    message.fingerprint_content = message.text, tuple(message.links), tuple(message.attachments)
    return message


class _TextPart(Struct):
    content: str
    charset: str
    is_html: bool
    is_attached: bool


def _collect_parts(message: ParsedMessage, root: PyLazyMimePart) -> list[_TextPart]:
    text_parts = []
    charsets = CharsetResolver()
    has_quoted_printable = False
    stack = [(root, False)]
    while stack:
        part, is_attached = stack.pop()
        is_attached |= part.disposition == "attachment"
        media_type = part.content_type
        if children := part.children:
            stack += [(child, is_attached) for child in reversed(children)]
            continue
        if media_type.startswith("multipart/") or not _MEDIA_TYPE.fullmatch(media_type):
            raise MimeStructureError(f"empty multipart or invalid media type: {media_type!r}")
        is_attached |= media_type not in BODY_TYPES
        if not is_attached and part.filename:
            message.has_inline_file = True
        if is_attached and len(message.attachments) < MAX_ATTACHMENTS:
            message.attachments.append(Attachment(part.filename, media_type))
        if media_type.startswith("text/"):
            headers = message.headers if part is root else _lowercase_header_names(part.headers)
            encoding = headers.get("content-transfer-encoding", [""])[0].lower()
            if encoding not in _ENCODINGS and encoding.lstrip().startswith(_ENCODINGS):
                raise DecodeError(f"the MIME library does not recognize encoding {encoding!r}")
            has_quoted_printable |= encoding == "quoted-printable"
            label = parse_charset(headers.get("content-type", [""])[0])
            encoded = part.content or b""
            charset = charsets.resolve(encoded, label, is_html=media_type == "text/html")
            content = decode_text(encoded, charset)
            message.has_gtube |= GTUBE in content
            text_parts.append(_TextPart(content, charset, media_type == "text/html", is_attached))
    if (
        has_quoted_printable
        and not message.source.isascii()
        and _has_8bit_quoted_printable(message.source)
    ):
        raise DecodeError("the MIME library drops 8-bit bytes from quoted-printable parts")
    return text_parts


def _repair_file_names(message: ParsedMessage) -> None:
    """Decode again, from the undecoded headers, the file names that the MIME library misreads."""
    source, attachments = message.source, message.attachments
    if not any(_is_misdecoded(name) for name, _ in attachments) and not (
        any(not name for name, _ in attachments) and b"name*" in source
    ):
        return
    parts = (
        part
        for part in iter_leaf_parts(scan_root_entity(source, 0, len(source)))
        if part.is_attachment or part.media_type.decode() not in BODY_TYPES
    )
    for index, ((name, media_type), part) in enumerate(zip(attachments, parts, strict=False)):
        if (not name or _is_misdecoded(name)) and part.media_type.decode() == media_type:
            disposition, content_type = (
                decode_text(_LINE_BREAK.sub(b" ", value[:MAX_PART_FIELD_BYTES]), "")
                for value in (part.disposition, part.content_type)
            )
            attachments[index] = Attachment(parse_file_name(disposition, content_type), media_type)


def _is_misdecoded(value: str) -> bool:
    """Return whether the MIME library skipped an encoded word of `value`, or split a character."""
    return "=?" in value or "\ufffd" in value


def _has_8bit_quoted_printable(source: bytes) -> bool:
    return any(
        part.encoding == b"quoted-printable"
        and not part.buffer[part.body_start : part.end].isascii()
        for part in iter_leaf_parts(scan_root_entity(source, 0, len(source)))
    )


def _lowercase_header_names(original: dict[str, list[str]]) -> dict[str, list[str]]:
    headers = {name.lower(): values for name, values in original.items()}
    if len(headers) < len(original):
        headers = {}
        for name, values in original.items():
            headers.setdefault(name.lower(), []).extend(values)
    return headers


def _extract_visible_text(message: ParsedMessage, text_parts: list[_TextPart]) -> None:
    visible_texts = []
    remaining_characters = MAX_TEXT_CHARACTERS
    for text in text_parts:
        limit = min(remaining_characters, MAX_PART_CHARACTERS)
        if text.is_html:
            visible, markup, links, has_hidden_text, image_hosts = parse_html(text.content, limit)
            message.image_hosts = message.image_hosts or image_hosts
            message.markup = message.markup or markup
            message.has_hidden_text |= has_hidden_text
        else:
            visible = collapse_whitespace(text.content, limit)
            links = find_text_links(visible)
        message.links += links[: MAX_LINKS - len(message.links)]
        if visible:
            visible_texts.append(visible)
            remaining_characters -= len(visible) + 1
            if remaining_characters <= 0:
                break
    message.text = "\n".join(visible_texts)


def _extract_header_fields(message: ParsedMessage, source: bytes, charset: str) -> None:
    headers = message.headers
    while headers.get("content-type", [""])[0] == TRUNCATED_CONTENT_TYPE:
        del headers["content-type"][0]
        if not headers["content-type"]:
            del headers["content-type"]
    for name in ("subject", "from"):
        if name in headers:
            value = headers[name][0]
            if _is_misdecoded(value):
                headers[name][0] = _decode_raw_value(_find_raw_value(name, source), charset)
            else:
                headers[name][0] = _decode_header_value(value, source, charset)
    message.subject = headers.get("subject", [""])[0]
    message.message_id = headers.get("message-id", [""])[0].strip()
    if "from" in headers:
        raw_value = _find_raw_value("from", source)[:MAX_FROM_BYTES]
        message.sender_name, message.sender_address = _parse_sender(raw_value, charset)
        if not message.sender_address:
            message.sender_name = headers["from"][0]
    limit = MAX_DISPLAYED_CHARACTERS
    displayed = f"{message.subject[:limit]} {message.sender_name[:limit]}"
    message.has_disguised_header = has_disguised_letters(displayed)


def _find_raw_value(name: str, source: bytes) -> bytes:
    match = _RAW_FIELDS[name].match(source) or _LATER_RAW_FIELDS[name].search(source)
    return match[1] if match else b""


def _decode_raw_value(value: bytes, charset: str) -> str:
    unfolded = _LINE_BREAK.sub(b" ", value)
    try:
        text = unfolded.decode()
    except UnicodeDecodeError:
        text = decode_text(unfolded, CharsetResolver().resolve(unfolded, charset))
    return decode_words(text).strip()


def _decode_header_value(value: str, source: bytes, charset: str) -> str:
    """Decode the header `value`, applying the body's `charset` to raw 8-bit text.

    The MIME library decodes such text as Latin-1 unless it is valid UTF-8.
    """
    if not value.isascii() and max(value) <= "\xff":
        raw = value.encode("latin-1")
        has_charset = charset not in ("", "us-ascii", "utf-8")
        if (has_charset or _NON_LATIN_BYTES.search(raw)) and all(
            word in source for word in raw.split(None, 20)[:20]
        ):
            value = decode_text(raw, CharsetResolver().resolve(raw, charset))
    return value.strip()


@lru_cache(maxsize=512)
def _parse_sender(value: bytes, charset: str) -> tuple[str, str]:
    """Return the display name and the address in `value`, the undecoded From header.

    In the decoded header, a display name could be mistaken for the address.
    """
    line = b"From:%b\n\n" % value
    sender = parse_email(line, mode="metadata").from_
    if sender is None:
        bracketed = _BRACKETED_ADDRESS.findall(line)
        return "", decode_text(bracketed[-1], "") if bracketed else ""
    name = sender.display_name or ""
    if _is_misdecoded(name) and b"<" in value:
        return _decode_raw_value(
            value.rpartition(b"<")[0].strip().strip(b'"'), charset
        ), sender.address
    return decode_words(_decode_header_value(name, line, charset)), sender.address
