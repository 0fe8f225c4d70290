"""Adding spam headers to a message and removing forged ones. All other bytes are preserved."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

from nbmilter.mail.header_block import BLANK_LINE
from nbmilter.mail.spool import CHUNK_BYTES, Content, iter_chunks

Header = tuple[str, str]

AUTHENTICATION_RESULTS = "Authentication-Results"
MAX_ADDED_HEADER_BYTES = 4096  # An upper bound on the total size of the added headers.
_MAX_UNBATCHED_FIELDS = 8  # A batch is slower for the few reserved fields of ordinary mail.

# Header syntax as Postfix parses it: whitespace may precede the colon, a bare CR counts as a space,
# and any other line starts the body.
_NAME = rb"[!-9;-~]++[ \t\r]*+:"
_FOLD = rb"[ \t]|\r++(?!\n)"
_RESERVED_PREFIX = rb"(?i:x-(?:spam|nbmilter)-|authentication-results(?=[ \t\r]*+:))"
# Repeats are bounded because the regex engine keeps state for each one.
_OTHER_LINES = re.compile(rb"(?:(?:(?!%b)%b|%b).*+\n){1,500}" % (_RESERVED_PREFIX, _NAME, _FOLD))
_RESERVED_FIRST_LINE = re.compile(rb"(%b[!-9;-~]*+)[ \t\r]*+:.*+\n?" % _RESERVED_PREFIX)
_FOLDED_LINES = re.compile(rb"(?:(?:%b).*+\n){1,500}" % _FOLD)
_FIELD_REST = rb".*+\n(?>(?:%b).*+\n)*+" % _FOLD
# The lookahead proves that the end of the search range has not truncated the field.
_COMPLETE_FIELDS = re.compile(rb"(?>%b%b(?=[!-~])){1,500}" % (_NAME, _FIELD_REST))
_RESERVED_FIELD = re.compile(rb"^%b%b" % (_RESERVED_PREFIX, _FIELD_REST), re.MULTILINE)
_STARTS_WITH_HEADERS = re.compile(rb"%b|%b|\Z" % (_NAME, BLANK_LINE))
_MBOX_LINE = re.compile(rb">*+From (?![ \t]*+:).*+\n")
_SUBJECT_NAME = rb"(?i:subject)[ \t\r]*+:"
_LINES_BEFORE_SUBJECT = re.compile(
    rb"(?:(?:(?!%b)%b|%b).*+\n){1,500}" % (_SUBJECT_NAME, _NAME, _FOLD)
)
_SUBJECT_FIELD = re.compile(rb"%b[ \t]*+(.*+(?>\n[ \t].*+)*+)" % _SUBJECT_NAME)


def may_carry_authserv_id(value: str, authserv_id: str) -> bool:
    """Return whether any parser could read `authserv_id` as the ID in the header `value`."""
    id_clause = value.partition(";")[0]
    if "\\" in id_clause or "=?" in id_clause:  # An escape or an encoded word may spell it.
        return True
    # A comment or a quoted string may contain the semicolon.
    text = value if "(" in id_clause or '"' in id_clause else id_clause
    return _compile_id_pattern(authserv_id).search(text) is not None


@lru_cache(maxsize=8)
def _compile_id_pattern(authserv_id: str) -> re.Pattern[str]:
    return re.compile(rf"(?ai)(?<![\w.-]){re.escape(authserv_id)}(?!\.?[\w-])")


def find_reserved_fields(content: Content, authserv_id: str = "") -> Iterator[tuple[bytes, int]]:
    """Yield the lower-case name of each field to remove, and its index among those of that name.

    These are X-Spam-*, X-Nbmilter-* and the Authentication-Results of `authserv_id`. The first
    index is 1.
    """
    counts: dict[bytes, int] = {}
    field = _find_first_field(content)
    while field:
        name, start, end = field
        name = name.lower()
        counts[name] = counts.get(name, 0) + 1
        if _is_reserved(content, start, end, authserv_id):
            yield name, counts[name]
        field = _find_next_field(content, end)


def _is_reserved(content: Content, start: int, end: int, authserv_id: str) -> bool:
    """Return whether to remove the field at `content[start:end]`, which has a reserved name."""
    if content[start] in b"Xx":
        return True
    if not authserv_id:
        return False
    if end - start > CHUNK_BYTES:
        return True
    return may_carry_authserv_id(content[start:end].decode("latin-1"), authserv_id)


def _find_first_field(content: Content) -> tuple[bytes, int, int] | None:
    if mbox_line := _MBOX_LINE.match(content):
        return _find_next_field(content, mbox_line.end())
    return _find_next_field(content, 0) if _STARTS_WITH_HEADERS.match(content) else None


def _find_next_field(content: Content, position: int) -> tuple[bytes, int, int] | None:
    while other_lines := _OTHER_LINES.match(content, position):
        position = other_lines.end()
    first_line = _RESERVED_FIRST_LINE.match(content, position)
    if first_line is None:
        return None
    position = first_line.end()
    while folded := _FOLDED_LINES.match(content, position):
        position = folded.end()
    return first_line[1], first_line.start(), position


def find_subject(content: Content) -> tuple[int, int] | None:
    """Return the span of the first Subject field's value, without leading blanks or the last LF."""
    mbox_line = _MBOX_LINE.match(content)
    if not mbox_line and not _STARTS_WITH_HEADERS.match(content):
        return None
    position = mbox_line.end() if mbox_line else 0
    while other_lines := _LINES_BEFORE_SUBJECT.match(content, position):
        position = other_lines.end()
    field = _SUBJECT_FIELD.match(content, position)
    return field.span(1) if field else None


def has_subject_tag(content: Content, subject_start: int, tag: str) -> bool:
    return content[subject_start : subject_start + len(tag)] == tag.encode()


def rewrite_headers(
    content: Content,
    headers: Sequence[Header],
    *,
    strip: bool = True,
    authserv_id: str = "",
    subject_tag: str = "",
    line_end: bytes = b"\r\n",
) -> Iterator[bytes]:
    """Yield `content` in chunks, with `headers` prepended.

    If `strip` is true, the fields of `find_reserved_fields` are removed. `subject_tag` is put
    before the subject, and added lines end with `line_end`. A chunk may be empty.
    """

    def filter_field(match: re.Match[bytes]) -> bytes:
        return b"" if _is_reserved(match.string, *match.span(), authserv_id) else match[0]

    tag_offset = None
    if subject_tag:
        if (subject := find_subject(content)) is None:
            headers = (*headers, ("Subject", subject_tag))
        elif not has_subject_tag(content, subject[0], subject_tag):
            tag_offset = subject[0]

    def copy_range(start: int, end: int) -> Iterator[bytes]:
        nonlocal tag_offset
        if tag_offset is not None and tag_offset <= end:
            yield from iter_chunks(content, start, tag_offset)
            yield f"{subject_tag} ".encode()
            start, tag_offset = tag_offset, None
        yield from iter_chunks(content, start, end)

    prefix = "".join([f"{name}: {value}\r\n" for name, value in headers]).encode()
    # Postfix treats an mbox separator or a non-header specially on the first line only, so
    # reproduce its handling here.
    if prefix and _MBOX_LINE.match(content):
        prefix += b"X-Mailbox-Line: "
    elif prefix and not _STARTS_WITH_HEADERS.match(content):
        prefix += b"\r\n"
    yield prefix if line_end == b"\r\n" else prefix.replace(b"\r\n", line_end)
    position = field_count = 0
    field = _find_first_field(content) if strip else None
    while field:
        _name, start, end = field
        yield from copy_range(
            position, start if _is_reserved(content, start, end, authserv_id) else end
        )
        position = end
        field_count += 1
        # One substitution per 500 fields, since a message can have millions of reserved fields.
        if field_count > _MAX_UNBATCHED_FIELDS:
            batch_end = min(position + CHUNK_BYTES, tag_offset or len(content))
            if batch := _COMPLETE_FIELDS.match(content, position, batch_end):
                yield _RESERVED_FIELD.sub(filter_field, batch[0])
                position = batch.end()
        field = _find_next_field(content, position)
    yield from copy_range(position, len(content))
