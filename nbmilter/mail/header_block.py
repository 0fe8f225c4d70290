"""Header field syntax, and the end of a header block (RFC 5322 section 2.1).

`find_header_end` applies the standard's rule: the block ends at the first blank line.
`FIELD_SEQUENCE` also stops at the first line that is not a field, to recover the body of a
malformed message. Only `header_rewriting` has its own syntax, which must match Postfix's.
"""

import re
from typing import NamedTuple

from nbmilter.mail.spool import Content

# Pattern fragments. A field value includes its continuation lines, but not its final LF.
FIELD_VALUE = rb"[^\n]*+(?>\n[ \t][^\n]*+)*+"
COLON_AND_VALUE = rb"[ \t]*+:%b" % FIELD_VALUE
BLANK_LINE = rb"\r?\n"

FIELD = re.compile(rb"([!-9;-~]++)%b" % COLON_AND_VALUE)
# Group 1 is the fields. The match also includes the blank line after them, if there is one.
FIELD_SEQUENCE = re.compile(rb"((?>[!-9;-~]++%b\n?)*+)(?:%b)?" % (COLON_AND_VALUE, BLANK_LINE))

_BLANK_FIRST_LINE = re.compile(BLANK_LINE)
_BLANK_LATER_LINE = re.compile(rb"\n%b" % BLANK_LINE)  # A literal prefix is faster than `^`.


class HeaderEnd(NamedTuple):
    offset: int  # The start of the blank line.
    body_offset: int  # The end of the blank line. Equals `offset` if there is none.


def find_header_end(content: Content, start: int = 0, end: int | None = None) -> HeaderEnd:
    """Locate the first blank line in `content[start:end]`, or return `end` twice."""
    end = len(content) if end is None else end
    if start == 0 and (match := _BLANK_FIRST_LINE.match(content, 0, end)):
        return HeaderEnd(0, match.end())
    if match := _BLANK_LATER_LINE.search(content, max(start - 1, 0), end):
        return HeaderEnd(match.start() + 1, match.end())
    return HeaderEnd(end, end)
