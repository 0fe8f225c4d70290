"""The value of the Authentication-Results field (RFC 8601) for our own results."""

import re

from nbmilter.mail.check_results import CheckResults

_TOKEN = re.compile(r"[A-Za-z0-9_.-]{1,253}")
_QUOTABLE = re.compile(r"[A-Za-z0-9_.:+/ -]{1,253}")


def format_authentication_results(
    authserv_id: str, results: CheckResults, separator: str = "\r\n\t"
) -> str:
    """Return the field's value, with `separator` before each result.

    A property with a character that could end its value is omitted. Raises ValueError if
    `authserv_id` is not a host name.
    """
    if not _TOKEN.fullmatch(authserv_id):
        raise ValueError(f"authserv_id is {authserv_id!r}, expected a host name")
    clauses = []
    if spf := results.spf:
        clauses.append(_format_clause("spf", spf.outcome, {f"smtp.{spf.identity}": spf.domain}))
    for dkim in results.dkim:
        properties = {
            "reason": dkim.reason,
            "header.d": dkim.domain,
            "header.s": dkim.selector,
            "header.a": dkim.algorithm,
            "header.b": dkim.signature_prefix,
        }
        clauses.append(_format_clause("dkim", dkim.outcome, properties))
    if not results.dkim:
        clauses.append("dkim=none")
    dmarc = results.dmarc
    properties = {"header.from": dmarc.domain, "policy.dmarc": dmarc.policy or ""}
    clauses.append(_format_clause("dmarc", dmarc.outcome, properties))
    if reverse_dns := results.reverse_dns:
        properties = {"policy.iprev": results.client_address}
        clauses.append(_format_clause("iprev", reverse_dns.outcome, properties))
    return f";{separator}".join([authserv_id, *clauses])


def _format_clause(method: str, outcome: str, properties: dict[str, str]) -> str:
    words = [f"{method}={outcome}"]
    for name, value in properties.items():
        if _TOKEN.fullmatch(value):
            words.append(f"{name}={value}")
        elif _QUOTABLE.fullmatch(value):
            words.append(f'{name}="{value}"')
    return " ".join(words)


def describe_results(results: CheckResults) -> str:
    """Return the results and the DNS listings on one line, for `explain` and `trace`."""
    clauses = [format_authentication_results("nbmilter", results, " ").partition("; ")[2]]
    for listing in results.listings:
        clauses.append(f"{listing.domain or results.client_address} is in {listing.list_name}")
    clauses += [f"{each.list_name} ignored: {each.status}" for each in results.list_failures]
    return "; ".join(clauses)
