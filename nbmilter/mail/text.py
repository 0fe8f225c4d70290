"""Charset decoding and normalization of message text."""

import binascii
import codecs
import re
from contextlib import suppress
from itertools import groupby

from fast_mail_parser import parse_email

GTUBE = "XJS*C4JDBQADN1.NSBN3*2IDNEN*GTUBE-STANDARD-ANTI-UBE-TEST-EMAIL*C.34X"

_QUOTED_FROM_PREFIX = re.compile(rb">From ")  # Faster than `in`, which stops at every space.
_QUOTED_FROM = re.compile(rb"\n>++From ")
# The MIME library uses WHATWG charset labels, which lack some that occur in mail. It would drop all
# text for the labels in the last two lines, which would let a sender conceal it.
_CHARSET_ALIASES = {
    **{"cp874": "windows-874", "cp932": "shift_jis", "cp936": "gbk", "cp949": "euc-kr"},
    **{"cp950": "big5", "iso-2022-jp-2": "iso-2022-jp", "": "utf-8", "us-ascii": "utf-8"},
    **{"ms932": "shift_jis", "ms936": "gbk", "euc_jp": "euc-jp", "big5hkscs": "big5"},
    **dict.fromkeys(("csiso2022kr", "hz-gb-2312", "iso-2022-cn", "iso-2022-cn-ext"), "utf-8"),
    **dict.fromkeys(("iso-2022-kr", "replacement"), "utf-8"),
}
_ASCII_SUPERSETS = frozenset({"", "us-ascii", "utf-8", "iso-8859-1", "windows-1252"})
_UTF16_PREFIXES = ("utf-16", "ucs-2", "unicode", "csunicode", "iso-10646")
# The groups are the charset without its language suffix (RFC 2231), the encoding and the payload.
_ENCODED_WORD = re.compile(
    r"=\?([\w.:-]{1,40}+)(?:\*[\w-]*+)?\?([bq])\?([ ->@-~]*+)\?=", re.IGNORECASE | re.ASCII
)
_ENCODED_WORD_RUN = re.compile(
    rf"(?>{_ENCODED_WORD.pattern}(?:\s++(?==\?))?)++", _ENCODED_WORD.flags
)
_NOT_BASE64 = re.compile(r"[^A-Za-z0-9+/]++")
# Decoders report a return to ASCII as an error if another escape sequence follows it directly.
_REDUNDANT_ESCAPE = re.compile(rb"\x1b\([BJ](?=\x1b)")
# Soft hyphens, zero-width and direction marks, fillers, variation selectors and tag characters.
_INVISIBLE_CLASS = (
    "[\0\xad\u034f\u061c\u115f\u1160\u17b4\u17b5\u180b-\u180f\u200b-\u200f\u202a-\u202e"
    "\u2060-\u206f\u2800\u3164\ufe00-\ufe0f\ufeff\uffa0\U000e0000-\U000e0fff]"
)
_INVISIBLE = re.compile(f"{_INVISIBLE_CLASS}{_INVISIBLE_CLASS}*+")  # `+` alone is slower to search.
_VISIBLE_ASCII = bytes(range(1, 128))


def decode_text(content: bytes, charset: str) -> str:
    """Decode `content` by its byte-order mark, or else by `charset`. Never raises."""
    if charset in _ASCII_SUPERSETS and content.isascii():
        return content.decode("ascii")
    # A truncated part has a UTF-8 byte-order mark and its original, possibly unknown, charset.
    label = (
        "utf-8" if content.startswith(codecs.BOM_UTF8) else _CHARSET_ALIASES.get(charset, charset)
    )
    if label.startswith(_UTF16_PREFIXES) and content.isascii() and b"\0" not in content:
        return content.decode("ascii")  # A false label would conceal the text.
    if label == "utf-8":
        with suppress(UnicodeDecodeError):
            return content.removeprefix(codecs.BOM_UTF8).decode()
    part = b"Content-Type: text/plain; charset=%b\n\n%b" % (label.encode(), content)
    return "".join(parse_email(part).text_plain)


def decode_words(value: str) -> str:
    """Decode RFC 2047 encoded words leniently, as mail clients do. Never raises."""
    return _ENCODED_WORD_RUN.sub(_decode_word_run, value) if "=?" in value else value


def decode_base64(text: str) -> bytes:
    """Decode `text`, ignoring its padding and any other character that is not a digit."""
    digits = _NOT_BASE64.sub("", text)
    return binascii.a2b_base64(
        digits[: len(digits) - (len(digits) % 4 == 1)] + "=" * (-len(digits) % 4 % 3)
    )


def _decode_word_run(run: re.Match[str]) -> str:
    """Decode adjacent words of one charset together, since a character may span two of them."""
    texts = []
    for charset, words in groupby(_ENCODED_WORD.findall(run[0]), lambda word: word[0].lower()):
        content = b"".join(
            decode_base64(payload) if encoding in "bB" else binascii.a2b_qp(payload, header=True)
            for _, encoding, payload in words
        )
        texts.append(decode_text(_REDUNDANT_ESCAPE.sub(b"", content), charset))
    return "".join(texts)


def remove_invisible_characters(text: str) -> str:
    # Most text is nearly all ASCII, which `translate` skips faster than the pattern does.
    candidates = text.encode(errors="replace").translate(None, _VISIBLE_ASCII).decode()
    return _INVISIBLE.sub("", text) if _INVISIBLE.search(candidates) else text


def collapse_whitespace(text: str, limit: int) -> str:
    """Collapse whitespace, drop invisible characters, and truncate to `limit` characters."""
    if not text.isascii() or "\0" in text:
        text = remove_invisible_characters(text)
    max_words = limit // 2 + 1
    window = 2 * limit
    collapsed = " ".join(text[:window].split())
    if len(collapsed) < limit and len(text) > window:
        collapsed = " ".join(text.split(None, max_words)[:max_words])
    return collapsed[:limit].rstrip()


def unquote_from_lines(raw: bytes) -> bytes:
    """Remove every level of mbox `>From ` quoting from `raw`."""
    return _QUOTED_FROM.sub(b"\nFrom ", raw) if _QUOTED_FROM_PREFIX.search(raw) else raw
