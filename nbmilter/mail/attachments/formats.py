"""The parser of each attachment format. Only the parser process may call these."""

import binascii
import io
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from html import unescape
from itertools import islice
from urllib.parse import unquote
lazy import ctypes
lazy import gzip
lazy import zipfile
lazy from xml.etree import ElementTree

lazy import icalendar
lazy import pypdfium2
lazy import tnefparse  # type: ignore[import-untyped]
lazy from striprtf.striprtf import rtf_to_text

from nbmilter.mail.attachments.content import (
    MAX_LINKS,
    MAX_TEXT_CHARACTERS,
    AttachmentContent,
    combine_contents,
)
from nbmilter.mail.attachments.detection import PREFIX_BYTES, Format, detect_format
from nbmilter.mail.attachments.file_names import inspect_file_names
from nbmilter.mail.charsets import CharsetResolver
from nbmilter.mail.html.extraction import parse_html
from nbmilter.mail.links import find_text_links, unwrap_link
from nbmilter.mail.text import collapse_whitespace, decode_text

MAX_PDF_PAGES = 5
MAX_NESTING_DEPTH = 2
MAX_NESTED_FILES = 10
MAX_DECOMPRESSED_BYTES = 8 << 20

_NAMESPACE_PREFIX = "http://www.w3.org/"
_PASSWORD_INPUT = re.compile(
    r"""<(?:\w++:)?input\b(?:"[^"<]*+"|[^<>])*?(?<![\w-])type\s*+=[\s\\"']*+password""",
    re.IGNORECASE,
)
_SCRIPT = re.compile(r"<script\b[^<>]*+>([^<]*+(?:<(?!/script|!\[CDATA)[^<]*+)*+)", re.IGNORECASE)
_BASE64_LITERAL = re.compile(r"""(?:atob\(\s*+["'`]|text/html;base64,)([A-Za-z0-9+/]{16,}+)""")
_CALENDAR_PROPERTIES = ("SUMMARY", "DESCRIPTION", "LOCATION", "COMMENT", "URL", "ATTACH")

type _Contents = Iterator[AttachmentContent]


def parse_document(
    file_format: Format, data: bytes, charset: str = "", depth: int = 0
) -> AttachmentContent:
    """Return the content of `data`. After a parser error, return what was extracted before it."""
    contents = []
    try:
        for content in _PARSERS[file_format](data, charset, depth):
            contents.append(content)
    except ImportError:
        raise  # An installation error ends the process, so that the parent logs a failure.
    except Exception:  # The libraries raise arbitrary types, even MemoryError, for malformed files.
        pass
    return combine_contents(contents)


def _decode_document(data: bytes, label: str) -> str:
    return decode_text(data, CharsetResolver().resolve(data, label, is_html=True))


def _build_text_content(text: str) -> AttachmentContent:
    return AttachmentContent(collapse_whitespace(text, MAX_TEXT_CHARACTERS), _find_links(text))


def _find_links(text: str) -> tuple[tuple[str, str], ...]:
    links = find_text_links(text)
    return _build_links(target for target, _ in links if not target.startswith(_NAMESPACE_PREFIX))


def _build_links(targets: Iterable[str]) -> tuple[tuple[str, str], ...]:
    return tuple((unwrap_link(target), "") for target in islice(targets, MAX_LINKS))


def _parse_markup(html: str) -> AttachmentContent:
    parsed = parse_html(html, MAX_TEXT_CHARACTERS)
    links = tuple((link.target, link.text) for link in parsed.links)
    return AttachmentContent(parsed.text, links)


def _inspect_active_content(markup: str) -> AttachmentContent:
    """Find password fields and script URLs, also under one layer of common encodings."""
    literals = [
        binascii.a2b_base64(literal[: len(literal) // 4 * 4]).decode(errors="replace")
        for literal in _BASE64_LITERAL.findall(markup)
    ]
    decoded = " ".join([markup, unescape(unquote(markup)), *literals])
    scripts = " ".join([*_SCRIPT.findall(markup.replace("<![CDATA[", "")), *literals])
    return AttachmentContent(
        links=_find_links(scripts), has_password_form=bool(_PASSWORD_INPUT.search(decoded))
    )


def _parse_html(data: bytes, charset: str, _depth: int) -> _Contents:
    html = _decode_document(data, charset)
    yield _parse_markup(html)
    yield _inspect_active_content(html)


def _parse_svg(data: bytes, charset: str, _depth: int) -> _Contents:
    if data.startswith(b"\x1f\x8b"):
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_DECOMPRESSED_BYTES)
    markup = _decode_document(data, charset)
    try:
        root = ElementTree.fromstring(markup)
    except ElementTree.ParseError:  # Browsers render a document up to its first error.
        yield _parse_markup(markup.replace("</text>", " "))
    else:
        texts, targets = [], []
        for element in root.iter():
            tag = element.tag.rpartition("}")[2]
            if tag in ("script", "style"):
                element.text = ""
            targets += [
                value.strip()
                for key, value in element.items()
                if key.endswith(("href", "src", "action")) and "//" in value[:10]
            ]
        for element in root.iter():
            tag = element.tag.rpartition("}")[2]
            if tag == "text":
                # A span with its own position starts a new line; others continue a word.
                for span in element.iterfind(".//*[@x]"):
                    span.text = f" {span.text or ''}"
                texts.append("".join(element.itertext()))
            elif tag == "foreignObject":
                texts += element.itertext()
        yield AttachmentContent(links=_build_links(targets))
        yield _build_text_content(" ".join(texts))
    yield _inspect_active_content(markup)


def _parse_calendar(data: bytes, charset: str, _depth: int) -> _Contents:
    # A line may be folded inside a multi-byte character, so unfold before decoding.
    text = _decode_document(re.sub(rb"\r?\n[ \t]", b"", data), charset).strip()
    # As bytes, because the library treats a one-line string as a file path.
    for calendar in icalendar.Calendar.from_ical(text.encode(), multiple=True):
        for component in calendar.walk():
            for name, value in component.property_items(recursive=False, sorted=False):
                if name in _CALENDAR_PROPERTIES and isinstance(value, str):
                    is_html = "</" in value or "<br" in value
                    yield (_parse_markup if is_html else _build_text_content)(str(value))
                elif name == "X-ALT-DESC":
                    yield _parse_markup(str(value))


def _parse_pdf(data: bytes, _charset: str, _depth: int) -> _Contents:
    with closing(pypdfium2.PdfDocument(data)) as document:
        for index in range(min(len(document), MAX_PDF_PAGES)):
            page = document[index]
            yield AttachmentContent(links=_build_links(_iter_pdf_link_targets(document, page)))
            # PDFium marks a hyphen at a line break with U+0002.
            yield _build_text_content(page.get_textpage().get_text_bounded().replace("\x02", ""))


def _iter_pdf_link_targets(
    document: pypdfium2.PdfDocument, page: pypdfium2.PdfPage
) -> Iterator[str]:
    api = pypdfium2.raw
    position, link = ctypes.c_int(0), api.FPDF_LINK()
    while api.FPDFLink_Enumerate(page, ctypes.byref(position), ctypes.byref(link)):
        action = api.FPDFLink_GetAction(link)
        if action and (size := api.FPDFAction_GetURIPath(document, action, None, 0)):
            buffer = ctypes.create_string_buffer(size)
            api.FPDFAction_GetURIPath(document, action, buffer, size)
            yield buffer.value.decode(errors="replace").strip()


def _parse_tnef(data: bytes, _charset: str, depth: int) -> _Contents:
    tnef = tnefparse.TNEF(data, do_checksum=False)

    def decode_value(value: str | bytes) -> str:
        if isinstance(value, bytes):
            value = value.decode(tnef.codepage or "cp1252", errors="replace")
        return value.rstrip("\0")

    names = []
    for attachment in tnef.attachments:
        try:
            names.append(decode_value(attachment.long_filename()))
        except UnicodeDecodeError as error:  # The library assumes UTF-8 for a short name.
            names.append(decode_value(error.object))
    yield AttachmentContent(file_names=tuple(filter(None, names)))
    yield inspect_file_names(names)
    if tnef.htmlbody:
        yield _parse_markup(decode_value(tnef.htmlbody))
    elif tnef.body:
        yield _build_text_content(decode_value(tnef.body))
    else:
        with suppress(Exception):  # A corrupt body must not conceal the attached files.
            rtf = decode_value(tnef.rtfbody or b"")
            yield _build_text_content(rtf_to_text(rtf, errors="replace"))
            yield AttachmentContent(links=_find_links(rtf) if "HYPERLINK" in rtf else ())
    if depth < MAX_NESTING_DEPTH:
        for name, attachment in zip(names[:MAX_NESTED_FILES], tnef.attachments, strict=False):
            if file_format := detect_format(attachment.data[:PREFIX_BYTES], name):
                yield parse_document(file_format, attachment.data, depth=depth + 1)


def _parse_zip(data: bytes, _charset: str, depth: int) -> _Contents:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        names = [member.filename for member in members]
        yield AttachmentContent(file_names=tuple(names))
        yield inspect_file_names(names, is_archive=True)
        if depth >= MAX_NESTING_DEPTH:
            return
        for member in members[:MAX_NESTED_FILES]:
            file_format = detect_format(b"", member.filename)
            # The sign-in page of a source tree is not a phishing form.
            if file_format is Format.ZIP or (file_format and len(members) == 1):
                with suppress(Exception), archive.open(member) as file:  # It may be encrypted.
                    yield parse_document(
                        file_format, file.read(MAX_DECOMPRESSED_BYTES), depth=depth + 1
                    )


_PARSERS: dict[Format, Callable[[bytes, str, int], _Contents]] = {
    Format.CALENDAR: _parse_calendar,
    Format.HTML: _parse_html,
    Format.PDF: _parse_pdf,
    Format.SVG: _parse_svg,
    Format.TNEF: _parse_tnef,
    Format.ZIP: _parse_zip,
}
