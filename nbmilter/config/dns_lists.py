"""The definition of a DNS block or allow list, and the presets."""

import dataclasses
import re
from typing import Literal

from nbmilter.config.match_lists import normalize_domain
from nbmilter.mail.check_results import DnsListAction

type DnsListSubject = Literal["address", "domain"]

KEY_PLACEHOLDER = "{key}"

_KEY = re.compile(r"[A-Za-z0-9_-]{1,63}")
_ZONE = re.compile(r"[a-z0-9_-]{1,63}(?:\.[a-z0-9_-]{1,63})+")


@dataclasses.dataclass(frozen=True, slots=True)
class DnsList:
    """Results and messages carry only `name`, because `zone` may contain an access key."""

    name: str
    zone: str = dataclasses.field(repr=False)
    subject: DnsListSubject = "address"
    action: DnsListAction = "block"
    has_ipv6: bool = True
    is_bitmask: bool = False  # The last octet is a bit mask, in which bit 1 is a refusal.
    test_domain: str = "test"  # The entry that a domain list always has.


PRESETS = frozendict(
    (dns_list.name, dns_list)
    for dns_list in (
        DnsList("spamhaus-zen", "zen.spamhaus.org"),
        DnsList("spamhaus-dbl", "dbl.spamhaus.org", "domain", test_domain="dbltest.com"),
        DnsList("spamcop", "bl.spamcop.net", has_ipv6=False),
        DnsList("barracuda", "b.barracudacentral.org", has_ipv6=False),
        DnsList("abusix", "{key}.combined.mail.abusix.zone"),
        DnsList("dnswl", "list.dnswl.org", action="allow"),
        DnsList(
            "surbl", "multi.surbl.org", "domain", is_bitmask=True, test_domain="test.surbl.org"
        ),
        DnsList(
            "uribl", "multi.uribl.com", "domain", is_bitmask=True, test_domain="test.uribl.com"
        ),
    )
)
_KEYED_ZONES = frozendict(
    {
        "spamhaus-zen": "{key}.zen.dq.spamhaus.net",
        "spamhaus-dbl": "{key}.dbl.dq.spamhaus.net",
    }
)


def create_dns_list(
    preset_or_zone: str,
    *,
    key: str | None = None,
    subject: DnsListSubject | None = None,
    action: DnsListAction | None = None,
) -> DnsList:
    """Return a preset, or the list at a zone, in which `key` replaces "{key}".

    Raises ValueError, whose message never contains `key`.
    """
    name = preset_or_zone.replace(f"{KEY_PLACEHOLDER}.", "")
    template = PRESETS.get(preset_or_zone) or DnsList(name, preset_or_zone)
    zone = _KEYED_ZONES.get(name, template.zone) if key else template.zone
    if key is None and KEY_PLACEHOLDER in zone:
        raise ValueError(f"DNS list {name!r} requires a key")
    if key is not None:
        if not _KEY.fullmatch(key):
            raise ValueError(f"the key of DNS list {name!r} is not a valid DNS label")
        if KEY_PLACEHOLDER not in zone:
            raise ValueError(f"DNS list has a key, but its zone has no {KEY_PLACEHOLDER}")
    zone = normalize_domain(zone.replace(KEY_PLACEHOLDER, key or ""))
    if not _ZONE.fullmatch(zone):
        raise ValueError(f"DNS list {name!r} is neither a zone nor one of {', '.join(PRESETS)}")
    return dataclasses.replace(
        template, zone=zone, subject=subject or template.subject, action=action or template.action
    )
