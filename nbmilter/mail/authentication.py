"""Parsing of the Authentication-Results headers (RFC 8601) of the trusted authserv-id."""

import re
from typing import NamedTuple, get_args

from nbmilter.mail.check_results import CheckResults, DkimResult, DmarcResult, Outcome, SpfResult
from nbmilter.mail.header_rewriting import may_carry_authserv_id
from nbmilter.mail.parser import ParsedMessage

MAX_HEADER_CHARACTERS = 8_000
MAX_HEADERS = 20

_OUTCOMES: dict[str, Outcome] = {outcome: outcome for outcome in get_args(Outcome.__value__)}
_LEXEME = re.compile(r'\\.|[()";=]|\s+|[^\\()";=\s]+', re.DOTALL)
_DOMAIN_PROPERTIES = {
    "dmarc": ("header.from",),
    "dkim": ("header.d", "header.i"),
    "spf": ("smtp.mailfrom",),
}


class AuthenticationResult(NamedTuple):
    method: str
    outcome: str
    domain: str  # The domain that was checked, or "" if the result has none.


def get_check_results(message: ParsedMessage, authserv_id: str | None) -> CheckResults | None:
    """Return nbmilter's own results, or else any that `authserv_id` reported.

    The verifier is also used if it has seen the external client and nbmilter has not.
    """
    own = message.check_results
    if authserv_id is None or (own and (own.client_address or own.dmarc.outcome == "pass")):
        return own
    if not (results := _read_verifier_results(message, authserv_id)):
        return own
    author_domain = ""
    if len(message.headers.get("from", ())) == 1:
        author_domain = message.sender_address.rpartition("@")[2].lower().removesuffix(".")
    dmarc, spf, dkim = (
        DmarcResult("none" if author_domain else "permerror", author_domain),
        None,
        [],
    )
    for method, name, domain in results:
        outcome = _OUTCOMES.get(name, "permerror")
        if method == "dmarc" and author_domain and (outcome != "pass" or domain == author_domain):
            dmarc = DmarcResult(outcome, author_domain)
        elif method == "spf" and (domain or spf is None):  # A HELO result has no domain.
            spf = SpfResult(outcome, domain)
        elif method == "dkim" and outcome != "none":
            dkim.append(DkimResult(outcome, domain))
    return CheckResults(dmarc, spf=spf, dkim=tuple(dkim))


def is_authenticated(message: ParsedMessage, domain: str, authserv_id: str | None) -> bool:
    """Return whether `message` is proven to come from `domain`."""
    results = get_check_results(message, authserv_id)
    return results is not None and results.is_authenticated(domain)


def _read_verifier_results(message: ParsedMessage, authserv_id: str) -> list[AuthenticationResult]:
    """Return the SPF, DKIM and DMARC results from the headers that carry `authserv_id`.

    Verifiers leave forged headers in place if they can't parse them. So no pass is returned if any
    of these headers is malformed, or if two of them differ on one method.
    """
    # Use undecoded values: a sender-controlled encoded word could decode to a semicolon and inject
    # a result.
    values = message.get_undecoded_headers("authentication-results")
    is_suspect = len(values) > MAX_HEADERS
    results_by_method: dict[str, list[AuthenticationResult]] = {}
    for value in values[:MAX_HEADERS]:
        if not may_carry_authserv_id(value, authserv_id):
            continue
        if len(value) > MAX_HEADER_CHARACTERS:
            is_suspect = True
            continue
        id_clause, *clauses = _split_clauses(value.lower())
        if not id_clause or id_clause[0].strip('"') != authserv_id.lower():
            continue
        if not (all(map(str.isdecimal, id_clause[1:])) and all(map(_is_well_formed, clauses))):
            is_suspect = True
        results = list(filter(None, map(_parse_result, clauses)))
        for method in {result.method for result in results}:
            reported = [result for result in results if result.method == method]
            known = results_by_method.setdefault(method, reported)
            if known != reported and not _is_helo_result(known + reported):
                is_suspect = True
            known += [result for result in reported if result not in known]
    return [
        result
        for method in _DOMAIN_PROPERTIES
        for result in results_by_method.get(method, ())
        if not (is_suspect and result.outcome == "pass")
    ]


def _is_helo_result(results: list[AuthenticationResult]) -> bool:
    """Return whether `results` are one SPF result for HELO, and one for MAIL FROM."""
    return [(each.method, bool(each.domain)) for each in results] in (
        [("spf", False), ("spf", True)],
        [("spf", True), ("spf", False)],
    )


def _is_well_formed(words: list[str]) -> bool:
    """Return whether the clause `words` is "none", or consists of `name=value` pairs."""
    is_pairs = bool(words) and len(words) % 3 == 0 and set(words[1::3]) == {"="}
    return is_pairs or words == ["none"]


def _split_clauses(value: str) -> list[list[str]]:
    """Split `value` at semicolons into lists of words and equals signs.

    Comments are dropped, and a quoted string is one word.
    """
    clauses: list[list[str]] = [[""]]
    comment_depth, is_quoted = 0, False
    for lexeme in _LEXEME.findall(value):
        words = clauses[-1]
        if comment_depth:
            comment_depth += (lexeme == "(") - (lexeme == ")")
        elif is_quoted or lexeme == '"':
            is_quoted ^= lexeme == '"'
            words[-1] += lexeme
        elif lexeme == ";":
            clauses.append([""])
        elif lexeme == "=" and not _is_inside_value(words):
            words += ["=", ""]
        elif lexeme == "(" or lexeme.isspace():
            comment_depth = int(lexeme == "(")
            if words[-1]:
                words.append("")
        else:
            words[-1] += lexeme
    if is_quoted or comment_depth:
        clauses[-1].clear()
    return [[word for word in words if word] for words in clauses]


def _is_inside_value(words: list[str]) -> bool:
    """Return whether the last word is a value, which may contain "=", as bounce addresses do."""
    return len(words) > 1 and words[-2] == "="


def _parse_result(words: list[str]) -> AuthenticationResult | None:
    pairs = [(words[i - 1], words[i + 1]) for i in range(1, len(words) - 1) if words[i] == "="]
    if not pairs:
        return None
    method, outcome = pairs[0][0].partition("/")[0], pairs[0][1]
    if method not in _DOMAIN_PROPERTIES:
        return None
    properties = dict(reversed(pairs))
    identifier = next(
        (properties[name] for name in _DOMAIN_PROPERTIES[method] if name in properties), ""
    )
    return AuthenticationResult(
        method, outcome, identifier.rpartition("@")[2].strip('"').rstrip(".")
    )
