"""The text of a message for display: with its line breaks, and one part of each alternative."""

from collections.abc import Iterable
from itertools import islice

from nbmilter.mail.charsets import CharsetResolver
from nbmilter.mail.html.extraction import extract_html_lines
from nbmilter.mail.mime_scanner import Entity, iter_body_chunks, iter_leaf_parts, scan_root_entity
from nbmilter.mail.parameters import parse_charset
from nbmilter.mail.spool import Content
from nbmilter.mail.text import collapse_whitespace, decode_text

MAX_PREVIEW_CHARACTERS = 20_000
_MAX_PART_BYTES = 512 << 10
_MAX_PARTS = 20


def extract_preview(content: Content) -> str:
    """Return the visible inline text of `content`. It may have control characters."""
    root = scan_root_entity(content, 0, len(content))
    texts = (
        _extract_alternative(part) if _is_alternative(part) else _extract_text([part])
        for part in islice(iter_leaf_parts(root, _is_alternative), _MAX_PARTS)
    )
    return "\n\n".join(filter(None, texts))[:MAX_PREVIEW_CHARACTERS]


def _is_alternative(part: Entity) -> bool:
    return part.media_type == b"multipart/alternative"


def _extract_alternative(container: Entity) -> str:
    """Prefer HTML, as mail clients do: the plain-text part may be a decoy."""
    parts = list(islice(iter_leaf_parts(container), _MAX_PARTS))
    html_parts = (part for part in parts if part.media_type == b"text/html")
    return _extract_text(html_parts) or _extract_text(parts)


def _extract_text(parts: Iterable[Entity]) -> str:
    """Return the text of the first inline part in `parts` that has any."""
    for part in parts:
        if part.is_attachment or part.media_type not in (b"text/plain", b"text/html"):
            continue
        is_html = part.media_type == b"text/html"
        end = min(part.end, part.body_start + _MAX_PART_BYTES)
        body = b"".join(iter_body_chunks(part._replace(end=end)))
        label = parse_charset(part.content_type.decode("latin-1"))
        text = decode_text(body, CharsetResolver().resolve(body, label, is_html=is_html))
        if visible := _join_lines(extract_html_lines(text) if is_html else text.splitlines()):
            return visible
    return ""


def _join_lines(lines: list[str]) -> str:
    """Collapse the whitespace in each line, and each run of empty lines."""
    collapsed_lines = [""]
    for line in lines:
        if (line := collapse_whitespace(line, MAX_PREVIEW_CHARACTERS)) or collapsed_lines[-1]:
            collapsed_lines.append(line)
    return "\n".join(collapsed_lines).strip()
