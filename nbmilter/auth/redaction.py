"""Removal of other domains' names from the reason of a journal entry or a quarantined message."""

import re

from nbmilter.auth.principal import Principal

# An entry's pattern names the sender, so it stays. Its scope, after "for", is another token.
_TOKEN = re.compile(r'(?P<entry>(?:allow|deny) entry \S+)|(?:"[^"]*+"(?=@)|[^\s<>()\[\],;:"])++')
_HOST = re.compile(r"\w\.[^\W\d]")


def redact_reason(reason: str, principal: Principal) -> str:
    """Replace each address and domain in `reason` that `principal` can't access.

    A reason can quote Postfix's reply for another recipient, or name the mailbox of an alias.
    """

    def redact_token(match: re.Match[str]) -> str:
        name = match[0].strip(".'").lower()
        is_name = "@" in name or _HOST.search(name)
        is_own = name in principal.domains or principal.can_access_recipient(name)
        is_visible = match["entry"] or not is_name or is_own
        return match[0] if is_visible else "[hidden]"

    return reason if principal.is_administrator else _TOKEN.sub(redact_token, reason)
