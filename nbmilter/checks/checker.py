"""Running all checks of an SMTP transaction, each as soon as its input is known."""

import asyncio
import dataclasses
from collections.abc import Callable, Container, Coroutine, Hashable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from nbmilter.checks import dnsbl
from nbmilter.checks.dkim import MAX_SIGNATURES, DkimCheck
from nbmilter.checks.dmarc import PolicyDiscovery, discover_policy, evaluate_dmarc
from nbmilter.checks.header_block import HeaderBlock, get_author_domain, parse_header_block
from nbmilter.checks.names import IpAddress, parse_address
from nbmilter.checks.received import find_external_client, is_internal_address
from nbmilter.checks.resolver import Deadline, DnsSession, Resolver
from nbmilter.checks.reverse_dns import MAX_PTR_NAMES, check_reverse_dns
from nbmilter.checks.spf import SpfCheck, get_identity_domain
from nbmilter.config.dns_lists import DnsList
from nbmilter.mail.check_results import (
    CheckResults,
    DmarcResult,
    DnsListing,
    DnsListStatus,
    ReverseDnsResult,
    SpfResult,
)
from nbmilter.mail.spool import Content

DEFAULT_TIMEOUT = 4.0
MAX_SPF_QUERIES = 64
MAX_DMARC_QUERIES = 32


@dataclasses.dataclass(frozen=True, slots=True)
class Checker:
    """The configuration of the checks. Keep `resolver`, and its cache, across reloads."""

    resolver: Resolver
    internal_networks: Sequence[Container[IpAddress]] = ()
    dns_lists: Sequence[DnsList] = ()
    timeout: float = DEFAULT_TIMEOUT  # Seconds that `TransactionChecks.finish` waits for DNS.

    def start_transaction(
        self, client_address: str | None, gateways: Container[IpAddress] | None = None
    ) -> TransactionChecks:
        """Start the checks of one message, in the event loop.

        `gateways`, if given, replaces `internal_networks`.
        """
        networks = self.internal_networks if gateways is None else (gateways,)
        return TransactionChecks(self, client_address, networks)

    async def run_list_self_tests(self) -> dict[str, DnsListStatus]:
        """Return the status of each list by name. Messages ignore a list that is not "ok"."""
        deadline = Deadline()
        dns = DnsSession(self.resolver, deadline, dnsbl.SELF_TEST_QUERY_COUNT * len(self.dns_lists))
        deadline.start(self.timeout)
        try:
            tasks = {
                each.name: _start_task(dnsbl.run_self_test(dns, each)) for each in self.dns_lists
            }
            return {name: await task for name, task in tasks.items()}
        finally:
            deadline.expire()


class TransactionChecks:
    """Call `set_sender`, optionally `set_header` and `set_link_domains`, then `finish`.

    Call `close` for a transaction that is aborted before `finish`. For a client in the internal
    networks, the checks of the client wait for the header and use its Received fields.
    """

    def __init__(
        self,
        checker: Checker,
        client_address: str | None,
        internal_networks: Sequence[Container[IpAddress]],
    ) -> None:
        self._checker = checker
        self._internal_networks = internal_networks
        self._deadline = Deadline()
        self._address: IpAddress | None = None
        self._address_text = ""
        self._mail_from: str | None = None
        self._header: HeaderBlock | None = None
        self._dmarc_dns = self._create_session(MAX_DMARC_QUERIES)
        self._dkim: DkimCheck | None = None
        self._spf: asyncio.Task[SpfResult] | None = None
        self._reverse_dns: asyncio.Task[ReverseDnsResult] | None = None
        self._discovery: asyncio.Task[PolicyDiscovery] | None = None
        self._address_lists: list[asyncio.Task[dnsbl.DnsListResults]] = []
        self._domain_lists: list[asyncio.Task[dnsbl.DnsListResults]] = []
        address = parse_address(client_address or "")
        self._is_relayed = bool(address and is_internal_address(address, internal_networks))
        if address and not self._is_relayed:
            self._start_client_checks(address)

    def set_sender(self, helo: str, mail_from: str) -> None:
        """Start SPF. `mail_from` has no angle brackets, and is "" for the null sender."""
        self._mail_from = mail_from
        self._start_spf(helo)

    def set_header(self, content: Content) -> None:
        """Start the DKIM key and DMARC look-ups. `content` starts with the complete header."""
        header = self._header = parse_header_block(content)
        self._dkim = DkimCheck(self._create_session(MAX_SIGNATURES), header)
        self._discovery = None
        if author_domain := get_author_domain(header):
            self._discovery = self._start_cached_check(
                ("dmarc", author_domain),
                self._dmarc_dns,
                lambda dns: discover_policy(dns, author_domain),
            )
        if self._is_relayed:
            self._address = self._spf = self._reverse_dns = None
            self._address_text, self._address_lists = "", []
            if client := find_external_client(header, self._internal_networks):
                self._start_client_checks(client.address)
                self._start_spf(client.helo)

    def set_link_domains(self, domains: Iterable[str]) -> None:
        """Start the domain lists. Most lists expect registered domains, not host names."""
        dns_lists = [each for each in self._checker.dns_lists if each.subject == "domain"]
        if dns_lists and (entries := dnsbl.select_link_domains(domains)):
            max_queries = dnsbl.SELF_TEST_QUERY_COUNT + len(entries)
            self._domain_lists = [
                _start_task(dnsbl.check_entries(self._create_session(max_queries), each, entries))
                for each in dns_lists
            ]

    async def finish(self, content: Content) -> CheckResults:
        """Verify the whole message `content`, and wait at most the checker's timeout for DNS.

        The deadline starts here, so that a slow transfer does not use it up.
        """
        self._deadline.start(self._checker.timeout)
        try:
            if self._header is None or not self._header.is_header_of(content):
                self.set_header(content)
            return await self._collect_results(content)
        finally:
            self.close()

    def close(self) -> None:
        """End every wait for DNS, so that the remaining tasks finish without further queries."""
        self._deadline.expire()

    async def _collect_results(self, content: Content) -> CheckResults:
        dkim = await self._dkim.verify(content) if self._dkim else ()
        spf = await self._spf if self._spf else None
        dmarc = DmarcResult("permerror")
        if self._discovery:
            dmarc = await evaluate_dmarc(self._dmarc_dns, await self._discovery, spf, dkim)
            if spf is None and dmarc.outcome == "fail":
                # With no external client, as for the site's own mail, SPF could not have passed.
                dmarc = replace(dmarc, outcome="none")
        listings, list_failures = [], []
        for task in self._address_lists + self._domain_lists:
            for result in await task:
                if isinstance(result, DnsListing):
                    listings.append(result)
                else:
                    list_failures.append(result)
        return CheckResults(
            dmarc,
            self._address_text,
            spf,
            dkim,
            await self._reverse_dns if self._reverse_dns else None,
            tuple(listings),
            tuple(list_failures),
        )

    def _create_session(self, max_queries: int) -> DnsSession:
        return DnsSession(self._checker.resolver, self._deadline, max_queries)

    def _start_client_checks(self, address: IpAddress) -> None:
        self._address, self._address_text = address, str(address)
        self._reverse_dns = self._start_cached_check(
            ("iprev", self._address_text),
            self._create_session(1 + MAX_PTR_NAMES),
            lambda dns: check_reverse_dns(dns, address),
        )
        for dns_list in self._checker.dns_lists:
            if dns_list.subject == "address":
                dns = self._create_session(dnsbl.SELF_TEST_QUERY_COUNT + 1)
                self._address_lists.append(_start_task(dnsbl.check_address(dns, dns_list, address)))

    def _start_spf(self, helo: str) -> None:
        address, mail_from = self._address, self._mail_from
        if address and mail_from is not None:
            self._spf = self._start_cached_check(
                ("spf", self._address_text, get_identity_domain(helo, mail_from), not mail_from),
                self._create_session(MAX_SPF_QUERIES),
                lambda dns: SpfCheck(dns, address, helo, mail_from).evaluate(),
            )

    def _start_cached_check[T](
        self, key: Hashable, dns: DnsSession, check: Callable[[DnsSession], Coroutine[Any, Any, T]]
    ) -> asyncio.Task[T]:
        """Return the finished task that is cached under `key`, or start `check(dns)`."""
        cache = self._checker.resolver.finished_checks
        if task := cache.get_result(key):
            return task
        task = _start_task(check(dns))
        if task.done() and not task.exception():
            cache.store_result(key, task, dns.expiry_time)
        return task


def _start_task[T](coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Run `coroutine` now. If its answers are cached, it ends without being scheduled."""
    return asyncio.Task(coroutine, loop=asyncio.get_running_loop(), eager_start=True)
