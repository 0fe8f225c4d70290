"""Authorizes mail to a report address, and stores it for the services process."""

import asyncio
from enum import Enum, auto
from ipaddress import ip_network

from nbmilter.checks.header_block import parse_header_block
from nbmilter.checks.received import find_external_client
from nbmilter.config.root import Settings
from nbmilter.config.site import PRIVATE_NETWORKS
from nbmilter.filtering.directions import DirectionResolver, extract_domain
from nbmilter.mail.correspondence import is_rewritten_sender
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.spool import Content
from nbmilter.protocol.smtp_replies import Reply
from nbmilter.storage.report_queue import ReportHeader, write_report
from nbmilter.util.text import sanitize_text

STORED_REASON = "sent to a report address"
UNAUTHORIZED_REASON = "sent to a report address, but not by one of the site's users"
UNKNOWN_SITE_REASON = "a report needs `domains` and `internal_networks`, which can't be read"
UNAUTHORIZED_REPLY = Reply.parse("550 5.7.1 Only this site's own users may write to this address")
# Exchange names link-local addresses in the Received fields of its internal hops.
_LOCAL_NETWORKS = tuple(
    ip_network(name.replace("[", "").replace("]", ""))
    for name in (*PRIVATE_NETWORKS.split(), "fe80::/10")
)


class IntakeResult(Enum):
    STORED = auto()
    UNAUTHORIZED = auto()
    UNKNOWN_SITE = auto()


def select_report_recipients(envelope: Envelope, settings: Settings) -> list[EnvelopeAddress]:
    addresses = settings.report_addresses
    if not addresses.labels_by_address:
        return []
    return [each for each in envelope.recipients if addresses.find_address(each.address)]


async def accept_report(
    envelope: Envelope, content: Content, settings: Settings, resolver: DirectionResolver
) -> IntakeResult:
    """Store the message if its client logged in, or is internal and has an own-domain sender.

    Mail that an internal gateway relays from an external client is not authorized.
    Raises OSError if the file can't be written.
    """
    config = settings.report_addresses
    client, sender = envelope.client, envelope.sender.address
    site = resolver.get_site_cache(settings)
    is_internal = await site.match_internal_client(client.address)
    domain = "" if is_rewritten_sender(sender) else extract_domain(sender)
    is_own_sender: bool | None = domain in map(extract_domain, config.labels_by_address)
    if domain and not is_own_sender:
        is_own_sender = (await resolver.match_own_domains([domain], settings))[domain]
    if not client.login:
        if is_internal is False or is_own_sender is False:
            return IntakeResult.UNAUTHORIZED
        if not (is_internal and is_own_sender):
            return IntakeResult.UNKNOWN_SITE
        if find_external_client(parse_header_block(content), (site, *_LOCAL_NETWORKS)):
            return IntakeResult.UNAUTHORIZED
    addresses = [*filter(None, (config.find_address(each.address) for each in envelope.recipients))]
    header = ReportHeader(
        address=addresses[0],
        labels=sorted({config.labels_by_address[address] for address in addresses}),
        sender=sanitize_text(sender) if is_own_sender else "",
        # An internal server, such as Exchange, may use one login for all of its users.
        login="" if is_internal and is_own_sender else sanitize_text(client.login),
    )
    await asyncio.to_thread(write_report, settings.state_dir, header, content)
    return IntakeResult.STORED
