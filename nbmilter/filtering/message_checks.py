"""The sender checks of one message: when they start, and which results are kept."""

import logging
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from nbmilter import metrics
from nbmilter.config.root import Settings
from nbmilter.filtering.directions import Direction, DirectionResolver, Directions
from nbmilter.filtering.login_clause import has_proxied_login
from nbmilter.mail.check_results import CheckResults, is_subdomain
from nbmilter.mail.domains import get_organizational_domain
from nbmilter.mail.envelope import Envelope
from nbmilter.mail.inferred_envelope import has_unknown_sender
from nbmilter.mail.links import Link, parse_link_host
from nbmilter.mail.parser import ParsedMessage
from nbmilter.mail.spool import Content
lazy from nbmilter.checks.checker import Checker, TransactionChecks

log = logging.getLogger(__name__)

# Keeps the two headers that carry the results within MAX_ADDED_HEADER_BYTES.
MAX_RESULTS_BYTES = 1400


class MessageChecks:
    """Makes no query before a recipient is known to be inbound."""

    def __init__(
        self, checker: Checker, sites: DirectionResolver, settings: Settings, envelope: Envelope
    ) -> None:
        self._checker = checker
        self._sites = sites
        self._settings = settings
        self._envelope = envelope
        self._transaction: TransactionChecks | None = None

    def start_if_inbound(self) -> None:
        """Start the look-ups of the client and the sender. Call it after each new recipient."""
        if self._transaction is None:
            site = self._sites.get_site_cache(self._settings)
            if site.is_known_inbound(self._envelope.client.address, self._envelope.recipients[-1]):
                self._start_transaction()

    def set_header(self, content: Content) -> None:
        """Start the DKIM and DMARC look-ups. `content` starts with the complete header."""
        if self._transaction:
            self._transaction.set_header(content)

    async def finish(
        self, content: Content, directions: Directions, links: Sequence[Link]
    ) -> CheckResults | None:
        """Return None for outgoing mail, and after an internal error."""
        if directions and all(
            directions.get(each) is Direction.OUTGOING for each in self._envelope.recipients
        ):
            return None
        try:
            transaction = self._transaction or self._start_transaction()
            transaction.set_link_domains(_iter_link_domains(links))
            results = limit_results_size(await transaction.finish(content))
        except Exception:
            metrics.ERRORS.add("scoring")
            log.exception("filtering a message without sender checks after an internal error")
            return None
        metrics.DMARC_RESULTS.add(results.dmarc.outcome)
        for listing in results.listings:
            metrics.DNS_LIST_RESULTS.add(listing.action)
        for failure in results.list_failures:
            metrics.DNS_LIST_RESULTS.add(failure.status)
        return results

    def is_local_origin(self, message: ParsedMessage) -> bool:
        """Return whether the site sent `message` itself, so that the results say nothing.

        A user's own address is in no SPF record. Nor is that of the author of a post, whose
        Received header the site's list server keeps when it sends the post under its own name.
        A forgery that a gateway relays has the same headers and envelope, so a post must also come
        from `checks.list_servers`, or have the site's DKIM signature.
        """
        if has_proxied_login(self._settings, message):
            return True
        site, envelope = self._sites.get_site_profile(self._settings), self._envelope
        if (
            "list-post" not in message.headers
            or site is None
            or not site.is_own_domain(envelope.sender.address.rpartition("@")[2].lower())
            or site.is_external_client(envelope.client.address)
        ):
            return False
        signatures = envelope.check_results.dkim if envelope.check_results else ()
        return any(
            envelope.client.address in network for network in self._settings.checks.list_servers
        ) or any(each.outcome == "pass" and site.is_own_domain(each.domain) for each in signatures)

    def close(self) -> None:
        if self._transaction:
            self._transaction.close()

    def _start_transaction(self) -> TransactionChecks:
        client, site = self._envelope.client, self._sites.get_site_cache(self._settings)
        # A private address that is not known to be a gateway may be a NAT router, which writes no
        # Received header. So neither the address nor that header identifies the sender.
        address = None if site.is_assumed_internal(client.address) else client.address
        transaction = self._checker.start_transaction(address, site)
        if not has_unknown_sender(self._envelope):
            transaction.set_sender(client.helo, self._envelope.sender.address)
        self._transaction = transaction  # Only now, since results without SPF mean local mail.
        return transaction


def limit_results_size(results: CheckResults) -> CheckResults:
    """Drop the least significant signatures and listings until MAX_RESULTS_BYTES is met."""
    while len(results.encode_json()) > MAX_RESULTS_BYTES:
        author = get_organizational_domain(results.dmarc.domain)
        dkim = sorted(
            results.dkim,
            key=lambda each: (
                not is_subdomain(each.domain, author),
                each.outcome not in ("pass", "temperror"),
            ),
        )
        if len(dkim) > 1:
            results = replace(results, dkim=tuple(dkim[:-1]))
        elif len(results.listings) > 1:
            results = replace(results, listings=results.listings[:-1])
        elif results.reverse_dns and results.reverse_dns.hostname:
            results = replace(results, reverse_dns=replace(results.reverse_dns, hostname=""))
        elif dkim:
            results = replace(results, dkim=())
        else:
            break
    return results


def _iter_link_domains(links: Sequence[Link]) -> Iterator[str]:
    for link in links:
        host = parse_link_host(link.target)
        if host and not host.rpartition(".")[2].isdecimal():
            yield get_organizational_domain(host)
