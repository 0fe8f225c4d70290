"""The result of a scan, and each recipient's view of it."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import asdict, replace

from nbmilter.classifier.evidence import Adjustment
from nbmilter.classifier.sender import NamedCheck
from nbmilter.config.policy import Thresholds
from nbmilter.filtering.directions import Directions
from nbmilter.filtering.thresholds import LEVELS_BY_ACTION, ThresholdLevel, find_reached_level
from nbmilter.mail.envelope import EnvelopeAddress
from nbmilter.mail.parser import ParsedMessage

OUTGOING_REASON = "not scored: outgoing mail"
BLOCKING_ACTIONS = ("quarantine", "reject")


class Rule(StrEnum):
    """The source of a score, in order of precedence. X-Spam-Status shows it in `tests=`."""

    RELEASED = "RELEASED"
    OWN_USER = "OWN_USER"
    OUTGOING = "OUTGOING"
    RULE = "RULE"  # A rule in the settings sets the action, or scores without a model.
    ALLOWED = "ALLOWED"
    DENIED = "DENIED"
    GTUBE = "GTUBE"
    PERSONAL = "PERSONAL"  # The recipient corrected such mail.
    REPLY = "REPLY"
    CORRESPONDENT = "CORRESPONDENT"
    CHECKS = "CHECKS"  # Named checks flag the message, and the model is not ready.
    NOT_SCORED = "NOT_SCORED"
    BAYES = "BAYES"


MODEL_RULES = frozenset({Rule.BAYES, Rule.CHECKS, Rule.NOT_SCORED})
UNSCORED_RULES = frozenset({Rule.OWN_USER, Rule.OUTGOING, Rule.NOT_SCORED})


class RecipientVerdict(Struct, frozen=True):
    """Replaces the fields of the same names in a ScanResult, for one recipient."""

    score: float
    rule: Rule
    reason: str = ""
    quarantine_restriction: str = ""
    checks: tuple[NamedCheck, ...] = ()
    adjustments: tuple[Adjustment, ...] = ()


class ScanResult(Struct, frozen=True):
    """Everything about a message that the decision and the journal depend on."""

    message: ParsedMessage
    score: float
    rule: Rule
    reason: str = ""  # Empty for Rule.BAYES.
    log_odds: float = 0.0  # The model's output, even if another rule gave the score.
    directions: Directions = frozendict()
    quarantine_restriction: str = ""  # Why this score may flag, but not quarantine or reject.
    checks: tuple[NamedCheck, ...] = ()  # The named checks that fail.
    # The model's score (0.0 if it is not ready) and these add up to `score`.
    adjustments: tuple[Adjustment, ...] = ()
    # Only the recipients whose verdict differs from the fields above.
    recipient_verdicts: Mapping[EnvelopeAddress, RecipientVerdict] = frozendict()
    allow_note: str = ""  # Names an allow entry that matches, but lacks authentication.
    action: str | None = None  # Set by a rule. It replaces the thresholds while `rule` is RULE.
    strongest_features: bytes = b""  # For the journal. Empty for a message without an envelope.
    feature_count: int = 0

    @property
    def is_blocked_by_rule(self) -> bool:
        """Whether a rule sets an action that no recipient's own verdict may replace."""
        return self.action in BLOCKING_ACTIONS

    def find_level(self, thresholds: Thresholds) -> ThresholdLevel:
        if self.action and self.rule is Rule.RULE:
            return LEVELS_BY_ACTION[self.action]
        return find_reached_level(self.score, thresholds)

    def apply_verdict(self, verdict: RecipientVerdict | None) -> ScanResult:
        """Return the result as it is for a recipient who has `verdict`."""
        return replace(self, **asdict(verdict)) if verdict else self

    @property
    def verdict(self) -> RecipientVerdict:
        names = RecipientVerdict.__struct_fields__
        return RecipientVerdict(**{name: getattr(self, name) for name in names})

    def get_recipient_result(self, recipient: EnvelopeAddress) -> ScanResult:
        return self.apply_verdict(self.recipient_verdicts.get(recipient))

    @property
    def tests(self) -> tuple[str, ...]:
        """The names for `tests=`: the rule, the failed checks and the adjustments."""
        names = [str(self.rule), *[name for name, _, _ in self.checks + self.adjustments]]
        return tuple(dict.fromkeys(names))
