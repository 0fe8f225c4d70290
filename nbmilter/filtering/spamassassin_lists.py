"""Converts the welcome and block lists in SpamAssassin's configuration to stored entries."""

import re
from typing import NamedTuple

from nbmilter.errors import InvalidInputError
from nbmilter.filtering.preference_service import parse_pattern
from nbmilter.storage.preferences import ListName, StoredEntry

_DIRECTIVE = re.compile(r"(un|def_)?(welcome|white|block|black)list_(\w+)")
_COMMENT = re.compile(r"(?<!\\)#.*")
# In these, the words after the first are a relay or a DKIM signer.
_SINGLE_PATTERN_KINDS = frozenset({"from_rcvd", "from_dkim"})
_SENDER_KINDS = frozenset({"from", "auth", "from_spf"}) | _SINGLE_PATTERN_KINDS


class ListImport(NamedTuple):
    entries: list[StoredEntry]
    warnings: list[str]  # One for each pattern or list directive that has no equivalent.


def convert_lists(
    text: str, list_name: ListName, scope: str, *, is_unauthenticated: bool = False
) -> ListImport:
    """Return the entries of `list_name` in `text`, such as that of local.cf or user_prefs.

    `is_unauthenticated` applies to `welcomelist_from`, the only directive that checks nothing.
    """
    entries: dict[str, StoredEntry] = {}
    warnings = []
    for line_number, line in enumerate(text.splitlines(), 1):
        directive, *words = _COMMENT.sub("", line).split() or [""]
        match = _DIRECTIVE.fullmatch(directive.lower().replace("-", "_"))
        if not match or (match[2] in ("welcome", "white")) != (list_name == "allow"):
            continue
        prefix, _, kind = match.groups()
        if kind not in _SENDER_KINDS:
            warnings.append(f"line {line_number}: {directive} has no equivalent")
            continue
        for word in words[:1] if kind in _SINGLE_PATTERN_KINDS else words:
            try:
                pattern = _convert_glob(word)
            except InvalidInputError:
                warnings.append(f"line {line_number}: {word} is no address or whole domain")
                continue
            if prefix == "un":
                entries.pop(pattern, None)
            else:
                is_unchecked = is_unauthenticated and kind == "from"
                entries[pattern] = StoredEntry(list_name, pattern, scope, is_unchecked)
    return ListImport(list(entries.values()), warnings)


def _convert_glob(glob: str) -> str:
    name = re.sub(r"^(?:\*@\*\.|\*?@|\*\.)", "", glob.strip(","))
    if "*" in name or "?" in name:
        raise InvalidInputError(f"{glob} has a wildcard inside a name")
    return parse_pattern(name)
