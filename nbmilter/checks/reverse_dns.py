"""Forward-confirmed reverse DNS ("iprev", RFC 8601 section 3)."""

from nbmilter.checks.names import (
    IpAddress,
    format_reversed_address,
    normalize_domain,
    parse_address,
)
from nbmilter.checks.resolver import DnsSession, RecordType
from nbmilter.mail.check_results import Outcome, ReverseDnsResult

MAX_PTR_NAMES = 10


def get_address_type(address: IpAddress) -> RecordType:
    return "A" if address.version == 4 else "AAAA"


async def find_confirmed_names(dns: DnsSession, address: IpAddress) -> tuple[Outcome, list[str]]:
    """Return the iprev outcome, and the PTR names of `address` that resolve to it."""
    zone = "in-addr.arpa" if address.version == 4 else "ip6.arpa"
    pointers = await dns.lookup(f"{format_reversed_address(address)}.{zone}", "PTR")
    if not pointers.records:
        return "temperror" if pointers.status == "failure" else "permerror", []
    names = list(filter(None, map(normalize_domain, pointers.records[:MAX_PTR_NAMES])))
    address_type = get_address_type(address)
    for name in names[1:]:
        dns.start_lookup(name, address_type)
    outcome: Outcome = "fail"
    confirmed_names = []
    for name in names:
        answer = await dns.lookup(name, address_type)
        if answer.status == "failure":
            outcome = "temperror"
        elif address in map(parse_address, answer.records):
            confirmed_names.append(name)
    return "pass" if confirmed_names else outcome, confirmed_names


async def check_reverse_dns(dns: DnsSession, address: IpAddress) -> ReverseDnsResult:
    outcome, names = await find_confirmed_names(dns, address)
    return ReverseDnsResult(outcome, min(names, default=""))
