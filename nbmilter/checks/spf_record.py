"""The syntax of SPF records and their macros (RFC 7208 sections 7 and 12)."""

import ipaddress
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote

from nbmilter.checks.caching import cache_parser
from nbmilter.mail.check_results import Outcome

MAX_RECORD_LENGTH = 8192
MAX_EXPANSION_LENGTH = 4096

_QUALIFIERS: frozendict[str, Outcome] = frozendict(
    {"": "pass", "+": "pass", "-": "fail", "~": "softfail", "?": "neutral"}
)
_FLAGS = re.IGNORECASE | re.ASCII
_MACRO_TEMPLATE = r"%\{{[{letters}](?:0*+[1-9][0-9]{{0,8}})?r?[-.+,/_=]*+\}}|%[%_-]"
_DOMAIN_MACRO = _MACRO_TEMPLATE.format(letters="slodiphv")
_ANY_MACRO = _MACRO_TEMPLATE.format(letters="slodiphvcrt")
_DOMAIN_STRING = re.compile(rf"(?:[!-$&-~]|({_DOMAIN_MACRO}))++", _FLAGS)
_MACRO_STRING = re.compile(rf"(?:[ -$&-~]|{_ANY_MACRO})*+", _FLAGS)
_MACRO = re.compile(r"%\{(.)([0-9]*+)([rR]?)([^}]*+)\}|%(.)")
_ESCAPES = frozendict({"%": "%", "_": " ", "-": "%20"})
_TOP_LABEL = re.compile(r"(?![0-9]+\Z)[a-z0-9][a-z0-9-]*+(?<!-)", _FLAGS)
_MODIFIER = re.compile(r"([a-z][a-z0-9_.-]*+)=(.*)", _FLAGS)
_DIRECTIVE = re.compile(r"([-+~?]?)(all|include|a|mx|ptr|ip4|ip6|exists)([:/].*)?", _FLAGS)
_DUAL_PREFIX = re.compile(r"(?:/(0|[1-9][0-9]?))?(?://(0|[1-9][0-9]{0,2}))?\Z")
_NETWORK = re.compile(r":([0-9a-f:.]++)(?:/(0|[1-9][0-9]{0,2}))?", _FLAGS)


class Directive(NamedTuple):
    outcome: Outcome
    mechanism: str
    domain_spec: str = ""
    network: int = 0  # The address of ip4 and ip6.
    ipv4_host_bits: int = 0
    ipv6_host_bits: int = 0


class SpfRecord(NamedTuple):
    directives: tuple[Directive, ...]
    redirect: str | None
    explanation: str | None


def is_spf_record(text: str) -> bool:
    return text[:7].lower() in ("v=spf1", "v=spf1 ")


def is_macro_string(text: str) -> bool:
    return _MACRO_STRING.fullmatch(text) is not None


@cache_parser
def parse_spf_record(text: str) -> SpfRecord | None:
    """Return the record, or None if it has a syntax error or exceeds MAX_RECORD_LENGTH."""
    if len(text) > MAX_RECORD_LENGTH:
        return None
    directives = []
    modifiers: dict[str, str] = {}
    try:
        for term in filter(None, text.split(" ")[1:]):
            if not (modifier := _MODIFIER.fullmatch(term)):
                directives.append(_parse_directive(term))
            elif (name := modifier[1].lower()) in ("redirect", "exp"):
                if name in modifiers:
                    return None
                modifiers[name] = _validate_domain_spec(modifier[2])
            elif not is_macro_string(modifier[2]):
                return None
    except ValueError:
        return None
    return SpfRecord(tuple(directives), modifiers.get("redirect"), modifiers.get("exp"))


def expand_macros(text: str, get_value: Callable[[str], str]) -> str | None:
    """Expand the valid macro string `text`. Return None past MAX_EXPANSION_LENGTH."""
    expanded, offset = "", 0
    for macro in _MACRO.finditer(text):
        letter, digits, reverse, delimiters, escape = macro.groups()
        if escape:
            value = _ESCAPES[escape]
        else:
            value = get_value(letter.lower())
            separators = set(delimiters or ".")
            parts = value.translate(dict.fromkeys(map(ord, separators), "\0")).split("\0")
            if reverse:
                parts.reverse()
            value = ".".join(parts[-int(digits.lstrip("0")) :] if digits else parts)
            if letter.isupper():
                value = quote(value, safe="", errors="replace")
        expanded += text[offset : macro.start()] + value
        offset = macro.end()
        if len(expanded) > MAX_EXPANSION_LENGTH:
            return None
    return expanded + text[offset:]


def _parse_directive(term: str) -> Directive:
    if not (match := _DIRECTIVE.fullmatch(term)):
        raise ValueError("unknown mechanism")
    outcome, mechanism, argument = _QUALIFIERS[match[1]], match[2].lower(), match[3] or ""
    network, domain_spec = 0, ""
    ipv4_length = ipv6_length = None
    if mechanism in ("ip4", "ip6"):
        if not (match := _NETWORK.fullmatch(argument)):
            raise ValueError("invalid network")
        if mechanism == "ip4":
            network, ipv4_length = int(ipaddress.IPv4Address(match[1])), match[2]
        else:
            network, ipv6_length = int(ipaddress.IPv6Address(match[1])), match[2]
    else:
        if mechanism in ("a", "mx") and (match := _DUAL_PREFIX.search(argument)):
            argument, (ipv4_length, ipv6_length) = argument[: match.start()], match.groups()
        if argument.startswith(":") and mechanism != "all":
            domain_spec = _validate_domain_spec(argument[1:])
        elif argument or mechanism in ("include", "exists"):
            raise ValueError("invalid or missing domain-spec")
    host_bits = 32 - int(ipv4_length or 32), 128 - int(ipv6_length or 128)
    if min(host_bits) < 0:
        raise ValueError("prefix length exceeds the address length")
    return Directive(outcome, mechanism, domain_spec, network, *host_bits)


def _validate_domain_spec(text: str) -> str:
    if not (match := _DOMAIN_STRING.fullmatch(text)):
        raise ValueError("invalid character or macro in domain-spec")
    _, dot, top_label = text.removesuffix(".").rpartition(".")
    if match.end(1) != len(text) and not (dot and _TOP_LABEL.fullmatch(top_label)):
        raise ValueError("domain-spec ends in neither a macro nor a top label")
    return text
