"""The headers and structure of a message, as named text fields for the tokenizer."""

import re
import string
import unicodedata

from nbmilter.classifier.tokens import UNSPACED_LETTER_CLASS
from nbmilter.mail.confusables import fold_confusables
from nbmilter.mail.domains import get_organizational_domain, has_public_suffix
from nbmilter.mail.links import parse_link_host
from nbmilter.mail.parser import ParsedMessage
from nbmilter.mail.text import remove_invisible_characters

MAX_FIELD_CHARACTERS = 120
MAX_LIST_CHARACTERS = 600

# Only headers that authors' programs and mailing lists write. A list of headers to leave out could
# never name all that relays, scanners and mailboxes add, and nothing in a Received line tells
# whether it is the site's own.
AUTHOR_HEADERS = frozenset(
    {
        "cc",
        "content-disposition",
        "content-language",
        "content-transfer-encoding",
        "from",
        "importance",
        "in-reply-to",
        "list-id",
        "list-unsubscribe",
        "mime-version",
        "organization",
        "precedence",
        "references",
        "reply-to",
        "sender",
        "subject",
        "to",
        "user-agent",
        "x-mailer",
        "x-mimeole",
        "x-msmail-priority",
        "x-priority",
    }
)

_SHAPES = bytes.maketrans(
    (string.ascii_lowercase + string.ascii_uppercase + string.digits).encode(),
    b"a" * 52 + b"0" * 10,
)
_NAMED_HOST = re.compile(r"(?<![\w.-])(?>[\w-]++\.(?=\w))++(?:xn--[\w-]++|[^\W\d_]{2,})")
# Chinese, Japanese and Thai text has no spaces around a host name.
_SCRIPT_BOUNDARY = re.compile(
    f"(?<={UNSPACED_LETTER_CLASS})(?=[a-z0-9])|(?<=[a-z0-9])(?={UNSPACED_LETTER_CLASS})"
)
_WORD = re.compile(r"\w{3,}")


def extract_fields(message: ParsedMessage) -> list[tuple[str, str]]:
    """Return (name, text) pairs. The same word is a different feature in each field."""
    headers = message.headers
    fields = [
        (name, values[0][:MAX_FIELD_CHARACTERS])
        for name, values in headers.items()
        if name in AUTHOR_HEADERS
    ]
    # Apart from the others, whose order counts: truncation moves this one to the top.
    if "content-type" in headers:
        fields.append(("content-type", headers["content-type"][0][:MAX_FIELD_CHARACTERS]))
    # Of a date, only the form and the zone: else old ham and recent spam would teach the year.
    if "date" in headers:
        date = headers["date"][0][:MAX_FIELD_CHARACTERS].strip()
        fields.append(("date form", f"{_get_shape(date)} {date.rpartition(':')[2][2:]}"))
    if message.message_id:
        unique, _, host = message.message_id[:MAX_FIELD_CHARACTERS].partition("@")
        fields.append(("message-id form", f"{_get_shape(unique)} {host}"))
    if "from" in headers:
        fields.append(("sender name", _compare_name_to_address(message)))
    if message.markup:
        fields.append(("html", message.markup))
    if message.has_hidden_text:
        fields.append(("hidden text", "present"))
    if message.has_disguised_header:
        fields.append(("mixed scripts", "header"))
    if fold_confusables(message.text) != message.text:
        fields.append(("mixed scripts", "text"))
    if message.image_hosts:
        fields.append(("image host", " ".join(dict.fromkeys(message.image_hosts))))
    if message.links:
        fields += _extract_link_fields(message)
    if message.attachments:
        joined = " ".join(f"{name[-60:]} {media_type}" for name, media_type in message.attachments)
        fields.append(("attachment", joined[:MAX_LIST_CHARACTERS]))
    return fields


def _get_shape(text: str) -> str:
    return text.encode("ascii", "replace").translate(_SHAPES).decode()


def _compare_name_to_address(message: ParsedMessage) -> str:
    name = _normalize_name(message.sender_name[:MAX_FIELD_CHARACTERS])
    mailbox, _, domain = message.sender_address.lower().rpartition("@")
    if not domain:
        return "without address"
    if not name:
        return "absent"
    # Programs show the mailbox, such as "ann.lee", where they know no name.
    if "." in name and name != mailbox and _is_other_host_named(name.rpartition("@")[2], domain):
        return "names another domain"
    words = _WORD.findall(name)
    if any(word in domain for word in words):
        return "matches domain"
    return "matches mailbox" if any(word in mailbox for word in words) else "unrelated"


def _extract_link_fields(message: ParsedMessage) -> list[tuple[str, str]]:
    hosts: dict[str, None] = {}  # Sets that keep their order.
    disguised: dict[str, None] = {}
    for target, text in message.links:
        if host := parse_link_host(target):
            hosts[host] = None
            if "." in text and _is_other_host_named(_normalize_name(text), host):
                disguised[host] = None
    fields = [("link host", " ".join(hosts)[:MAX_LIST_CHARACTERS])]
    if disguised:
        joined = " ".join(disguised)[:MAX_FIELD_CHARACTERS]
        fields.append(("link text", f"names another host than {joined}"))
    return fields


def _is_other_host_named(text: str, host: str) -> bool:
    named = _NAMED_HOST.search(text if text.isascii() else _SCRIPT_BOUNDARY.sub(" ", text))
    if named is None or not (named[0][-1].isascii() or has_public_suffix(named[0])):
        return False
    return named[0] != host and get_organizational_domain(named[0]) != get_organizational_domain(
        host
    )


def _normalize_name(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", remove_invisible_characters(text))
    return text.lower()
