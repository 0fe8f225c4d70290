"""Formats text from quarantined mail for digests, so that mail clients create no link from it."""

import re
import unicodedata

from nbmilter.config.senders import is_top_level_domain
from nbmilter.storage.quarantine.messages import QuarantinedMessage

_MAX_SUBJECT_CHARACTERS = 150
_MAX_NAME_CHARACTERS = 40
_MAX_ADDRESS_CHARACTERS = 120

_LATIN = r"[0-9A-Za-z\uff10-\uff19\uff21-\uff3a\uff41-\uff5a]"  # ASCII and full-width.
# IDNA treats the East Asian full stops as dots, but next to other scripts they end a sentence.
_DOT = re.compile(rf"\.|(?<={_LATIN})[\u3002\uff0e\uff61](?={_LATIN})")
_DOTTED_NAME = re.compile(rf"[\w-]++(?:(?:{_DOT.pattern})[\w-]++)++")
_HOST_FORM = re.compile(r"(?<![a-z])(?:www\d*|ftp)\.|\d(?:\.\d+){3}")
_LEADING_LETTERS = re.compile(r"xn--[a-z0-9-]+|[a-z]+|[^\W\d_]*")
_SCHEME = re.compile(
    r":(?=//)|\\(?=\\)"
    r"|(?<![a-z])(?:https?|ftp|file|mailto|tel|callto|sms|sips?|skype|facetime|xmpp|ms-\w+):(?=\S)",
    re.IGNORECASE,
)
_ADDRESS_SEPARATOR = re.compile(r"(?<=\S)@(?=[\w-]+(?:\.\w|\[))")
_PLAIN_ADDRESS = re.compile(r"[\w.+=-]+@[\w.-]+")


def defang_links(text: str) -> str:
    """Rewrite host names, addresses and URI schemes, as in shop[.]example, and nothing else."""
    text = _DOTTED_NAME.sub(_defang_host, text)
    text = _SCHEME.sub(lambda match: f"{match[0][:-1]}[{match[0][-1]}]", text)
    return _ADDRESS_SEPARATOR.sub("[at]", text)


def format_subject(message: QuarantinedMessage) -> str:
    return defang_links(_truncate_text(message.subject, _MAX_SUBJECT_CHARACTERS)) or "(no subject)"


def format_author(message: QuarantinedMessage) -> str:
    """Return the From header. A long display name is truncated, so that the address remains."""
    name, separator, address = message.author.rpartition(" <")
    address = _truncate_address(address.removesuffix(">") or message.sender) or "(no sender)"
    return defang_links(
        f"{_truncate_text(name, _MAX_NAME_CHARACTERS)} <{address}>" if separator else address
    )


def format_recipient(address: str) -> str:
    """A sender chooses the recipient's local part, so any unusual address is defanged."""
    address = _truncate_address(address)
    return address if _PLAIN_ADDRESS.fullmatch(address) else defang_links(address)


def _defang_host(match: re.Match[str]) -> str:
    name = unicodedata.normalize("NFKC", _DOT.sub(".", match[0])).lower()
    is_host = (
        match.string.endswith(("@", "//"), 0, match.start())
        or _HOST_FORM.search(name)
        or any(map(_starts_with_top_level_domain, name.split(".")[1:]))
    )
    return _DOT.sub(r"[\g<0>]", match[0]) if is_host else match[0]


def _starts_with_top_level_domain(label: str) -> bool:
    letters = _LEADING_LETTERS.findall(label)[0]
    return len(letters) > 1 and is_top_level_domain(letters)


def _truncate_text(text: str, max_characters: int) -> str:
    text = " ".join(text.split())
    return f"{text[:max_characters]}…" if text[max_characters:] else text


def _truncate_address(address: str) -> str:
    """Keep the end, which has the registered domain."""
    suffix = address[-_MAX_ADDRESS_CHARACTERS:]
    return address if suffix == address else f"…{suffix}"
