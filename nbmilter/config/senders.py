"""The value types that match a sender or a link. They refuse text that could never match."""

import re
from typing import Self

from nbmilter.config.match_lists import normalize_domain
from nbmilter.config.values import AddressOrDomain
from nbmilter.mail.domains import has_public_suffix

_PRIVATE_TOP_LEVEL_DOMAINS = re.compile(
    "example|test|invalid|local|localhost|localdomain|internal|intranet|lan|corp|home|private"
)
# None of these is a top-level domain, unlike zip, mov and com.
_FILE_EXTENSIONS = re.compile(
    "exe|scr|bat|cmd|pif|msi|dll|jar|js|vbs|ps1|hta|lnk|iso|img|rar|7z|gz|pdf|html?|rtf|txt|svg"
    "|(?:doc|xls|ppt)[xm]?"
)
_PATTERN_SYNTAX = re.compile(r"^\*[^.@]|.\*|^[/^]|^\.\+|[?\\\[\](){}|]")


def normalize_sender(name: str) -> str:
    """Return the address or domain `name` with its domain in ASCII form."""
    if name.isascii():
        return name
    local_part, separator, domain = name.rpartition("@")
    return local_part + separator + normalize_domain(domain[:1024])


class SenderPattern(AddressOrDomain):
    """An address, or a domain with its subdomains."""

    def __new__(cls, text: str) -> Self:
        if _PATTERN_SYNTAX.search(text):
            raise ValueError(
                "wildcards and regular expressions do not work here. Write a domain such as "
                "example.org, which includes its subdomains, or an entry in `rules` with "
                "`header: From` and a `pattern`"
            )
        name = AddressOrDomain(text)
        local_part, _, domain = name.rpartition("@")
        suffix = normalize_domain(domain.rpartition(".")[2])
        if re.search("[,;:]", local_part):
            raise ValueError("write one plain address for each entry, such as sales@example.org")
        if suffix.isdecimal():
            raise ValueError("write a domain. An IP address belongs in `network` of allow or deny")
        if not local_part and _FILE_EXTENSIONS.fullmatch(suffix):
            raise ValueError(
                "this is a file name, not a domain. To match attachments, write "
                f'rules: [{{name: BLOCKED_FILE, attachment: "*.{suffix}", action: quarantine}}]'
            )
        if "." not in name and not local_part and not is_top_level_domain(suffix):
            raise ValueError(
                f"{name} is not a top-level domain. Write a whole domain or address, or an entry "
                "in `rules` with an `attachment`, or with a `header` and a `pattern`"
            )
        return super().__new__(cls, name)


class LinkDomain(SenderPattern):
    """A domain with its subdomains, in ASCII form."""

    def __new__(cls, text: str) -> Self:
        if re.search("[@/:]", text):
            raise ValueError("write only the domain, such as example.org")
        return super().__new__(cls, normalize_domain(SenderPattern(text)))


def is_top_level_domain(label: str) -> bool:
    # Two labels are prepended, because some top-level domains register only at the third level.
    return bool(_PRIVATE_TOP_LEVEL_DOMAINS.fullmatch(label)) or any(
        has_public_suffix(f"a.{parent}.{label}") for parent in ("b", "co")
    )
