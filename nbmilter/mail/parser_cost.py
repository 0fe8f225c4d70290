"""Detection of input on which the MIME library's running time is superlinear.

For one header line, its time is proportional to the count of `=?` times the count of `?=` times
the line's length. For a multipart, it is proportional to the boundary's length times the count of
its occurrences, at every level of nesting. The library also decodes and parses attached messages,
so a transfer encoding can conceal either.

For a container, the estimates are upper bounds over all lines, in a header or not. They do not
depend on where its parts start, which the library might determine differently.
"""

import re

from nbmilter.mail.header_block import BLANK_LINE, FIELD_VALUE, find_header_end

MAX_ENCODED_WORD_COST = 50_000_000
MAX_FIELD_COST = 1_000_000
MAX_BOUNDARY_COST = 10_000_000
MAX_CONTAINERS = 100

_EQUALS_SIGN = ord("=")
# Each Content-Type value that might decode to multipart/* or message/rfc822.
_CONTAINER_FIELD = rb"(?i:content-type(?!:\s*+(?:[a-ln-z]|message/[a-qs-z])))(:%b)" % FIELD_VALUE
_CONTAINER_TYPE = re.compile(rb"\n%b" % _CONTAINER_FIELD)
_CONTAINER_TYPE_OR_BLANK_LINE = re.compile(rb"\n(?:%b|%b)" % (BLANK_LINE, _CONTAINER_FIELD))
# Excludes multipart/digest.
_PLAIN_MULTIPART = re.compile(rb":\s*+multipart/[a-ce-z]", re.IGNORECASE)
_PLAIN_MESSAGE = re.compile(rb":\s*+message/", re.IGNORECASE)
_TRANSFER_ENCODED = re.compile(
    rb":(?<=[gG]:)(?i:(?<=content-transfer-encoding:)(?!\s*+(?:[78]bit|binary)))"
)
_CONTENT_TYPE = re.compile(rb"\ncontent-type:", re.IGNORECASE)
_SPACE_BEFORE_OPENER = re.compile(rb'(?<=[^\s:]) (?="?=\?)')
_LINE_SEGMENT = re.compile(rb"[^\n]{100}(?=[^\r\n])")


def is_cheap_to_parse(message: bytes) -> bool:
    """Return whether the library's time for `message` is within a constant of linear."""
    message = b"\n" + message  # The patterns find a line by the newline before it.
    first_match = _CONTAINER_TYPE_OR_BLANK_LINE.search(message)
    if first_match and not first_match[1]:  # Not a container, so its body is not parsed.
        message = message[: first_match.start()]
    if _estimate_encoded_word_cost(message) > MAX_ENCODED_WORD_COST:
        return False
    if not first_match or not first_match[1]:
        return True
    container_types = _CONTAINER_TYPE.findall(message, first_match.start())
    if len(container_types) > MAX_CONTAINERS:
        return False
    # Each occurrence of a boundary starts with "--". The size is a bound that needs no search.
    max_occurrences = MAX_BOUNDARY_COST // sum(map(len, container_types))
    if len(message) > max_occurrences and 2 * message.count(b"--") > max_occurrences:
        return False
    other_types = [value for value in container_types if not _PLAIN_MULTIPART.match(value)]
    return not other_types or not _has_encoded_message(
        message, may_have_digest=not all(map(_PLAIN_MESSAGE.match, other_types))
    )


def fold_costly_field(field: bytes) -> bytes:
    """Return the header `field`, folded into shorter lines if it exceeds `MAX_FIELD_COST`.

    Folding at a space before an encoded word preserves the decoded value, so that is tried first.
    """
    if _estimate_encoded_word_cost(field) <= MAX_FIELD_COST:
        return field
    folded = _SPACE_BEFORE_OPENER.sub(b"\n ", field)
    if _estimate_encoded_word_cost(folded) > MAX_FIELD_COST:
        name, colon, value = folded.partition(b":")
        folded = name + colon + _LINE_SEGMENT.sub(rb"\g<0>\n ", value)
    return folded


def _estimate_encoded_word_cost(content: bytes) -> int:
    cost = end = 0
    # A search for one byte is many times faster than a search for two.
    while (offset := content.find(b"?", end)) >= 0:
        end = offset + 1
        if content[offset - 1] == _EQUALS_SIGN:
            start = content.rfind(b"\n", 0, offset) + 1
            end = content.find(b"\n", offset) + 1 or len(content)
            line = content[start:end]
            cost += line.count(b"=?") * (line.count(b"?=") + 1) * len(line)
    return cost


def _has_encoded_message(message: bytes, *, may_have_digest: bool) -> bool:
    """Return whether an attached message might have a transfer encoding.

    A header block has no blank line, so it lies within one paragraph.
    """
    end = 0
    while encoding := _TRANSFER_ENCODED.search(message, end):
        offset = encoding.start()
        start = max(end, message.rfind(b"\n\n", end, offset), message.rfind(b"\n\r\n", end, offset))
        end = find_header_end(message, offset).offset
        paragraph = message[start:end]
        if not all(map(_PLAIN_MULTIPART.match, _CONTAINER_TYPE.findall(paragraph))):
            return True
        # In a digest, a part without a Content-Type is a message.
        _, delimiter, part_headers = paragraph.rpartition(b"\n--")
        if may_have_digest and delimiter and not _CONTENT_TYPE.search(part_headers):
            return True
    return False
