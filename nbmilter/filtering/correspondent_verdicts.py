"""The verdicts of recipients to whom a message is a reply, or from a correspondent. No I/O."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from nbmilter.classifier.sender import FLAG_POINTS, Authentication, authenticate_domain
from nbmilter.filtering.access_lists import DNS_FAILURE_RESTRICTION
from nbmilter.filtering.correspondents import Correspondents
from nbmilter.filtering.scan_result import (
    RecipientVerdict,
    Rule,
    ScanResult,
)
from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.correspondence import parse_references
from nbmilter.mail.envelope import EnvelopeAddress
from nbmilter.storage.correspondent_hashes import normalize_address


def apply_correspondents(
    correspondents: Correspondents,
    recipients: Iterable[EnvelopeAddress],
    result: ScanResult,
    results: CheckResults | None,
) -> ScanResult:
    verdicts = dict(_iter_verdicts(correspondents, recipients, result, results))
    return replace(result, recipient_verdicts=verdicts) if verdicts else result


def _iter_verdicts(
    correspondents: Correspondents,
    recipients: Iterable[EnvelopeAddress],
    result: ScanResult,
    results: CheckResults | None,
) -> Iterator[tuple[EnvelopeAddress, RecipientVerdict]]:
    """Yield each recipient who has written to the author, with their verdict."""
    message = result.message
    address = normalize_address(message.sender_address)
    if not correspondents.has_address(address) or len(message.headers.get("from", ())) != 1:
        return
    domain = address.rpartition("@")[2]
    is_authenticated = has_dns_failure = False
    if results is not None:
        is_authenticated = authenticate_domain(results, domain) is Authentication.PASSED
        if not is_authenticated and _is_forged(results, domain):
            return
        has_dns_failure = results.has_dns_failure_for(domain)
    references = parse_references(message)
    for recipient in recipients:
        user = normalize_address(recipient.address)
        if correspondents.has_sent_message(user, address, references):
            yield recipient, _build_verdict(result, is_reply=True)
        elif is_authenticated and correspondents.has_correspondent(user, address):
            yield recipient, _build_verdict(result, is_reply=False)
        elif has_dns_failure and correspondents.has_correspondent(user, address):
            yield recipient, replace(result.verdict, quarantine_restriction=DNS_FAILURE_RESTRICTION)


def _build_verdict(result: ScanResult, *, is_reply: bool) -> RecipientVerdict:
    """Return 0.0, or FLAG_POINTS if an attachment fails a named check."""
    if is_reply:
        rule, reason = Rule.REPLY, "a reply to the recipient's message"
    else:
        rule, reason = Rule.CORRESPONDENT, "authenticated mail from a correspondent"
    # Malware replies from the mailboxes that it infects.
    checks = tuple(check for check in result.checks if check.name.startswith("ATTACHMENT_"))
    if sum(check.points for check in checks) < FLAG_POINTS:
        return RecipientVerdict(0.0, rule, reason)
    reason += ", with a dangerous attachment"
    return RecipientVerdict(FLAG_POINTS, rule, reason, "from a correspondent", checks)


def _is_forged(results: CheckResults, domain: str) -> bool:
    """Return whether `domain` publishes a record that the unauthenticated message fails.

    A Message-ID is known to all of its recipients, so it does not outweigh such a failure.
    """
    if results.dmarc.outcome == "fail" or not results.dmarc.domain:
        return True
    spf = results.spf
    return spf is not None and spf.outcome == "fail" and spf.domain == domain
