"""The administrator's rules in the settings file. RE2 is imported only if a rule has a pattern."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal, Self, get_args

lazy import re2

from nbmilter.config.senders import LinkDomain, SenderPattern
from nbmilter.config.values import KeyConflictError, Section
lazy from nbmilter.classifier.check_catalog import list_named_checks
lazy from nbmilter.mail.check_results import Outcome

_CONDITION_KEYS = ("header", "sender", "link_domain", "attachment", "check")
_SENDER_HEADERS = ("from", "sender", "return-path", "reply-to")
_IMPOSSIBLE_RESULTS = re.compile("(?:dkim|dmarc)=softfail|dmarc=(?:neutral|policy)")


class RuleName(str):
    """A name for `tests=`, in upper case."""

    def __new__(cls, text: str) -> Self:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,39}", text):
            raise ValueError("write up to 40 letters, digits and underscores, such as VIRUS_FOUND")
        return super().__new__(cls, text.upper())


class HeaderName(str):
    """A header's name, in lower case."""

    def __new__(cls, text: str) -> Self:
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*:?", text, re.ASCII):
            raise ValueError(
                "write one header name, such as X-Virus-Status, and its value in `pattern`"
            )
        if text.lower() == "body":
            raise ValueError("rules do not match the body. Write a header name, such as Subject")
        return super().__new__(cls, text.lower().removesuffix(":"))


class Pattern(str):
    """A case-insensitive RE2 expression, which matches in time linear in the text's length."""

    def __init__(self, text: str) -> None:
        options = re2.Options()
        options.case_sensitive = options.log_errors = False
        options.never_capture = options.dot_nl = True
        try:
            self._expression = re2.compile(self._translate_to_regex(text).encode(), options)
        except re2.error as error:
            raise ValueError(
                f"{error.args[0].decode(errors='replace')}. Write a regular expression in RE2 "
                "syntax, which has .* for any text, and no backreferences or lookaround"
            ) from None

    def has_match(self, text: str) -> bool:
        return self._expression.search(text.encode(errors="replace")) is not None

    def _translate_to_regex(self, text: str) -> str:
        if not text:
            raise ValueError("write a regular expression, or omit `pattern` to match any value")
        if re.search(r"[\x00-\x08\x0a-\x1f]", text):
            raise ValueError("it has a control character. Write it on one line, in single quotes")
        if re.fullmatch(r"/.+/[imsx]*", text):
            raise ValueError(r"omit the enclosing slashes, or write \/ to match a slash")
        return text


class FileNamePattern(Pattern):
    """A whole file name, with the wildcards * and ?."""

    def _translate_to_regex(self, text: str) -> str:
        if re.search(r"^\.|^[^.*?]*$|[\\/^$|{}\[\],]", text):
            raise ValueError(
                'write a whole file name with the wildcards * and ?, such as "*.exe", or a list '
                'such as ["*.exe", "*.scr"]'
            )
        wildcards = {"*": ".*", "?": "."}
        return f"^{''.join(wildcards.get(each) or re2.escape(each) for each in text)}$"


class CheckName(str):
    """A named check such as NO_AUTH, or an authentication result such as spf=fail."""

    def __new__(cls, text: str) -> Self:
        names = [check.name for check in list_named_checks()]
        if text.upper() in names:
            return super().__new__(cls, text.upper())
        outcomes = get_args(Outcome.__value__)
        method, _, outcome = (result := text.lower()).partition("=")
        is_result = method in ("spf", "dkim", "dmarc") and outcome in outcomes
        if not is_result or _IMPOSSIBLE_RESULTS.fullmatch(result):
            raise ValueError(
                "write a result of spf, dkim or dmarc, such as spf=softfail or dmarc=fail, or "
                f"one of {', '.join(names)}"
            )
        return super().__new__(cls, result)


class Points(float):
    def __new__(cls, text: str) -> Self:
        if not re.fullmatch(r"[+-]?\d+(?:\.\d0*)?", str(text)) or not 0 < abs(float(text)) <= 10:
            raise ValueError("write points from -10 to 10, not 0, with one decimal, such as -2.5")
        return super().__new__(cls, text)


class CustomRule(Section, frozen=True):
    """Matches if all of its conditions do. A condition with several values needs one of them."""

    name: RuleName | None = None
    header: HeaderName | None = None
    pattern: Pattern | None = None
    sender: tuple[SenderPattern, ...] | None = None
    link_domain: tuple[LinkDomain, ...] | None = None
    attachment: tuple[FileNamePattern, ...] | None = None
    check: tuple[CheckName, ...] | None = None
    score: Points | None = None
    action: Literal["deliver", "flag", "quarantine", "reject"] | None = None
    unauthenticated: bool = False

    def __post_init__(self) -> None:
        if self.name is None:
            raise KeyConflictError("name", "give the rule a name, such as `name: VIRUS_FOUND`")
        if self.pattern and not self.header:
            raise KeyConflictError("pattern", "add the header to search, such as `header: Subject`")
        for key in _CONDITION_KEYS:
            if getattr(self, key) == ():
                raise KeyConflictError(key, "an empty list never matches. Write at least one value")
        if not any(getattr(self, key) for key in _CONDITION_KEYS):
            raise KeyConflictError("name", f"add a condition: {', '.join(_CONDITION_KEYS)}")
        if (self.score is None) == (self.action is None):
            raise KeyConflictError("action", "give either a `score` to add or an `action`")
        if self.needs_authentication and self.header in _SENDER_HEADERS and not self.sender:
            raise KeyConflictError(
                "header",
                "anyone can forge this header. Write `sender`, which requires authentication, or "
                "add `unauthenticated: true`",
            )
        for sender in self.sender or () if self.needs_authentication else ():
            check_authenticatable(sender)

    @property
    def needs_authentication(self) -> bool:
        """Whether `sender` matches only an address whose domain is authenticated."""
        return (self.action == "deliver" or (self.score or 0) < 0) and not self.unauthenticated


def check_authenticatable(sender: str) -> None:
    """Raise KeyConflictError if `sender` is an address whose domain can't pass SPF or DKIM."""
    if "@" in sender and "." not in sender.rpartition("@")[2]:
        raise KeyConflictError(
            "sender",
            f"{sender} can't pass SPF or DKIM. Write its full domain, or "
            f"{{sender: {sender}, unauthenticated: true}}",
        )


def check_unique_names(rules: Iterable[CustomRule]) -> None:
    for name, rule_count in Counter(rule.name for rule in rules).items():
        if rule_count > 1:
            raise KeyConflictError("rules", f"{rule_count} rules are named {name}. Rename one")
