"""Detects a login from a Received header, because Postfix does not tell a proxy of it."""

import re

from nbmilter.config.root import Settings
from nbmilter.mail.parser import ParsedMessage

_MAX_HEADER_CHARACTERS = 4000
_BY_KEYWORD = re.compile(r"\sby\s")
# RFC 3848: the protocol name ends in A if the client logged in.
_LOGIN_CLAUSE = re.compile(r"\S++ \([^()]*+\)\s++with (?:E|UTF8)SMTPS?A\b")


def has_login_clause(message: ParsedMessage) -> bool:
    """Return whether the first Received header says that its client logged in."""
    received = message.headers.get("received", [""])[0]
    if len(received) > _MAX_HEADER_CHARACTERS:
        return False
    # The client can add a second `by`, in a quoted recipient or in its certificate's name.
    _, *clauses = _BY_KEYWORD.split(received)
    return len(clauses) == 1 and _LOGIN_CLAUSE.match(clauses[0]) is not None


def has_proxied_login(settings: Settings, message: ParsedMessage) -> bool:
    """Only behind Postfix's smtpd is the first Received header not the sender's own."""
    proxy = None if settings.milter else settings.effective_proxy
    return proxy is not None and proxy.placement != "front" and has_login_clause(message)
