"""The scan step: scores a message by a list entry, by GTUBE or by the model. No side effects."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from nbmilter.classifier.analysis import Analysis, analyze_message
from nbmilter.classifier.model import Model
from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL
from nbmilter.classifier.strongest_features import pack_strongest_features
from nbmilter.config.policy import AllowEntry, Thresholds
from nbmilter.config.root import Settings
from nbmilter.filtering.access_lists import DNS_FAILURE_RESTRICTION, match_access_lists
from nbmilter.filtering.correspondent_verdicts import apply_correspondents
from nbmilter.filtering.custom_rules import RuleMatcher
from nbmilter.filtering.digest_exemption import exempt_digest
from nbmilter.filtering.directions import Direction, Directions
from nbmilter.filtering.forwarded_digests import (
    has_digest_signature,
)
from nbmilter.filtering.impersonation import ImpersonationChecks
from nbmilter.filtering.recipient_rules import apply_recipient_rules
from nbmilter.filtering.rule_verdicts import apply_custom_rules
from nbmilter.filtering.scan_result import (
    MODEL_RULES,
    OUTGOING_REASON,
    Rule,
    ScanResult,
)
from nbmilter.filtering.site_profile import SiteProfile, build_configured_profile
from nbmilter.filtering.snapshot import EMPTY_SNAPSHOT, Snapshot
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.mail.signed_results import may_have_signed_results, restore_results
from nbmilter.mail.spool import Content
lazy from nbmilter.classifier.explanation import Explanation, explain_log_odds

_BATCH_SIZE = 50


class ScanExplanation(NamedTuple):
    """The model's view of a message, even if another rule gave the score."""

    model_score: float | None  # None if the model is not ready.
    model_explanation: Explanation


class Scanner(Struct, frozen=True):
    """The settings, the model and the stored state at one time. Use one instance per message."""

    settings: Settings
    model: Model
    snapshot: Snapshot = EMPTY_SNAPSHOT

    @property
    def may_quarantine(self) -> bool:
        """Whether the model has enough ham samples for its score to quarantine or reject mail."""
        min_ham_count = self.settings.quarantine.min_ham_lessons
        return self.model.is_ready and self.model.ham_count >= min_ham_count

    @property
    def mode(self) -> str:
        return self.settings.mode

    def get_thresholds(self, recipient: str) -> Thresholds:
        """Return the thresholds of `recipient`, with the preferences of its mailbox."""
        settings, tag_only_mailboxes = self.settings, self.snapshot.lists.tag_only_mailboxes
        if not settings.recipients and not tag_only_mailboxes:
            return settings.get_thresholds(recipient)
        mailbox = self.snapshot.aliases.resolve_mailbox(recipient.lower())
        thresholds = settings.get_thresholds(recipient, mailbox)
        if mailbox in tag_only_mailboxes:
            return replace(thresholds, quarantine=None, reject=None)
        return thresholds

    def is_scored(self, envelope: Envelope, directions: Directions) -> bool:
        is_exempt_user = envelope.client.login and not self.settings.filter_own_users
        return not (is_exempt_user or _is_outgoing(envelope, directions))

    def scan(
        self,
        envelope: Envelope | None,
        content: Content,
        *,
        message: ParsedMessage | None = None,
        recipients: Sequence[EnvelopeAddress] = (),
        directions: Directions = frozendict(),
        site: SiteProfile | None = None,
    ) -> ScanResult:
        """Score `content`. `envelope` is None for a message from a file, which has `recipients`.

        Inputs that need I/O, such as `directions`, are resolved by the caller. `message` is
        the parsed `content`, if the caller has it. Unloaded attachment content blocks the call.
        Without `site`, the site's domains and networks are only those in the settings.
        """
        if message is None:
            message = (
                self._parse_stored_message(content) if envelope is None else parse_message(content)
            )
        if envelope:
            message.check_results = envelope.check_results
            if _is_outgoing(envelope, directions):
                return ScanResult(message, 0.0, Rule.OUTGOING, OUTGOING_REASON, 0.0, directions)
            if not self.is_scored(envelope, directions):
                return ScanResult(message, 0.0, Rule.OWN_USER, "not scored: the sender logged in")
        analysis = analyze_message(message, self.settings.trusted_verifier)
        result = self._score_message(envelope, message, analysis, directions, site)
        recipients = envelope.recipients if envelope else recipients
        return apply_recipient_rules(self, envelope, recipients, result, analysis)

    def scan_all[Key](
        self, contents: Iterable[tuple[Key, Content]]
    ) -> Iterator[tuple[Key, ScanResult]]:
        """Yield each key with the result of `scan(None, content)`.

        Each step runs over a batch of messages, which keeps its code in the CPU caches.
        """
        verifier = self.settings.trusted_verifier
        messages = ((key, self._parse_stored_message(content)) for key, content in contents)
        for batch in batched(messages, _BATCH_SIZE, strict=False):
            analyses = [analyze_message(message, verifier) for _, message in batch]
            yield from [
                (key, self._score_message(None, message, analysis, frozendict(), None))
                for (key, message), analysis in zip(batch, analyses, strict=True)
            ]

    def explain(self, scan_result: ScanResult) -> ScanExplanation:
        model, message = self.model, scan_result.message
        explanation = explain_log_odds(model, message)
        model_score = model.metadata.calibration.compute_score(explanation.log_odds)
        return ScanExplanation(model_score if model.is_ready else None, explanation)

    def _score_message(
        self,
        envelope: Envelope | None,
        message: ParsedMessage,
        analysis: Analysis,
        directions: Directions,
        site: SiteProfile | None,
    ) -> ScanResult:
        settings, snapshot = self.settings, self.snapshot
        site = site or build_configured_profile(settings.domains, settings.internal_networks)
        impersonation = ImpersonationChecks(
            settings, site, snapshot.correspondents, self.model, envelope, message, analysis.sender
        )
        site_checks = impersonation.run_checks()
        analysis = analysis.add_checks(site_checks)
        result = self._apply_rules(envelope, message, analysis, directions)
        if snapshot.digest_key.key and result.score and has_digest_signature(message):
            result = exempt_digest(snapshot, result, impersonation, site_checks)
        if envelope and snapshot.correspondents.key and result.rule in MODEL_RULES:
            result = apply_correspondents(
                snapshot.correspondents, envelope.recipients, result, analysis.sender.results
            )
        if settings.rules:
            matcher = RuleMatcher(envelope, message, analysis.sender.results, analysis.checks)
            result = apply_custom_rules(settings, self.model, result, matcher)
        return result

    def _parse_stored_message(self, content: Content) -> ParsedMessage:
        message = parse_message(content)
        if may_have_signed_results(message):
            restore_results(message, self.snapshot.results_key.value)
        return message

    def _apply_rules(
        self,
        envelope: Envelope | None,
        message: ParsedMessage,
        analysis: Analysis,
        directions: Directions,
    ) -> ScanResult:
        features = analysis.features
        weights = self.model.vocabulary.get_weights(features)
        log_odds, score, adjustments = self.model.score_features(features, analysis.source, weights)
        rule, reason, restriction = Rule.BAYES, "", ""
        list_match = match_access_lists(self.settings, envelope, message)
        if entry := list_match.entry:
            pattern = entry.sender or entry.network
            if isinstance(entry, AllowEntry):
                score, rule, reason = 0.0, Rule.ALLOWED, f"allow entry {pattern}"
            else:
                score, rule, reason = 10.0, Rule.DENIED, f"deny entry {pattern}"
        elif message.has_gtube:
            score, rule, reason = 10.0, Rule.GTUBE, "the GTUBE test string"
        elif not self.model.is_ready and adjustments:
            rule, reason, restriction = Rule.CHECKS, "failed named checks", "no trained model"
        elif not self.model.is_ready:
            score, rule = 0.0, Rule.NOT_SCORED
            reason = f"not scored: needs {MIN_SAMPLES_PER_LABEL} ham and spam lessons"
        elif not self.may_quarantine:
            restriction = f"fewer than {self.settings.quarantine.min_ham_lessons} ham lessons"
        if list_match.has_dns_failure:
            restriction = DNS_FAILURE_RESTRICTION
        checks = tuple(analysis.checks)
        if rule not in (Rule.BAYES, Rule.CHECKS):
            checks, adjustments = (), ()
        return ScanResult(
            message,
            score,
            rule,
            reason,
            log_odds,
            directions,
            restriction,
            checks,
            adjustments,
            allow_note=list_match.note,
            strongest_features=pack_strongest_features(features, weights) if envelope else b"",
            feature_count=len(features),
        )


def _is_outgoing(envelope: Envelope, directions: Directions) -> bool:
    return bool(directions) and all(
        directions.get(recipient) is Direction.OUTGOING for recipient in envelope.recipients
    )
