"""Parameters of Content-Type and Content-Disposition (RFC 2045 and RFC 2231).

The standard library's parser takes quadratic time for some values.
"""

import re
from urllib.parse import unquote_to_bytes

from nbmilter.mail.text import decode_text, decode_words

_LABEL = r"[\w.:-]{1,40}+"
_SIMPLE_CONTENT_TYPE = re.compile(rf'[\w/]++;\s*+(?i:charset)="?+({_LABEL})"?+(?:;|$)', re.ASCII)
_CHARSET_LABEL = re.compile(rf"""[\s"']*+({_LABEL})""", re.ASCII)
_COMMENT = r"\((?>[^()\\]++|\\.|\([^()]*+\))*+\)?"
_QUOTED_TEXT = r'(?>[^"\\]++|\\.)*+'
_SPACE = rf"(?>\s++|{_COMMENT})*+"
# Quoted strings and comments also match, so that a parameter inside one is skipped.
_PARAMETER = re.compile(
    rf"(?P<name>[\w.-]++)(?:\*(?P<section>\d{{1,3}}))?+(?P<extended>\*)?+{_SPACE}"
    rf'(?:={_SPACE}(?:"(?P<quoted>{_QUOTED_TEXT})"?|(?P<token>[^;\s]*+)))?+'
    rf'|"{_QUOTED_TEXT}"?|{_COMMENT}',
    re.ASCII | re.DOTALL,
)
_QUOTED_PAIR = re.compile(r"\\(.)", re.DOTALL)


def parse_charset(content_type: str) -> str:
    """Return the charset that a Content-Type value declares, or an empty string."""
    match = _SIMPLE_CONTENT_TYPE.match(content_type) or _CHARSET_LABEL.match(
        parse_parameter(content_type, "charset") if "=" in content_type else ""
    )
    return match[1].lower() if match else ""


def parse_file_name(disposition: str, content_type: str) -> str:
    """Return the decoded file name from the values of the two headers, or an empty string."""
    name = parse_parameter(disposition, "filename") or parse_parameter(content_type, "name")
    return decode_words(name)


def parse_parameter(header_value: str, name: str) -> str:
    """Return the parameter with the lowercase `name`, with its sections joined and decoded."""
    plain_values = []
    sections: dict[int, tuple[str, bool]] = {}
    for match in _PARAMETER.finditer(header_value):
        value = _QUOTED_PAIR.sub(r"\1", match["quoted"]) if match["quoted"] else match["token"]
        if not value or match["name"].lower() != name:
            continue
        if match["section"] or match["extended"]:
            sections.setdefault(int(match["section"] or 0), (value, bool(match["extended"])))
        else:
            plain_values.append(value)
    if not sections:
        return plain_values[0] if plain_values else ""
    charset, chunks = "", []
    for index, (value, is_extended) in sorted(sections.items()):
        if is_extended and index == 0 and value.count("'") >= 2:
            charset, _, value = value.split("'", 2)
        chunks.append(unquote_to_bytes(value) if is_extended else value.encode())
    label = _CHARSET_LABEL.match(charset)
    return decode_text(b"".join(chunks), label[1].lower() if label else "")
