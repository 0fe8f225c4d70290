"""DMARC policy discovery and identifier alignment by the DNS tree walk (RFC 9989)."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from nbmilter.checks.caching import cache_parser
from nbmilter.checks.resolver import DnsSession
from nbmilter.mail.check_results import (
    DkimResult,
    DmarcPolicy,
    DmarcResult,
    Outcome,
    SpfResult,
    is_subdomain,
)

MAX_PARENT_LABELS = 7

_VERSION = re.compile(r"[vV][ \t]*+=[ \t]*+DMARC1[ \t]*+(?:;|\Z)")
_REPORT_URI = re.compile(r"(?:\A|,)[ \t]*+[a-z][a-z0-9+.-]*+:[^\s,]")
_POLICIES: frozendict[str, DmarcPolicy] = frozendict(
    none="none", quarantine="quarantine", reject="reject"
)


class DmarcRecord(NamedTuple):
    # p=, sp= and np=, with their defaults. None if the record calls for no DMARC processing.
    policy: DmarcPolicy | None
    subdomain_policy: DmarcPolicy | None
    nonexistent_policy: DmarcPolicy | None
    is_spf_strict: bool
    is_dkim_strict: bool
    is_testing: bool
    psd: str


class TreeWalk(NamedTuple):
    records: dict[str, DmarcRecord]  # By domain, the longest first.
    organizational_domain: str | None  # None if a query failed.


class PolicyDiscovery(NamedTuple):
    author_domain: str
    organizational_domain: str | None
    policy_domain: str = ""
    record: DmarcRecord | None = None
    policy: DmarcPolicy | None = None


@cache_parser
def parse_dmarc_record(text: str) -> DmarcRecord | None:
    if not _VERSION.match(text):
        return None
    tags: dict[str, str] = {}
    for item in text.lower().split(";")[1:]:
        name, _, value = item.partition("=")
        tags.setdefault(name.strip(), value.strip())
    policy = _POLICIES.get(tags.get("p", ""))
    subdomain_policy = _POLICIES.get(tags["sp"]) if "sp" in tags else policy
    nonexistent_policy = _POLICIES.get(tags["np"]) if "np" in tags else subdomain_policy
    if not (policy and subdomain_policy and nonexistent_policy):
        has_report_uri = _REPORT_URI.search(tags.get("rua", ""))
        policy = subdomain_policy = nonexistent_policy = "none" if has_report_uri else None
    return DmarcRecord(
        policy,
        subdomain_policy,
        nonexistent_policy,
        is_spf_strict=tags.get("aspf") == "s",
        is_dkim_strict=tags.get("adkim") == "s",
        is_testing=tags.get("t") == "y",
        psd=tags.get("psd", "u"),
    )


async def walk_tree(dns: DnsSession, domain: str) -> TreeWalk:
    """Query `domain` and its parents, eight names at most (sections 4.10 and 4.10.2)."""
    labels = domain.split(".")
    records: dict[str, DmarcRecord] = {}
    for index in (0, *range(max(1, len(labels) - MAX_PARENT_LABELS), len(labels))):
        name = ".".join(labels[index:])
        answer = await dns.lookup(f"_dmarc.{name}", "TXT")
        if answer.status == "failure":
            return TreeWalk(records, None)
        candidates = list(filter(None, map(parse_dmarc_record, answer.records)))
        if len(candidates) != 1:
            continue
        record = records[name] = candidates[0]
        if record.psd == "n":
            break
        if record.psd == "y":
            return TreeWalk(records, ".".join(labels[max(0, index - 1) :]))
    return TreeWalk(records, next(reversed(records), domain))


async def discover_policy(dns: DnsSession, author_domain: str) -> PolicyDiscovery:
    """Find the record of the author, organizational or public suffix domain, in that order."""
    records, organizational_domain = await walk_tree(dns, author_domain)
    if record := records.get(author_domain):
        return PolicyDiscovery(
            author_domain, organizational_domain, author_domain, record, record.policy
        )
    if not records or organizational_domain is None:
        return PolicyDiscovery(author_domain, organizational_domain)
    policy_domain = organizational_domain if organizational_domain in records else list(records)[-1]
    record = records[policy_domain]
    policy = record.subdomain_policy
    if policy != record.nonexistent_policy:
        answer = await dns.lookup(author_domain, "A")
        if answer.status == "nxdomain":
            policy = record.nonexistent_policy
    return PolicyDiscovery(author_domain, organizational_domain, policy_domain, record, policy)


async def evaluate_dmarc(
    dns: DnsSession, discovery: PolicyDiscovery, spf: SpfResult | None, dkim: Sequence[DkimResult]
) -> DmarcResult:
    """Combine the results. If `spf` is None, it was not checked, so a failure is "none"."""
    record = discovery.record
    if record is None or discovery.policy is None:
        is_unknown = record is None and discovery.organizational_domain is None
        return DmarcResult("temperror" if is_unknown else "none", discovery.author_domain)
    spf_outcome = await _check_alignment(dns, discovery, [spf] if spf else [], record.is_spf_strict)
    dkim_outcome = await _check_alignment(dns, discovery, dkim, record.is_dkim_strict)
    outcome: Outcome = "fail" if spf else "none"
    if "pass" in (spf_outcome, dkim_outcome):
        outcome = "pass"
    elif "temperror" in (spf_outcome, dkim_outcome):
        outcome = "temperror"
    return DmarcResult(
        outcome,
        discovery.author_domain,
        discovery.policy,
        discovery.policy_domain,
        record.is_testing,
        is_spf_aligned=spf_outcome == "pass",
        is_dkim_aligned=dkim_outcome == "pass",
    )


async def _check_alignment(
    dns: DnsSession,
    discovery: PolicyDiscovery,
    results: Sequence[SpfResult | DkimResult],
    is_strict: bool,
) -> Outcome:
    """Return "pass" for an aligned pass, "temperror" if DNS may have hidden one, or "fail"."""
    author_domain, organizational_domain = discovery[:2]
    # No domain outside this one can align, so its DNS is not queried and its errors are ignored.
    scope = organizational_domain or ".".join(author_domain.split(".")[-2:])
    outcome: Outcome = "fail"
    for result in results:
        if result.outcome not in ("pass", "temperror"):
            continue
        if result.domain != author_domain:
            if is_strict or not is_subdomain(result.domain, scope):
                continue
            walk = await walk_tree(dns, result.domain)
            if organizational_domain is None or walk.organizational_domain is None:
                outcome = "temperror"
                continue
            if walk.organizational_domain != organizational_domain:
                continue
        if result.outcome == "pass":
            return "pass"
        outcome = "temperror"
    return outcome
