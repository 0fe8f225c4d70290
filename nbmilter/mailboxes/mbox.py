"""Splitting of an mbox into messages (RFC 4155, and the variants that mail clients write)."""

import re
from collections.abc import Iterator

from nbmilter.mail.header_block import find_header_end
from nbmilter.mail.spool import Content, release_pages

MAX_HEADER_SEARCH_BYTES = 64 << 10
# Bounds a separator and the header after it, at a Content-Length offset.
MAX_SEPARATOR_BYTES = 4 << 10

_BOM = rb"(?:\xef\xbb\xbf)?"
_SPACE = rb"(?: |\xc2\xa0)"
# "From SENDER DATE". Some Thunderbird versions leave out the date, or both.
_STANDARD_FROM_LINE = (
    rb"From%b(?=[^\r\n]{0,530}+\r?\n)"  # The lookahead and the atomic group limit backtracking.
    rb"(?>(?:[^\r\n]{0,400}?%b\d\d?:\d\d[^\r\n]{0,40}\d\d[^\r\n]{0,80}+|-? ?)\r?\n)"
) % (_SPACE, _SPACE)
_ANY_FROM_LINE = rb"From%b(?![ \t]*:)[^\n]*+\n" % _SPACE
_HEADER = rb"[\w-]{1,80}:[^\n]*+\n(?>[ \t][^\n]*+\n)*+"
# Many writers leave "From " unquoted in a body, so the line alone does not start a message.
_STANDARD_SEPARATOR = re.compile(rb"\n%b%b(?=%b)" % (_BOM, _STANDARD_FROM_LINE, _HEADER))
# Used if the file's first separator is nonstandard.
_ANY_SEPARATOR = re.compile(
    rb"\n(?:%b%b|(?:(?<=\n\n)|(?<=\n\r\n))%b)(?=%b)"
    % (_BOM, _STANDARD_FROM_LINE, _ANY_FROM_LINE, _HEADER)
)
_FIRST_LINE = re.compile(
    rb"%b[\r\n]{0,20}+(?:(%b)|%b)" % (_BOM, _STANDARD_FROM_LINE, _ANY_FROM_LINE)
)
_CONTENT_LENGTH = re.compile(rb"\nContent-Length: *(\d{1,12})\r?\n", re.IGNORECASE)
_QUOTED_FROM = re.compile(rb"\n>(>*+From )")


def find_first_message_offset(content: Content) -> int:
    """Return the offset after the "From " line that starts `content`, or 0 if there is none."""
    first_line = _FIRST_LINE.match(content)
    return first_line.end() if first_line else 0


def split_mbox(content: Content) -> Iterator[bytes]:
    first_line = _FIRST_LINE.match(content)
    assert first_line
    start, pattern = first_line.end(), _STANDARD_SEPARATOR if first_line[1] else _ANY_SEPARATOR
    while separator := _find_separator(content, start, pattern):
        yield _unquote_message(content[start : separator.start() + 1])
        start = separator.end()
        release_pages(content)
    yield _unquote_message(content[start:])


def _find_separator(
    content: Content, start: int, pattern: re.Pattern[bytes]
) -> re.Match[bytes] | None:
    """Return the first separator after `start`, skipping a body with a valid Content-Length.

    Dovecot and mutt write that header, and then do not quote "From " lines.
    """
    separator = pattern.search(content, start)
    if separator is None:
        return None
    # Without the first bound, each message with no blank line would search its successors.
    search_end = min(separator.start() + 1, start + MAX_HEADER_SEARCH_BYTES)
    header_end, body_start = find_header_end(content, start, search_end)
    length = _CONTENT_LENGTH.search(content, start - 1, header_end)
    if length and body_start > header_end and (end := body_start + int(length[1])) <= len(content):
        is_last = content[end : end + 3] in (b"", b"\n", b"\r\n")
        match_end = end + MAX_SEPARATOR_BYTES
        if is_last or any(pattern.match(content, end + offset, match_end) for offset in (-1, 0, 1)):
            return pattern.search(content, end - 1) if separator.start() < end - 1 else separator
    return separator


def _unquote_message(message: bytes) -> bytes:
    """Remove the trailing blank line and the level of `>From ` quoting that the mbox added."""
    if message.endswith(b"\r\n\r\n"):
        message = message[:-2]
    elif message.endswith(b"\n\n"):
        message = message[:-1]
    return _QUOTED_FROM.sub(rb"\n\1", message)
