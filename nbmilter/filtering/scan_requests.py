"""Scans a message for a client that delivers the message itself, as a spamd client does."""

from typing import NamedTuple

from nbmilter.checks.header_block import parse_header_block
from nbmilter.checks.received import find_external_client
from nbmilter.config.policy import Thresholds
from nbmilter.config.root import Settings
from nbmilter.filtering import thresholds as levels
from nbmilter.filtering.filter_job import FilterJob, ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.filtering.scan_result import ScanResult
from nbmilter.filtering.thresholds import ThresholdLevel
from nbmilter.mail.envelope import Client
from nbmilter.mail.inferred_envelope import InferredEnvelope
from nbmilter.mail.spool import Content

_PROFILE = ListenerProfile("scan")


class ScanReport(NamedTuple):
    job: FilterJob  # Has the envelope, and the settings that the scan used.
    result: ScanResult  # The own verdict of a sole recipient, and otherwise the site's.
    thresholds: Thresholds
    level: ThresholdLevel  # At most SPAM if `result` has a quarantine restriction.


async def scan_submitted_message(
    pipeline: Pipeline, envelope: InferredEnvelope, content: Content
) -> ScanReport:
    """Scan `content` as inbound mail. Nothing is quarantined or journaled.

    Unless `envelope` has a client, it is taken from the Received fields. Without a client,
    no DNS query is made, and the results recorded in the message apply, as in `score`.
    """
    settings = pipeline.settings.current
    await pipeline.direction_resolver.match_own_domains((), settings)  # Loads the site definition.
    if not envelope.client.address:
        envelope.client = _find_client(pipeline, settings, content)
    job = pipeline.create_job(envelope, _PROFILE)
    result = await job.scan_content(content, frozendict())
    thresholds = job.settings.thresholds
    if len(envelope.recipients) == 1:
        (recipient,) = envelope.recipients
        result = result.get_recipient_result(recipient)
        thresholds = job.scanner.get_thresholds(recipient.address)
    level = result.find_level(thresholds)
    if level in (levels.QUARANTINE, levels.REJECT) and result.quarantine_restriction:
        level = levels.SPAM
    return ScanReport(job, result, thresholds, level)


def _find_client(pipeline: Pipeline, settings: Settings, content: Content) -> Client:
    site = pipeline.direction_resolver.get_site_cache(settings)
    client = find_external_client(parse_header_block(content), (site, _LoopbackAddresses()))
    if client is None or site.is_assumed_internal(str(client.address)):
        return Client()
    return Client(str(client.address), helo=client.helo)


class _LoopbackAddresses:
    def __contains__(self, address: object) -> bool:
        return getattr(address, "is_loopback", False)
