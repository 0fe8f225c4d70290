"""The raw header fields of a message, as DKIM, DMARC and the Received parser need them."""

import re

from msgspec import Struct

from nbmilter.checks.caching import cache_parser
from nbmilter.checks.names import normalize_domain
from nbmilter.mail.header_block import find_header_end
from nbmilter.mail.spool import Content

MAX_HEADER_BYTES = 1024 * 1024
MAX_FROM_BYTES = 8192

_FIELD_END = re.compile(rb"\r\n(?![ \t])")
_BARE_LF = re.compile(rb"\n(?<!\r\n)")
_FROM_AFTER_BARE_CR = re.compile(rb"\r[Ff][Rr][Oo][Mm][ \t]*+:")
_ADDRESS_TOKEN = re.compile(r'\\.|["()]|[^\\"()]++', re.DOTALL)
_ADDRESS_DOMAIN = re.compile(r"@[ \t\r\n]*+([^ \t\r\n<>,;]*+)")


class HeaderBlock(Struct, frozen=True):
    raw: bytes  # Up to and including the empty line. The body starts at `len(raw)`.
    fields: dict[bytes, list[bytes]]  # By lower-case name, top first, without the final CRLF.

    def is_header_of(self, content: Content) -> bool:
        """Return whether `raw` ends with an empty line, and `content` starts with it."""
        return self.raw.endswith((b"\n\r\n", b"\n\n")) and content[: len(self.raw)] == self.raw


def parse_header_block(content: Content) -> HeaderBlock:
    """Split the header of `content`. One over MAX_HEADER_BYTES is given no fields."""
    offset, body_offset = find_header_end(content, 0, min(len(content), MAX_HEADER_BYTES))
    is_truncated = offset == body_offset < len(content)
    raw = b"" if is_truncated else content[:body_offset]
    fields: dict[bytes, list[bytes]] = {}
    for field in _FIELD_END.split(normalize_line_endings(raw)):
        name, colon, _ = field.partition(b":")
        if colon:
            fields.setdefault(name.rstrip(b" \t").lower(), []).append(field)
    return HeaderBlock(raw, fields)


def normalize_line_endings(data: bytes) -> bytes:
    """Replace each bare LF with CRLF."""
    if not _BARE_LF.search(data):
        return data
    return data.replace(b"\r\n", b"\n").replace(b"\n", b"\r\n")


def get_author_domain(header: HeaderBlock) -> str:
    """Return the domain in the From field, or "" unless there is one field with one domain."""
    fields = header.fields.get(b"from", ())
    if len(fields) != 1 or len(fields[0]) > MAX_FROM_BYTES:
        return ""
    if _FROM_AFTER_BARE_CR.search(header.raw):  # Some mail readers end a line at a bare CR.
        return ""
    return _parse_author_domain(fields[0])


@cache_parser
def _parse_author_domain(field: bytes) -> str:
    value = _remove_quotes_and_comments(field.partition(b":")[2].decode(errors="replace"))
    domains = set(map(normalize_domain, _ADDRESS_DOMAIN.findall(value)))
    return domains.pop() if len(domains) == 1 else ""


def _remove_quotes_and_comments(value: str) -> str:
    """Return `value` without quoted strings and comments, or "" if one is not closed."""
    tokens = []
    comment_depth, is_quoted = 0, False
    for token in _ADDRESS_TOKEN.findall(value):
        if is_quoted:
            is_quoted = token != '"'
        elif comment_depth or token == "(":
            comment_depth += (token == "(") - (token == ")")
        elif token == '"':
            is_quoted = True
        else:
            tokens.append(token)
    return "" if is_quoted or comment_depth else "".join(tokens)
