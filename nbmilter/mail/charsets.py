"""Selection of the charset of a text whose label is missing or wrong."""

import codecs
import re

lazy import chardet

MAX_DETECTIONS = 4  # For each message, since one takes milliseconds.
MAX_DETECTION_BYTES = 2_000
MAX_META_SEARCH_BYTES = 8 << 10

_UNRELIABLE_LABELS = frozenset(
    {"", "ansi", "ascii", "default", "default_charset", "unknown", "unknown-8bit", "x-unknown"}
    | {"us-ascii", "utf-8", "utf8"}
)
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
# All are supersets of ASCII, so that a wrong result cannot conceal ASCII text.
_DETECTED_CHARSETS = (
    *(f"cp{number}" for number in (874, 932, 949, *range(1250, 1259))),
    *("big5", "euc-jp", "gb18030", "iso-8859-2", "iso-8859-5", "iso-8859-7", "koi8-r", "koi8-u"),
)
_META_TAG = re.compile(rb"<meta\s([^<>]*+)", re.IGNORECASE)
_META_CHARSET = re.compile(rb"""(?<![\w-])charset\s*+=[\s"']*+([\w.:-]{1,40})""", re.IGNORECASE)
_NON_ASCII_WORD = re.compile(rb"(?<![^\s<>])[^\s<>\x80-\xff]*+[\x80-\xff][^<>\n]{0,200}+")


class CharsetResolver:
    """Resolves the charsets of one message's parts, with at most `MAX_DETECTIONS` detections."""

    def __init__(self) -> None:
        self._detection_count = 0
        self._detected_charset = "windows-1252"

    def resolve(self, content: bytes, label: str, *, is_html: bool = False) -> str:
        """Return the charset to decode `content` with, which is `label` if that is plausible."""
        if label not in _UNRELIABLE_LABELS:
            return label
        if content.isascii():
            return "iso-2022-jp" if b"\x1b" in content and b"\x1b$B" in content else label
        if content.startswith(_BYTE_ORDER_MARKS):
            return label
        if _is_mostly_utf8(content):
            return "utf-8"
        if is_html and (charset := _find_meta_charset(content)):
            return charset
        if self._detection_count < MAX_DETECTIONS:
            self._detection_count += 1
            self._detected_charset = _detect_charset(content)
        return self._detected_charset


def _is_mostly_utf8(content: bytes) -> bool:
    text = content.decode(errors="replace")
    if "\ufffd" not in text:
        return True
    invalid_count = text.count("\ufffd") - content.count("\ufffd".encode())
    return len(text) - len(text.encode("ascii", "ignore")) >= 2 * invalid_count


def _find_meta_charset(content: bytes) -> str:
    for tag in _META_TAG.finditer(content, 0, MAX_META_SEARCH_BYTES):
        if match := _META_CHARSET.search(tag[1]):
            label = match[1].decode().lower()
            # A document whose tags are readable as ASCII is not UTF-16.
            is_wrong = label in _UNRELIABLE_LABELS or label.startswith(("utf", "ucs", "unicode"))
            return "" if is_wrong else label
    return ""


def _detect_charset(content: bytes) -> str:
    sample = content
    if len(content) > MAX_DETECTION_BYTES:  # Skip markup and ASCII padding.
        sample = b" ".join(_NON_ASCII_WORD.findall(content))[:MAX_DETECTION_BYTES]
    result = chardet.detect(sample, include_encodings=_DETECTED_CHARSETS)
    return (result["encoding"] or "windows-1252").lower()
