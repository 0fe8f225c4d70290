"""Rescores a message that quotes a signed digest. No I/O."""

from msgspec.structs import replace

from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.evidence import Adjustment
from nbmilter.classifier.sender import Authentication, NamedCheck, authenticate_domain
from nbmilter.filtering.forwarded_digests import (
    list_digest_owners,
    remove_digest,
)
from nbmilter.filtering.impersonation import ImpersonationChecks
from nbmilter.filtering.scan_result import (
    MODEL_RULES,
    ScanResult,
)
from nbmilter.filtering.snapshot import Snapshot


def exempt_digest(
    snapshot: Snapshot,
    result: ScanResult,
    origin: ImpersonationChecks,
    site_checks: list[NamedCheck],
) -> ScanResult:
    """Lower the score to that of the message without its signed digest passages."""
    if result.rule not in MODEL_RULES:
        return result
    settings = origin.settings
    message, results = result.message, origin.sender.results
    host = message.sender_address.rpartition("@")[2]
    is_proven = origin.envelope is None or origin.is_local_mail()
    is_proven |= bool(results and authenticate_domain(results, host) is Authentication.PASSED)
    key, base_url = snapshot.digest_key.key, str(settings.http.base_url)
    owners = list_digest_owners(origin.envelope, message, is_author_proven=is_proven)
    for address in owners | set(map(snapshot.aliases.resolve_mailbox, owners)):
        if (remainder := remove_digest(message, key, address, base_url)) is None:
            continue
        score = 0.0
        if remainder.text or remainder.subject or remainder.links or remainder.attachments:
            analysis = analyze_message(remainder, settings.trusted_verifier)
            source = analysis.source.add_checks(site_checks)
            score = min(result.score, origin.model.score_features(analysis.features, source).score)
        points = round(score - result.score, 1)
        adjustment = Adjustment("DIGEST", points, "a forwarded digest's text is not scored")
        return replace(result, score=score, adjustments=(*result.adjustments, adjustment))
    return result
