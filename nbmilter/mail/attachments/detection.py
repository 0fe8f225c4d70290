"""Selection of the attachments that have a parser, by their first bytes, name and media type."""

import re
from enum import StrEnum, auto
from itertools import islice
from typing import NamedTuple

from nbmilter.mail.attachments.content import (
    NO_CONTENT,
    AttachmentContent,
    combine_contents,
    decode_record,
)
from nbmilter.mail.attachments.file_names import get_extensions, inspect_file_names
from nbmilter.mail.mime_scanner import Entity, iter_body_chunks, iter_leaf_parts, scan_root_entity
from nbmilter.mail.parameters import parse_file_name
from nbmilter.mail.spool import Content
from nbmilter.mail.truncation import BODY_TYPES

MAX_INSPECTED_PARTS = 200
MAX_DOCUMENTS = 20
PREFIX_BYTES = 1_500  # A PDF header may start anywhere in the first 1,024 decoded bytes.

_HTML_EXTENSIONS = frozenset({"htm", "html", "shtm", "shtml", "xht", "xhtml"})
# These formats are zip files whose member names say nothing about the message.
_ZIP_CONTAINER_EXTENSION = re.compile(r"(?:doc|dot|xls|xlt|ppt|pps|vsd)[xm]|od[gpst]|epub|jar")
_FIRST_MARKER = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*+(?:(?P<calendar>begin:vcalendar)|(?:<\?xml[^>]*+>\s*+)?"
    rb"<(?:!doctype\s++)?(?:(?P<svg>svg)|(?P<html>html|head|body|script|meta|form))\b)",
    re.IGNORECASE,
)


class Format(StrEnum):
    CALENDAR = auto()
    HTML = auto()
    PDF = auto()
    SVG = auto()
    TNEF = auto()
    ZIP = auto()


class Document(NamedTuple):
    format: Format
    part: Entity
    is_recorded: bool  # Its text and links are in the record of a truncated message.


class PendingAttachments(NamedTuple):
    documents: list[Document]
    known_content: AttachmentContent  # What needs no parser.


def detect_format(prefix: bytes, name: str, media_type: str = "") -> Format | None:
    """Return the format of a file that starts with `prefix`, or None if it has no parser."""
    extension = get_extensions(name)[1]
    if prefix.startswith(b"\x78\x9f\x3e\x22"):
        return Format.TNEF
    if extension in _HTML_EXTENSIONS:
        return Format.HTML
    if prefix.startswith(b"PK\x03\x04") or extension == "zip":
        return None if _ZIP_CONTAINER_EXTENSION.fullmatch(extension) else Format.ZIP
    if extension in ("svg", "svgz") or media_type == "image/svg+xml":
        return Format.SVG
    if media_type in ("text/html", "application/xhtml+xml"):
        return Format.HTML
    is_text = media_type.startswith("text/")
    if b"%PDF-" in prefix and (extension == "pdf" or not is_text):
        return Format.PDF
    marker = _FIRST_MARKER.match(prefix)
    # Source code, such as a template or a component, may also start with an HTML tag.
    if marker and (marker["calendar"] or (not is_text and extension in ("", "bin", "dat", "pdf"))):
        return Format(str(marker.lastgroup))
    return None


def find_pending_attachments(raw: Content) -> PendingAttachments | None:
    """Inspect the untruncated message `raw` without running a parser. None means no content."""
    record = decode_record(raw)
    documents, names = [], []
    for part in islice(iter_leaf_parts(scan_root_entity(raw, 0, len(raw))), MAX_INSPECTED_PARTS):
        media_type = part.media_type.decode()
        name = _parse_file_name(part)
        if media_type in BODY_TYPES and not part.is_attachment and not name:
            continue
        names.append(name)
        head = part._replace(end=min(part.end, part.body_start + PREFIX_BYTES))
        prefix = b"".join(iter_body_chunks(head))
        if prefix and (file_format := detect_format(prefix, name, media_type)):
            # Truncation keeps part of each text/* body, whose full content is in `record`. Other
            # parts are always parsed, so that a forged record conceals nothing.
            is_recorded = record is not None and media_type.startswith("text/")
            documents.append(Document(file_format, part, is_recorded))
    known_content = combine_contents([record or NO_CONTENT, inspect_file_names(names)])
    if not documents and known_content == NO_CONTENT:
        return None
    return PendingAttachments(documents[:MAX_DOCUMENTS], known_content)


def _parse_file_name(part: Entity) -> str:
    return parse_file_name(
        part.disposition.decode(errors="replace"), part.content_type.decode(errors="replace")
    )
