"""The output schema of every `--json` option.

The JSON keys are a public interface. Where an attribute has another name than its key,
`field(name=...)` maps it. Timestamps are seconds since the Unix epoch.
"""

from types import SimpleNamespace
from typing import Literal, Self

from msgspec import UNSET, Struct, UnsetType, convert, field

from nbmilter.enums import Action, ApiScope, Classification, Label, LabelEventState


class Output(Struct):
    @classmethod
    def from_object(cls, source: object) -> Self:
        """Copy the attributes of `source` that this schema declares, recursively."""
        if isinstance(source, tuple):  # msgspec would read a NamedTuple as an array.
            source = SimpleNamespace(
                {name: getattr(source, name) for name in cls.__struct_fields__}
            )
        return convert(source, cls, from_attributes=True)


class ScoreOutput(Output):
    """The scan result of one message, from `score`."""

    name: str
    log_odds: float
    score: float
    verdict: Classification
    rule: str


class FeatureContributionOutput(Output):
    """One feature's term of the log odds. A positive weight indicates spam."""

    text: str
    kind: str
    weight: float


class NamedPointsOutput(Output):
    """A failed named check, or an adjustment of the score."""

    name: str
    points: float
    description: str


class ExplanationOutput(ScoreOutput):
    """A scan result from `explain`. The contributions and the bias sum to the log odds."""

    reason: str
    contributions: list[FeatureContributionOutput] = field(name="clues")
    bias: float
    model_score: float | None  # With `adjustments`, it sums to `score` under the rule BAYES.
    adjustments: list[NamedPointsOutput]
    checks: list[NamedPointsOutput]


class VocabularyEntryOutput(Output):
    """A feature from `vocabulary`. The weight is null if the model does not have the feature."""

    weight: float | None
    kind: str
    text: str


class QuarantinedMessageOutput(Output):
    """A message from `quarantine list`, with the recipients for whom it is still quarantined."""

    id: str
    quarantined_at: float = field(name="held_at")
    listener: str = field(name="door")
    score: float
    reason: str
    sender: str
    author: str
    subject: str
    message_id: str
    size: int
    recipients: list[str]


class DigestOutput(Output):
    """The result of sending one recipient's digest, from `digest`."""

    recipient: str
    message_count: int = field(name="messages")
    error: str | None


class SignInLinkOutput(Output):
    """A sign-in link for the web console, from `console`."""

    url: str
    expires_at: int


class LabelEventOutput(Output):
    """One submission of a label for a message, from `lessons list` and `trace`."""

    id: int
    time: float
    fingerprint: str = field(name="identity")
    label: Label
    submitter: str = field(name="teacher")
    source: str
    state: LabelEventState
    reason: str
    subject: str
    message_id: str
    is_correction: bool
    is_sent: bool
    is_subject_to_validation: bool = field(name="is_guarded")
    score_before: float | None
    score_after: float | None


class LabelEventUpdateOutput(Output, kw_only=True):
    """The result of `lessons undo`, `accept` or `forget`. Each sets only its own count."""

    undone: int | UnsetType = UNSET
    accepted: int | UnsetType = UNSET
    forgotten: int | UnsetType = UNSET
    sample_counts: dict[str, int] = field(name="lessons")


class ScoreChangeOutput(Output):
    """A corrected message's scores. A score is null if the model was not ready."""

    name: str
    label: Label
    score_before: float | None
    score_after: float | None


class TrainOutput(Output):
    """The result of `train`, with a count for each label and submission outcome."""

    outcome_counts: dict[str, dict[str, int]] = field(name="taught")
    skipped_count: int = field(name="skipped")
    failed_count: int = field(name="failed")
    score_changes: list[ScoreChangeOutput] = field(name="receipts")
    is_ready: bool = field(name="ready")
    sample_counts: dict[str, int] = field(name="lessons")


class MailFolderOutput(Output):
    """A Maildir or mbox, with the number of its messages that are usable for training."""

    path: str
    owner: str
    role: str
    message_count: int = field(name="messages")


class InitDryRunOutput(Output):
    """The result of `init --dry-run`."""

    folders: list[MailFolderOutput]


class InitOutput(InitDryRunOutput):
    """The result of `init`, with a count for each submission outcome."""

    outcome_counts: dict[str, int] = field(name="taught")
    is_ready: bool = field(name="ready")
    sample_counts: dict[str, int] = field(name="lessons")


class ErrorCountsOutput(Output):
    """The number of messages of each label, and of the errors on them."""

    ham: int
    false_positives: int
    spam: int
    false_negatives: int


class ModelQualityOutput(Output):
    """Error rates from cross-validation on the training samples."""

    one_minus_auc: float
    false_positive_rate: float = field(name="ham_flagged")
    false_negative_rate: float = field(name="spam_missed")
    known_senders: ErrorCountsOutput
    new_senders: ErrorCountsOutput


class WaitingBatchOutput(Output):
    """Label events that failed batch validation, and wait for an administrator's approval."""

    submitter: str = field(name="teacher")
    label: Label
    sample_count: int = field(name="lessons")
    first_time: float
    last_time: float
    reason: str


class StatusOutput(Output):
    """The state of the model and the training samples, from `status`."""

    is_ready: bool = field(name="ready")
    can_quarantine: bool = field(name="can_hold")
    sample_counts: dict[str, int] = field(name="lessons")
    missing_sample_counts: dict[str, int] = field(name="lacks")
    model_kind: str
    vocabulary_size: int
    fitted_at: float | None
    is_up_to_date: bool
    last_submitted_at: float | None = field(name="last_taught_at")
    corrections_last_7_days: int
    quality: ModelQualityOutput | None
    missing_ham_kinds: list[str]
    waiting_batches: list[WaitingBatchOutput] = field(name="waiting")
    rejected_file_count: int = field(name="set_aside")
    headline: str
    details: list[str]
    warnings: list[str]


class RateOutput(Output):
    """A fraction, with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


class ThresholdErrorsOutput(Output):
    """The classification errors at one threshold."""

    threshold: float
    false_positive_count: int = field(name="ham_flagged")
    false_positive_rate: RateOutput = field(name="ham_rate")
    false_negative_count: int = field(name="spam_missed")
    false_negative_rate: RateOutput = field(name="spam_rate")


class MisclassificationOutput(Output):
    """A message whose score contradicts its label."""

    label: Label
    score: float
    name: str
    subject: str


class EvaluationOutput(Output):
    """The accuracy of a replay, from `evaluate`."""

    ham_count: int = field(name="ham")
    spam_count: int = field(name="spam")
    one_minus_auc: RateOutput
    thresholds: list[ThresholdErrorsOutput]
    misclassifications: list[MisclassificationOutput] = field(name="mistakes")
    notes: list[str]
    known_senders: ErrorCountsOutput
    new_senders: ErrorCountsOutput


class JournalEntryOutput(Output):
    """One action on a message. The score is null if the message was not scored."""

    time: float
    action: Action
    reason: str
    score: float | None
    queue_id: str
    message_id: str
    client: str
    sender: str
    recipients: str
    subject: str
    quarantine_id: str
    verdict: Literal["ham", "unsure", "spam", ""]
    other_verdict: Literal["ham", "spam", ""]
    from_address: str
    from_name: str


class QuarantineReferenceOutput(Output):
    """A quarantine ID, with the recipients for whom the message is still quarantined."""

    id: str
    recipients: list[str]


class MessageTraceOutput(Output):
    """The history of one message, from `trace`."""

    message_id: str
    sender: str
    subject: str
    entries: list[JournalEntryOutput] = field(name="events")
    quarantined_messages: list[QuarantineReferenceOutput] = field(name="held")
    label_events: list[LabelEventOutput] = field(name="lessons")
    # The sender checks, as in an Authentication-Results header. Empty if none were made.
    authentication_results: str = ""
    journal_ids: list[int] = []  # In the order of `events`.
    journal_ids_with_copy: list[int] = []


class ComparisonOutput(Output):
    """Message counts by the verdicts of shadow mode and of the other filter, from `compare`."""

    since: float
    both_ham: int
    both_spam: int
    only_nbmilter_spam: int
    only_other_spam: int
    disagreements: list[JournalEntryOutput]


class FindingOutput(Output):
    """The result of one check, from `doctor`."""

    level: str
    topic: str
    text: str
    fix: str


class ListEntryOutput(Output):
    """A stored entry, from `allow list` and `deny list`. An empty recipient means the site."""

    list_name: str = field(name="list")
    pattern: str = field(name="entry")
    scope: str = field(name="recipient")
    is_unauthenticated: bool = field(name="unauthenticated")
    created_by: str
    created_at: float


class PreferencesOutput(Output):
    """A mailbox's stored preferences, from `preferences`."""

    mailbox: str
    is_tag_only: bool = field(name="tag_only")
    digest_frequency: str


class ApiKeyOutput(Output):
    """A key from `api-key list`. Without domains, it is for the whole site."""

    name: str
    scopes: list[ApiScope]
    domains: list[str]
    created_by: str
    created_at: float


class NewApiKeyOutput(ApiKeyOutput):
    """A key with its secret, from `api-key create`."""

    key: str
