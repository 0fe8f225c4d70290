"""SPF evaluation (RFC 7208)."""

import time
from functools import partial

from nbmilter.checks.names import (
    MAX_NAME_LENGTH,
    IpAddress,
    get_address_labels,
    normalize_domain,
    parse_address,
)
from nbmilter.checks.resolver import DnsSession, RecordType
from nbmilter.checks.reverse_dns import find_confirmed_names, get_address_type
from nbmilter.checks.spf_record import (
    Directive,
    expand_macros,
    is_macro_string,
    is_spf_record,
    parse_spf_record,
)
from nbmilter.mail.check_results import Outcome, SpfResult, is_subdomain

MAX_DNS_TERMS = 10
MAX_VOID_LOOKUPS = 2
MAX_MX_NAMES = 10
MAX_MACRO_VALUE_LENGTH = 512

_PER_MESSAGE_MACROS = "slht"  # The client address and the identity's domain determine all others.


class _EvaluationError(Exception):
    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def get_identity_domain(helo: str, mail_from: str) -> str:
    """Return the domain of `mail_from`, or `helo` for the null sender. "" if it is invalid."""
    _, at_sign, domain = mail_from.rpartition("@")
    return normalize_domain(domain if at_sign else "" if mail_from else helo)


class SpfCheck:
    """One evaluation of the MAIL FROM identity, or of `helo` if `mail_from` is empty."""

    def __init__(self, dns: DnsSession, address: IpAddress, helo: str, mail_from: str) -> None:
        self._dns = dns
        self._address = address
        self._helo = helo[:MAX_MACRO_VALUE_LENGTH]
        self._is_null_sender = not mail_from
        self._local_part = mail_from.rpartition("@")[0][:MAX_MACRO_VALUE_LENGTH] or "postmaster"
        self._domain = get_identity_domain(helo, mail_from)
        self._term_count = 0
        self._void_count = 0
        self._explanation_source: tuple[str, str] | None = None

    async def evaluate(self) -> SpfResult:
        outcome: Outcome = "none"
        if "." in self._domain:
            try:
                outcome = await self._check_host(self._domain)
            except _EvaluationError as error:
                outcome = error.outcome
        return SpfResult(outcome, self._domain, "helo" if self._is_null_sender else "mailfrom")

    async def fetch_explanation(self) -> str | None:
        """Return the domain's exp= text, after `evaluate` gave "fail". It is untrusted text."""
        if not self._explanation_source:
            return None
        domain_spec, domain = self._explanation_source
        answer = await self._dns.lookup(await self._expand_domain(domain_spec, domain), "TXT")
        if len(answer.records) != 1 or not is_macro_string(answer.records[0]):
            return None
        return await self._expand_text(answer.records[0], domain)

    async def _check_host(self, domain: str) -> Outcome:
        texts = [text for text in await self._lookup_records(domain, "TXT") if is_spf_record(text)]
        if not texts:
            return "none"
        if len(texts) > 1 or not (record := parse_spf_record(texts[0])):
            raise _EvaluationError("permerror")
        client = int(self._address)
        is_ipv4 = self._address.version == 4
        for directive in record.directives:
            if directive.mechanism == "ip4":
                is_match = is_ipv4 and not (client ^ directive.network) >> directive.ipv4_host_bits
            elif directive.mechanism == "ip6":
                is_match = not (is_ipv4 or (client ^ directive.network) >> directive.ipv6_host_bits)
            else:
                is_match = directive.mechanism == "all" or await self._match_directive(
                    directive, domain
                )
            if is_match:
                self._explanation_source = (
                    (record.explanation, domain) if record.explanation else None
                )
                return directive.outcome
        if record.redirect is None:
            return "neutral"
        self._count_term()
        return await self._check_target(await self._expand_domain(record.redirect, domain))

    async def _check_target(self, target: str) -> Outcome:
        """Evaluate the `target` of include or redirect, which must have a record."""
        if (outcome := await self._check_host(target)) == "none":
            raise _EvaluationError("permerror")
        return outcome

    async def _match_directive(self, directive: Directive, domain: str) -> bool:
        self._count_term()
        target = domain
        if directive.domain_spec:
            target = await self._expand_domain(directive.domain_spec, domain)
        address_type = get_address_type(self._address)
        match directive.mechanism:
            case "include":
                return await self._check_target(target) == "pass"
            case "exists":
                return bool(await self._lookup_term(target, "A"))
            case "a":
                return self._has_client(await self._lookup_term(target, address_type), directive)
            case "ptr":
                _, names = await find_confirmed_names(self._dns, self._address)
                return any(is_subdomain(name, target.lower()) for name in names)
        hosts = await self._lookup_term(target, "MX")
        if len(hosts) > MAX_MX_NAMES:
            raise _EvaluationError("permerror")
        for host in hosts:
            self._dns.start_lookup(host, address_type)
        for host in hosts:
            if self._has_client(await self._lookup_records(host, address_type), directive):
                return True
        return False

    def _has_client(self, addresses: tuple[str, ...], directive: Directive) -> bool:
        is_ipv4 = self._address.version == 4
        host_bits = directive.ipv4_host_bits if is_ipv4 else directive.ipv6_host_bits
        return any(
            address
            and address.version == self._address.version
            and not (int(address) ^ int(self._address)) >> host_bits
            for address in map(parse_address, addresses)
        )

    def _count_term(self) -> None:
        self._term_count += 1
        if self._term_count > MAX_DNS_TERMS:
            raise _EvaluationError("permerror")

    async def _lookup_records(self, name: str, record_type: RecordType) -> tuple[str, ...]:
        answer = await self._dns.lookup(name, record_type)
        if answer.status == "failure":
            raise _EvaluationError("temperror")
        return answer.records

    async def _lookup_term(self, name: str, record_type: RecordType) -> tuple[str, ...]:
        records = await self._lookup_records(name, record_type)
        self._void_count += not records
        if self._void_count > MAX_VOID_LOOKUPS:
            raise _EvaluationError("permerror")
        return records

    async def _expand_domain(self, domain_spec: str, domain: str) -> str:
        name = domain_spec
        if "%" in domain_spec:
            name = await self._expand_text(domain_spec, domain) or ""
        name = name.removesuffix(".")
        if len(name) > MAX_NAME_LENGTH:
            name = name[-MAX_NAME_LENGTH - 1 :].partition(".")[2]
        return name

    async def _expand_text(self, text: str, domain: str) -> str | None:
        client_name = "unknown"
        if "%{p" in text.lower():
            _, names = await find_confirmed_names(self._dns, self._address)
            client_name = max(
                names,
                key=lambda name: (name == domain, is_subdomain(name, domain)),
                default=client_name,
            )
        return expand_macros(text, partial(self._get_macro_value, domain, client_name))

    def _get_macro_value(self, domain: str, client_name: str, letter: str) -> str:
        if letter in _PER_MESSAGE_MACROS:
            self._dns.prevent_caching()
        match letter:
            case "s":
                return f"{self._local_part}@{self._domain}"
            case "l":
                return self._local_part
            case "o":
                return self._domain
            case "d":
                return domain
            case "i":
                return ".".join(get_address_labels(self._address)).upper()
            case "p":
                return client_name
            case "v":
                return "in-addr" if self._address.version == 4 else "ip6"
            case "h":
                return self._helo
            case "c":
                return str(self._address)
            case "t":
                return str(int(time.time()))
        return "unknown"
