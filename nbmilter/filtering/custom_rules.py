"""Matches the administrator's rules, and converts the matches to adjustments. No I/O."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from nbmilter.classifier.evidence import Adjustment, apply_adjustments
from nbmilter.classifier.sender import FLAG_POINTS, NamedCheck
from nbmilter.config.policy import list_sender_keys
from nbmilter.config.root import Settings
from nbmilter.config.rules import CustomRule
from nbmilter.config.senders import normalize_sender
from nbmilter.mail.attachments.extraction import merge_attachment_content
from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.envelope import Envelope
from nbmilter.mail.links import parse_link_host
from nbmilter.mail.parser import ParsedMessage

MAX_SCORE = 10.0
_ACTION_PRECEDENCE = ("reject", "quarantine", "deliver", "flag")


class RuleMatcher:
    """The properties of one message that rules test. Each is computed on first use."""

    def __init__(
        self,
        envelope: Envelope | None,
        message: ParsedMessage,
        results: CheckResults | None,
        checks: Sequence[NamedCheck],
    ) -> None:
        self._envelope = envelope
        self._message = merge_attachment_content(message)
        self._results = results
        self._checks = checks
        # Set by `find_matches` if only a DNS failure kept a rule from lowering the score.
        self.has_dns_failure = False

    def find_matches(self, rules: Iterable[CustomRule]) -> list[CustomRule]:
        return [
            rule
            for rule in rules
            if (not rule.header or self._matches_header(rule))
            and (not rule.link_domain or not self._link_domains.isdisjoint(rule.link_domain))
            and (not rule.check or not self._check_names.isdisjoint(rule.check))
            and (not rule.attachment or self._matches_attachment(rule))
            and (not rule.sender or self._matches_sender(rule))
        ]

    def _matches_header(self, rule: CustomRule) -> bool:
        return any(
            rule.pattern is None or rule.pattern.has_match(value.strip())
            for value in self._message.headers.get(rule.header or "", ())
        )

    def _matches_sender(self, rule: CustomRule) -> bool:
        patterns, results = set(map(normalize_sender, rule.sender or ())), self._results
        domains = [domain for domain, keys in self._senders if keys & patterns]
        if not rule.needs_authentication:
            return bool(domains)
        if results and any(map(results.is_authenticated, domains)):
            return True
        self.has_dns_failure |= bool(results and any(map(results.has_dns_failure_for, domains)))
        return False

    def _matches_attachment(self, rule: CustomRule) -> bool:
        # Windows ignores trailing dots and spaces in a file name.
        return any(
            pattern.has_match(attachment.name.rstrip(". "))
            for attachment in self._message.attachments
            for pattern in rule.attachment or ()
        )

    @cached_property
    def _senders(self) -> list[tuple[str, set[str]]]:
        """The domain and the lookup keys of the From address and of the envelope sender."""
        envelope_sender = self._envelope.sender.address if self._envelope else ""
        addresses = {self._message.sender_address.lower(), envelope_sender.lower()}
        return [
            (address.rpartition("@")[2], set(list_sender_keys(address)))
            for address in map(normalize_sender, addresses)
        ]

    @cached_property
    def _link_domains(self) -> set[str]:
        """The host of each link, and its parent domains."""
        hosts = {parse_link_host(target) for target, _ in self._message.links} - {""}
        return {key for host in hosts for key in list_sender_keys(f"@{host}")}

    @cached_property
    def _check_names(self) -> set[str]:
        names = {check.name for check in self._checks}
        if results := self._results:
            names.add(f"dmarc={results.dmarc.outcome}")
            names.update([f"dkim={each.outcome}" for each in results.dkim] or ["dkim=none"])
            if results.spf:
                names.add(f"spf={results.spf.outcome}")
        return names


def select_action_rule(matches: Iterable[CustomRule]) -> CustomRule | None:
    """Return the match whose action has precedence, or None if no match has an action."""
    return min(
        (rule for rule in matches if rule.action),
        key=lambda rule: _ACTION_PRECEDENCE.index(rule.action or ""),
        default=None,
    )


def iter_rule_adjustments(
    settings: Settings, matches: Sequence[CustomRule], score: float
) -> Iterator[Adjustment]:
    """Yield the adjustments that `matches` make to `score`. The sum stays within 0 to 10."""
    adjustments = [
        Adjustment(str(rule.name), float(rule.score), "a rule in the settings")
        for rule in matches
        if rule.score
    ]
    yield from adjustments
    score = apply_adjustments(score, adjustments)
    if rule := select_action_rule(matches):
        scores = {"deliver": 0.0, "flag": settings.thresholds.spam or FLAG_POINTS}
        points = round(scores.get(rule.action or "", MAX_SCORE) - score, 1)
        yield Adjustment(str(rule.name), points, f"a rule with the action {rule.action}")
    elif points := round(min(max(score, 0.0), MAX_SCORE) - score, 1):
        yield Adjustment("SCORE_LIMIT", points, "scores are from 0 to 10")
