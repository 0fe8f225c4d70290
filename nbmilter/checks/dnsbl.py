"""DNS block and allow lists of client addresses and link domains (RFC 5782)."""

import ipaddress
from collections.abc import Iterable, Sequence

from nbmilter.checks.names import IpAddress, format_reversed_address, normalize_domain
from nbmilter.checks.resolver import Answer, DnsSession
from nbmilter.config.dns_lists import DnsList
from nbmilter.mail.check_results import DnsListFailure, DnsListing, DnsListStatus

type DnsListResults = list[DnsListing | DnsListFailure]

MAX_LINK_DOMAINS = 10
SELF_TEST_QUERY_COUNT = 2

_LOCAL_NETWORKS = tuple(
    map(ipaddress.ip_network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7"))
)


async def run_self_test(dns: DnsSession, dns_list: DnsList) -> DnsListStatus:
    """Check that the list has the test entry of RFC 5782 section 5, and lacks the invalid one."""
    is_address_list = dns_list.subject == "address"
    entries = ("2.0.0.127", "1.0.0.127") if is_address_list else (dns_list.test_domain, "invalid")
    listed, unlisted = await _query_entries(dns, dns_list, entries)
    for answer in (listed, unlisted):
        if (status := _classify_answer(dns_list, answer)) != "ok":
            return status
    return "ok" if listed.records and not unlisted.records else "self_test_failed"


async def check_address(dns: DnsSession, dns_list: DnsList, address: IpAddress) -> DnsListResults:
    if address.version == 6 and not dns_list.has_ipv6:
        return []
    if address.is_loopback or address.is_link_local:
        return []
    if any(address in network for network in _LOCAL_NETWORKS):
        return []
    return await check_entries(dns, dns_list, [format_reversed_address(address)])


def select_link_domains(domains: Iterable[str]) -> list[str]:
    """Return the first MAX_LINK_DOMAINS distinct, valid `domains` that are not IP addresses."""
    selected: list[str] = []
    for domain in map(normalize_domain, domains):
        parent, _, top_label = domain.rpartition(".")
        if parent and not top_label.isdigit() and domain not in selected:
            selected.append(domain)
            if len(selected) == MAX_LINK_DOMAINS:
                break
    return selected


async def check_entries(
    dns: DnsSession, dns_list: DnsList, entries: Sequence[str]
) -> DnsListResults:
    """Query `entries` if the list passes its self-test, which the resolver's cache repeats."""
    if (status := await run_self_test(dns, dns_list)) != "ok":
        return [DnsListFailure(dns_list.name, status)]
    results: DnsListResults = []
    for entry, answer in zip(entries, await _query_entries(dns, dns_list, entries), strict=True):
        if (status := _classify_answer(dns_list, answer)) != "ok":
            if (failure := DnsListFailure(dns_list.name, status)) not in results:
                results.append(failure)
        elif answer.records:
            domain = entry if dns_list.subject == "domain" else ""
            codes = tuple(sorted(answer.records))
            results.append(DnsListing(dns_list.name, dns_list.action, codes, domain))
    return results


async def _query_entries(
    dns: DnsSession, dns_list: DnsList, entries: Sequence[str]
) -> list[Answer]:
    lookups = [dns.start_lookup(f"{entry}.{dns_list.zone}", "A") for entry in entries]
    return [lookup if isinstance(lookup, Answer) else await lookup for lookup in lookups]


def _classify_answer(dns_list: DnsList, answer: Answer) -> DnsListStatus:
    if answer.status == "failure":
        return "temperror"
    for code in answer.records:
        if not code.startswith("127."):  # An expired zone, or a resolver that rewrites NXDOMAIN.
            return "invalid_answer"
        last_octet = int(code.rpartition(".")[2])
        if (
            code.startswith("127.255.255.")
            or last_octet == 255
            or (dns_list.is_bitmask and last_octet & 1)
            or (dns_list.action == "block" and code == "127.0.0.1")
        ):
            return "refused"
    return "ok"
