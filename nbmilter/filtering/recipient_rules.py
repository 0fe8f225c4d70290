"""The last step of a scan: stored allow and deny entries, and personal verdicts. No I/O."""

from collections.abc import Sequence

from msgspec.structs import replace

from nbmilter.classifier.analysis import Analysis
from nbmilter.classifier.history import Reputation
from nbmilter.classifier.model import SPAM_SCORE
from nbmilter.filtering.access_lists import DNS_FAILURE_RESTRICTION, match_access_lists
from nbmilter.filtering.personal_verdicts import CorrectionMatcher
from nbmilter.filtering.scan_result import RecipientVerdict, Rule, ScanResult
from nbmilter.filtering.stored_lists import SITE_SCOPE, StoredMatch, get_specificity
from nbmilter.filtering.thresholds import find_reached_level
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
lazy from nbmilter.filtering.scanner import Scanner


def apply_recipient_rules(
    scanner: Scanner,
    envelope: Envelope | None,
    recipients: Sequence[EnvelopeAddress],
    result: ScanResult,
    analysis: Analysis,
) -> ScanResult:
    snapshot = scanner.snapshot
    if result.is_blocked_by_rule:
        return result
    if snapshot.lists.entries_by_scope or snapshot.personal_verdicts.corrections_by_mailbox:
        return _RecipientRules(scanner, envelope, result, analysis).build_result(recipients)
    return result


class _RecipientRules:
    def __init__(
        self, scanner: Scanner, envelope: Envelope | None, result: ScanResult, analysis: Analysis
    ) -> None:
        self._scanner = scanner
        self._envelope = envelope
        self._result = result
        self._analysis = analysis
        self._lists = scanner.snapshot.lists
        self._patterns: list[tuple[str, str]] | None = None
        self._matches_by_scope: dict[str, StoredMatch | None] = {}
        # The allow entries whose sender a DNS failure left unauthenticated.
        self._unverified_by_scope: dict[str, list[StoredMatch]] = {}
        self._matcher: CorrectionMatcher | None = None

    def build_result(self, recipients: Sequence[EnvelopeAddress]) -> ScanResult:
        result = self._result
        if (match := self._find_entry(SITE_SCOPE)) and self._outranks_settings(match):
            result = result.apply_verdict(self._build_verdict(match, SITE_SCOPE))
            result = self._result = replace(result, recipient_verdicts=frozendict())
        elif any(map(self._outranks_settings, self._unverified_by_scope.get(SITE_SCOPE, ()))):
            result = self._result = replace(result, quarantine_restriction=DNS_FAILURE_RESTRICTION)
        verdicts = {
            recipient: verdict
            for recipient in recipients
            if (verdict := self._decide_recipient(recipient))
        }
        if not verdicts:
            return result
        return replace(result, recipient_verdicts={**result.recipient_verdicts, **verdicts})

    def _decide_recipient(self, recipient: EnvelopeAddress) -> RecipientVerdict | None:
        snapshot, address = self._scanner.snapshot, recipient.address.lower()
        mailbox = snapshot.aliases.resolve_mailbox(address)
        domain_verdict, domains = None, (address.rpartition("@")[2], mailbox.rpartition("@")[2])
        for scope in filter(None, domains):
            if match := self._find_entry(scope):
                domain_verdict = self._build_verdict(match, scope)
                break
        # A recipient's own allow entry makes no exception to an administrator's deny entry.
        is_denied = (domain_verdict or self._result).rule is Rule.DENIED
        # An entry has the scope `address` if that became an alias after the entry was added.
        for scope in filter(None, (mailbox, address)):
            if (match := self._find_entry(scope)) and not (is_denied and match.is_by_recipient):
                return self._build_verdict(match, scope)
        if self._unverified_by_scope and any(
            not (is_denied and match.is_by_recipient)
            for scope in filter(None, (mailbox, address, *domains))
            for match in self._unverified_by_scope.get(scope, ())
        ):
            result = self._result.get_recipient_result(recipient).apply_verdict(domain_verdict)
            domain_verdict = replace(result.verdict, quarantine_restriction=DNS_FAILURE_RESTRICTION)
        if corrections := snapshot.personal_verdicts.corrections_by_mailbox.get(mailbox):
            result = self._result.get_recipient_result(recipient).apply_verdict(domain_verdict)
            return self._find_personal_verdict(address, corrections, result) or domain_verdict
        return domain_verdict

    def _build_verdict(self, match: StoredMatch, scope: str) -> RecipientVerdict:
        description = f"entry {match.pattern}{f' for {scope}' if scope else ''}"
        if match.is_allowed:
            return RecipientVerdict(0.0, Rule.ALLOWED, f"allow {description}")
        ranks = map(_rank_match, self._unverified_by_scope.get(scope, ()))
        has_exception = any(rank > _rank_match(match) for rank in ranks)
        restriction = DNS_FAILURE_RESTRICTION if has_exception else ""
        return RecipientVerdict(10.0, Rule.DENIED, f"deny {description}", restriction)

    def _find_entry(self, scope: str) -> StoredMatch | None:
        """Return the most specific entry of `scope` that applies. A deny entry wins a tie."""
        if scope not in self._lists.entries_by_scope:
            return None
        if scope not in self._matches_by_scope:
            message, envelope = self._result.message, self._envelope
            results = self._analysis.sender.results
            if self._patterns is None:
                senders = {message.sender_address.lower()}
                clients = {results.client_address} if results else set()
                if envelope:
                    senders.add(envelope.sender.address.lower())
                    clients.add(envelope.client.address)
                self._patterns = self._lists.list_patterns(senders, clients)
            matches = []
            for match in self._lists.iter_matches(scope, self._patterns):
                domain = match.required_domain
                if not domain or (results and results.is_authenticated(domain)):
                    matches.append(match)
                elif results and results.has_dns_failure_for(domain):
                    self._unverified_by_scope.setdefault(scope, []).append(match)
            self._matches_by_scope[scope] = max(matches, key=_rank_match) if matches else None
        return self._matches_by_scope[scope]

    def _outranks_settings(self, match: StoredMatch) -> bool:
        entry = match_access_lists(
            self._scanner.settings, self._envelope, self._result.message
        ).entry
        if entry is None:
            return True
        is_allowed = self._result.rule is not Rule.DENIED
        settings_match = StoredMatch(str(entry.sender or entry.network), is_allowed, "")
        return _rank_match(match) > _rank_match(settings_match)

    def _find_personal_verdict(
        self, address: str, corrections: bytes, result: ScanResult
    ) -> RecipientVerdict | None:
        """Return None unless a correction changes what the recipient would get under `result`."""
        if result.rule is Rule.DENIED or result.rule is Rule.GTUBE:
            return None
        if self._matcher is None:
            reputation = self._scanner.model.evidence.history.get_reputation(self._analysis.source)
            self._matcher = CorrectionMatcher(
                result.message,
                self._analysis,
                self._result.score,
                has_good_history=reputation is Reputation.GOOD,
            )
        if (match := self._matcher.find_match(corrections)) is None:
            return None
        thresholds = self._scanner.get_thresholds(address)
        subject = "this sender's mail" if match.is_same_sender else "a near-duplicate"
        reason = f"the recipient marked {subject} as {'spam' if match.is_spam else 'not spam'}"
        if not match.is_spam:
            is_changed = find_reached_level(result.score, thresholds).name
            return RecipientVerdict(0.0, Rule.PERSONAL, reason) if is_changed else None
        score = max(SPAM_SCORE, thresholds.spam or SPAM_SCORE)
        if result.score >= score:
            return None
        return RecipientVerdict(score, Rule.PERSONAL, reason, "a personal verdict only flags")


def _rank_match(match: StoredMatch) -> tuple[tuple[int, int], bool]:
    return get_specificity(match.pattern), not match.is_allowed
