"""Named checks of how a message was sent. They need no training.

Legitimate mail often fails one or two, so they count only in sum: FLAG_POINTS flags a message.
"""

import re
from collections.abc import Iterator

from nbmilter.classifier.sender import Authentication, NamedCheck, Sender, authenticate_domain
from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.domains import get_organizational_domain, has_public_suffix
from nbmilter.mail.parser import ParsedMessage

MAX_IMAGE_MAIL_CHARACTERS = 100

DMARC_POLICY = NamedCheck(
    "DMARC_POLICY", 5.0, "DMARC fails, and the policy is reject or quarantine"
)
DMARC_FAIL = NamedCheck("DMARC_FAIL", 1.0, "DMARC fails")
NO_AUTH = NamedCheck("NO_AUTH", 3.0, "neither SPF nor DKIM passes")
UNALIGNED = NamedCheck("UNALIGNED", 1.0, "SPF or DKIM passes, but not for the From domain")
SPF_FAIL = NamedCheck("SPF_FAIL", 1.0, "the sender's SPF record excludes the client")
DNS_LISTED = NamedCheck("DNS_LISTED", 3.0, "a DNS block list has the client or a link domain")
INVALID_FROM = NamedCheck("INVALID_FROM", 3.0, "the From address has no valid domain")
FOREIGN_LINKS = NamedCheck("FOREIGN_LINKS", 1.0, "no link leads to the sender's domain")
HTML_ONLY = NamedCheck("HTML_ONLY", 1.0, "HTML without a plain text alternative")
FOREIGN_REPLY_TO = NamedCheck("FOREIGN_REPLY_TO", 1.0, "replies go to another domain")
IP_LINK = NamedCheck("IP_LINK", 2.0, "a link leads to an IP address")
NO_TEXT = NamedCheck("NO_TEXT", 1.0, "HTML with links and almost no text")
HIGH_PRIORITY = NamedCheck("HIGH_PRIORITY", 1.0, "marked as high priority")
DISGUISED_LETTERS = NamedCheck(
    "DISGUISED_LETTERS", 2.0, "look-alike letters in the subject or the name"
)

_DOMAIN = re.compile(r"@([\w.-]{1,253})")
_VALID_HOST = re.compile(r"[\w.-]++")
_RESERVED_SUFFIXES = (".example", ".test")


def run_sender_checks(message: ParsedMessage, sender: Sender) -> list[NamedCheck]:
    """Return the checks that fail. Local mail, and mail without check results, fails none."""
    results = sender.results
    if results is None or (results.spf is None and results.dmarc.outcome not in ("pass", "fail")):
        return []
    return [*_check_authentication(message, sender, results), *_check_form(message, sender)]


def violates_dmarc_policy(results: CheckResults) -> bool:
    dmarc = results.dmarc
    is_enforced = dmarc.policy in ("reject", "quarantine") and not dmarc.is_testing
    return dmarc.outcome == "fail" and is_enforced


def _check_authentication(
    message: ParsedMessage, sender: Sender, results: CheckResults
) -> Iterator[NamedCheck]:
    if any(listing.action == "block" for listing in results.listings):
        yield DNS_LISTED
    host = message.sender_address.rpartition("@")[2]
    if authenticate_domain(results, host) is not Authentication.FAILED:
        return
    outcomes = {result.outcome for result in (results.spf, *results.dkim) if result}
    if "pass" in outcomes and sender.source.is_discussion_list:
        # A list breaks its authors' signatures, and sends under its own name. A scan still adds
        # DMARC_POLICY unless the site knows the list: see `filtering/impersonation.py`.
        return
    if results.dmarc.outcome == "fail":
        yield DMARC_POLICY if violates_dmarc_policy(results) else DMARC_FAIL
    if "pass" in outcomes:
        yield UNALIGNED
    elif "temperror" not in outcomes:
        yield NO_AUTH
    if results.spf and results.spf.outcome in ("fail", "softfail"):
        yield SPF_FAIL


def _check_form(message: ParsedMessage, sender: Sender) -> Iterator[NamedCheck]:
    headers, domain = message.headers, sender.domain
    is_resolvable = has_public_suffix(domain) or domain.endswith(_RESERVED_SUFFIXES)
    content_type = headers.get("content-type", [""])[0].lower()
    # A bounce often comes from a host's internal name.
    if not (is_resolvable and _VALID_HOST.fullmatch(domain)) and "/report" not in content_type:
        yield INVALID_FROM
    if message.has_disguised_header:
        yield DISGUISED_LETTERS
    priority = headers.get("x-priority") or headers.get("importance")
    if priority and priority[0].strip().lower().startswith(("1", "high")):
        yield HIGH_PRIORITY
    # Lists set Reply-To, and people link to other sites in plain text.
    if sender.source.is_discussion_list:
        return
    reply_to = _DOMAIN.search(headers.get("reply-to", [""])[0])
    if reply_to and get_organizational_domain(reply_to[1]) != domain:
        yield FOREIGN_REPLY_TO
    if not message.markup:
        return
    if "multipart/" not in content_type:
        yield HTML_ONLY
    if sender.link_domains:
        if domain not in sender.link_domains:
            yield FOREIGN_LINKS
        if any(link[-1:].isdigit() or link[:1] == "[" for link in sender.link_domains):
            yield IP_LINK
        if len(message.text) < MAX_IMAGE_MAIL_CHARACTERS:
            yield NO_TEXT
