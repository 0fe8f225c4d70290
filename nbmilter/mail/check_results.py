"""The results of the SPF, DKIM, DMARC, reverse DNS and DNS list checks of one message.

The field names are JSON keys in stored data: to rename one, keep its key with `field(name=)`.
Every domain is in lower case and ASCII, without a trailing dot.
"""

from typing import Literal

import msgspec

type Outcome = Literal[
    "pass", "fail", "softfail", "neutral", "none", "policy", "temperror", "permerror"
]
type DmarcPolicy = Literal["none", "quarantine", "reject"]
type DnsListAction = Literal["block", "allow"]
type DnsListStatus = Literal["ok", "temperror", "refused", "invalid_answer", "self_test_failed"]


class _Result(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class SpfResult(_Result, frozen=True):
    outcome: Outcome
    domain: str = ""
    identity: Literal["mailfrom", "helo"] = "mailfrom"  # "helo" for the null sender.


class DkimResult(_Result, frozen=True):
    outcome: Outcome
    domain: str = ""
    selector: str = ""
    algorithm: str = ""
    signature_prefix: str = ""  # The first characters of b=, for header.b (RFC 6008).
    reason: str = ""  # Why `outcome` is not "pass". Never text from the message.


class DmarcResult(_Result, frozen=True):
    """`outcome` is "permerror", and `domain` empty, unless there is exactly one author domain."""

    outcome: Outcome
    domain: str = ""
    policy: DmarcPolicy | None = None  # The published p=, sp= or np= that applies to `domain`.
    policy_domain: str = ""
    is_testing: bool = False  # t=y
    is_spf_aligned: bool = False
    is_dkim_aligned: bool = False


class ReverseDnsResult(_Result, frozen=True):
    """As "iprev" in RFC 8601: "permerror" is no PTR record, "fail" is no matching address."""

    outcome: Outcome
    hostname: str = ""


class DnsListing(_Result, frozen=True):
    list_name: str
    action: DnsListAction
    codes: tuple[str, ...]
    domain: str = ""  # The listed link domain, or "" if the client address is listed.


class DnsListFailure(_Result, frozen=True):
    list_name: str
    status: DnsListStatus


class CheckResults(_Result, frozen=True):
    """`spf` and `reverse_dns` are None if the external client is unknown."""

    dmarc: DmarcResult
    client_address: str = ""
    spf: SpfResult | None = None
    dkim: tuple[DkimResult, ...] = ()
    reverse_dns: ReverseDnsResult | None = None
    listings: tuple[DnsListing, ...] = ()
    list_failures: tuple[DnsListFailure, ...] = ()

    @property
    def authenticated_domains(self) -> frozenset[str]:
        """The domains that passed SPF, DKIM or DMARC. Empty if the author is ambiguous."""
        return self._get_domains("pass")

    @property
    def has_dns_failure(self) -> bool:
        """Whether any query failed. A sender can cause that: see `has_dns_failure_for`."""
        results = (self.spf, self.dmarc, self.reverse_dns, *self.dkim)
        return any(result and result.outcome == "temperror" for result in results) or any(
            failure.status == "temperror" for failure in self.list_failures
        )

    def is_authenticated(self, domain: str) -> bool:
        """Return whether the message is proven to come from `domain`.

        A DMARC pass or fail for `domain` decides. Otherwise `domain`, a parent or a subdomain
        must have passed SPF or DKIM.
        """
        return self._has_aligned_outcome(domain, "pass")

    def has_dns_failure_for(self, domain: str) -> bool:
        """Return whether a check that could have authenticated `domain` ended in temperror.

        A forger's own failing DNS server does not make this true for another's domain.
        """
        return self._has_aligned_outcome(domain, "temperror")

    def encode_json(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode_json(cls, data: bytes | str) -> CheckResults:
        return msgspec.json.decode(data, type=cls)

    def _get_domains(self, outcome: Outcome) -> frozenset[str]:
        if not self.dmarc.domain:
            return frozenset()
        results = (self.spf, self.dmarc, *self.dkim)
        return frozenset(each.domain for each in results if each and each.outcome == outcome)

    def _has_aligned_outcome(self, domain: str, outcome: Outcome) -> bool:
        domain = domain.lower().removesuffix(".")
        if not self.dmarc.domain or "." not in domain:
            return False
        if domain == self.dmarc.domain:
            if self.dmarc.outcome == outcome:
                return True
            if self.dmarc.policy is not None or self.dmarc.outcome == "fail":
                return False
        return any(
            result
            and result.outcome == outcome
            and "." in result.domain
            and (is_subdomain(domain, result.domain) or is_subdomain(result.domain, domain))
            for result in (self.spf, *self.dkim)
        )


def is_subdomain(domain: str, parent: str) -> bool:
    """Return whether `domain` is `parent` or below it."""
    return domain == parent or domain.endswith(f".{parent}")
