"""The training operations of the CLI, the console and the feedback sources, with authorization."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Unpack

from nbmilter.auth.principal import Principal
from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.root import Settings
from nbmilter.errors import InvalidInputError, NotFoundError, PermissionDeniedError
from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.signed_results import restore_results
from nbmilter.mail.spool import Content
from nbmilter.storage import Store
from nbmilter.storage.journal.lookup import (
    JournalMessage,
    build_missing_entry_error,
    load_journal_message,
)
from nbmilter.storage.results_key import read_results_key
from nbmilter.storage.training.label_events import (
    Label,
    LabelEvent,
    LabelEventFilter,
    SubmitterScope,
)
from nbmilter.storage.training.personal_samples import submit_personal_sample
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.storage.training.samples import WaitingBatch
from nbmilter.storage.training.submission import VALIDATED_SOURCES, SubmissionOutcome
from nbmilter.training.sent_mail import record_sent_samples
from nbmilter.util.text import sanitize_text

# Lazy, so that listing events does not import numpy.
lazy from nbmilter.classifier.model import Model
lazy from nbmilter.training.artifacts import Artifact, find_stored_artifacts
lazy from nbmilter.training.status import TrainingStatus, get_training_status
lazy from nbmilter.training.trainer import load_model_or_empty, refit_model

# For the feedback sources, which determine each sample's submitter themselves.
FEEDBACK_PRINCIPAL = Principal.for_administrator("nbmilter")


class TrainingService:
    """Acts on behalf of `principal`. Every method blocks, and may raise StoreError.

    An administrator may do everything. Any other principal may submit, list and undo only under
    its own name or the addresses that it can access, and cannot bypass batch validation. Other
    submitters' events are invisible to it, and other operations raise PermissionDeniedError.
    """

    def __init__(self, settings: Settings, store: Store, principal: Principal) -> None:
        self._settings = settings
        self._store = store
        self._principal = principal
        self._scope = (
            None
            if principal.is_administrator
            else SubmitterScope(principal.name, principal.recipients, principal.domains)
        )

    def submit_samples(
        self, samples: Iterable[TrainingSample], *, source: str
    ) -> Counter[SubmissionOutcome]:
        """Store `samples`. A running daemon then refits the model."""
        if source not in VALIDATED_SOURCES:
            self._principal.require_administrator()
        if not self._principal.is_administrator:
            # All are checked first, so that a denied call stores nothing.
            samples = list(samples)
            for sample in samples:
                self._authorize_submitter(sample.submitter)
        else:
            samples = record_sent_samples(samples, self._settings.correspondents, self._store)
        if source in VALIDATED_SOURCES:
            samples = (self._assign_mailbox(sample, source) for sample in samples)
        return self._store.samples.submit_samples(samples, source=source)

    def submit_correction(
        self,
        content: Content,
        label: Label,
        *,
        source: str,
        check_results: CheckResults | None = None,
    ) -> SubmissionOutcome:
        """Store one correction under the principal's name."""
        sample = TrainingSample.from_content(
            content, label, self._principal.name, check_results=check_results
        )
        (outcome,) = self.submit_samples([sample], source=source)
        return outcome

    def load_journal_sample(
        self, entry_id: int, label: Label, submitter: str | None = None
    ) -> TrainingSample:
        """Return a correction from a journal entry's copy, by `submitter` or the principal.

        Raises NotFoundError if no copy is kept, with what to do instead. An entry for none of the
        principal's recipients gets the same error as one that does not exist.
        """
        message = load_journal_message(self._store, entry_id)
        if not self._can_access_journal_message(message):
            raise build_missing_entry_error(entry_id)
        if message.content is None or message.envelope is None:
            raise NotFoundError(message.describe_missing_copy(self._settings.journal))
        return TrainingSample.from_content(
            message.content,
            label,
            submitter or self._principal.name,
            check_results=message.envelope.check_results,
        )

    def submit_journal_entry(
        self, entry_id: int, label: Label, *, source: str
    ) -> SubmissionOutcome:
        """Store the correction from `load_journal_sample`, under the principal's name."""
        (outcome,) = self.submit_samples([self.load_journal_sample(entry_id, label)], source=source)
        return outcome

    def submit_personal_correction(
        self,
        content: Content,
        label: Label,
        recipients: Collection[str],
        *,
        check_results: CheckResults | None = None,
    ) -> None:
        """Give the accessible mailboxes of `recipients` a personal verdict. No model changes."""
        mailboxes = load_alias_resolver(self._settings).query_mailboxes(recipients).values()
        accessible = filter(self._principal.can_access_recipient, map(sanitize_text, mailboxes))
        sample = TrainingSample.from_content(
            content, label, self._principal.name, check_results=check_results
        )
        restore_results(sample.message, read_results_key(self._store.key_values))
        submit_personal_sample(
            self._store.database, sample, sorted(set(accessible)), self._settings.trusted_verifier
        )

    def list_events(
        self,
        *,
        before_id: int | None = None,
        limit: int = 50,
        **event_filter: Unpack[LabelEventFilter],
    ) -> list[LabelEvent]:
        """Return up to `limit` events, newest first. Pass the last id as the next `before_id`."""
        event_filter["scope"] = self._scope
        return self._store.samples.list_events(before_id=before_id, limit=limit, **event_filter)

    def list_waiting_batches(self) -> list[WaitingBatch]:
        return self._store.samples.list_waiting_batches(self._scope)

    def undo_events(self, **event_filter: Unpack[LabelEventFilter]) -> int:
        """Undo the matching events, which restores the labels they replaced. Return their count."""
        _require_condition(event_filter)
        event_filter["scope"] = self._scope
        return self._store.samples.undo_events(**event_filter)

    def accept_events(self, **event_filter: Unpack[LabelEventFilter]) -> int:
        """Activate the matching waiting events, or those in `states`. Return their count."""
        self._principal.require_administrator()
        _require_condition(event_filter)
        return self._store.samples.accept_events(**event_filter)

    def accept_batch(self, submitter: str, label: Label) -> int:
        """Override batch validation for a waiting batch, and return its event count."""
        return self.accept_events(submitter=submitter, label=label, states=["waiting"])

    def reject_batch(self, submitter: str, label: Label) -> int:
        """Undo a waiting batch, and return its event count."""
        return self.undo_events(submitter=submitter, label=label, states=["waiting"])

    def forget_samples(self, **event_filter: Unpack[LabelEventFilter]) -> int:
        """Delete the messages of the matching events, for all submitters. Return their count."""
        self._principal.require_administrator()
        _require_condition(event_filter)
        return self._store.samples.forget_samples(**event_filter)

    def count_samples(self) -> dict[Label, int]:
        self._principal.require_administrator()
        return self._store.samples.count_samples()

    def get_status(self) -> TrainingStatus:
        self._principal.require_administrator()
        return get_training_status(self._settings, self._store)

    def find_artifacts(self) -> list[Artifact]:
        self._principal.require_administrator()
        return find_stored_artifacts(self._store)

    def load_model(self) -> Model:
        """Return the current model, or an empty one if its file is missing or invalid."""
        self._principal.require_administrator()
        return load_model_or_empty(self._settings)

    def refit_model(self) -> None:
        """Bring the model file up to date, in the calling process."""
        self._principal.require_administrator()
        refit_model(self._settings, self._store)

    def _assign_mailbox(self, sample: TrainingSample, source: str) -> TrainingSample:
        """Make a recipient's correction a personal verdict too."""
        # The owner of a file in the drop directory acts for the site, as an API key does.
        if not sample.is_correction or (
            source in ("feedback", "api") and "@" not in sample.submitter
        ):
            return sample
        delivered_to = sample.message.headers.get("delivered-to", ())
        mailbox = load_alias_resolver(self._settings).resolve_user_name(
            sample.submitter, delivered_to
        )
        return sample._replace(mailbox=sanitize_text(mailbox))

    def _can_access_journal_message(self, message: JournalMessage) -> bool:
        if self._principal.is_administrator:
            return True
        if message.envelope:  # `entry.recipients` is ambiguous if a quoted local part has ", ".
            addresses = [recipient.address for recipient in message.envelope.recipients]
        else:
            addresses = message.entry.recipients.split(", ")
        can_access, aliases = (
            self._principal.can_access_recipient,
            load_alias_resolver(self._settings),
        )
        return any(
            can_access(address) or can_access(aliases.query_mailbox(address.lower()))
            for address in addresses
        )

    def _authorize_submitter(self, submitter: str) -> None:
        principal = self._principal
        if submitter != principal.name and not principal.can_access_recipient(submitter):
            raise PermissionDeniedError(f"{principal.name} may not submit samples as {submitter}")


def _require_condition(event_filter: LabelEventFilter) -> None:
    if all(value is None for value in event_filter.values()):
        raise InvalidInputError("the filter has no condition, and would match every lesson")
