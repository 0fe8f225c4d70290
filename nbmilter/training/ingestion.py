"""Imports training samples from files and mailboxes, for `train` and `init`."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from nbmilter.classifier.model import Model
from nbmilter.errors import UserError
from nbmilter.mailboxes.detection import get_non_mail_reason
from nbmilter.mailboxes.discovery import (
    MailFolder,
    count_trainable_messages,
    find_folders,
    iter_trainable_messages,
)
from nbmilter.mailboxes.imap import ImapFolder, ImapSource
from nbmilter.mailboxes.imap_url import ImapUrl
from nbmilter.mailboxes.message_state import get_exclusion_reason
from nbmilter.mailboxes.reader import RawMessage, find_messages
from nbmilter.storage.training.label_events import LABELS, Label
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.storage.training.submission import SubmissionOutcome
from nbmilter.training.progress import ProgressTracker, ignore_progress
from nbmilter.training.service import TrainingService

LABELS_BY_ROLE: frozendict[str, Label] = frozendict(
    inbox="ham", sent="ham", archive="ham", filed="ham", junk="spam"
)
# Up to this many single-message files are corrections. More are a bulk import.
MAX_CORRECTIONS = 10
MAX_SCORE_CHANGES = 100

type SourceFolder = MailFolder | ImapFolder


class ScoreChange(Struct, frozen=True):
    """A correction's score before and after the refit, or None if the model was not ready."""

    name: str
    label: Label
    score_before: float | None
    score_after: float | None


class FileImportResult(NamedTuple):
    outcome_counts: dict[Label, Counter[SubmissionOutcome]]
    score_changes: list[ScoreChange]


class MailboxImportPlan(NamedTuple):
    folders: list[SourceFolder]  # All that were found, with or without a label.
    message_counts: dict[SourceFolder, int]  # Of the folders whose role has a label.
    quotas: dict[SourceFolder, int]  # How many of each folder's newest messages to import.


class SampleImporter:
    """Reads mail into the store and refits the model.

    Invalid input does not stop an import: `on_error` gets the error of each unreadable file, and
    `on_skip` the reason for each file that is not mail.
    """

    def __init__(
        self,
        on_error: Callable[[UserError], None],
        on_skip: Callable[[str], None],
        track_progress: ProgressTracker = ignore_progress,
        imap_source: ImapSource | None = None,
    ) -> None:
        self._imap_source = imap_source
        self._on_error = on_error
        self._on_skip = on_skip
        self._track_progress = track_progress

    def import_files(
        self,
        service: TrainingService,
        paths_by_label: Mapping[Label, Sequence[Path | ImapUrl]],
        submitter: str,
        *,
        is_correction: bool | None = None,
        named_samples: Sequence[tuple[str, TrainingSample]] = (),
    ) -> FileImportResult:
        """Import files, directories, mboxes, and `named_samples` with their display names.

        By default MAX_CORRECTIONS sets `is_correction` for the files.
        """
        old_model = service.load_model()
        corrections: list[tuple[str, TrainingSample]] = []

        def read_samples(label: Label) -> Iterator[TrainingSample]:
            for name, sample in chain(
                (item for item in named_samples if item[1].label == label),
                self._read_files(paths_by_label.get(label, ()), label, submitter, is_correction),
            ):
                is_scored = sample.is_correction and not sample.is_digest
                if is_scored and len(corrections) < MAX_SCORE_CHANGES:
                    corrections.append((name, sample))
                yield sample

        outcome_counts = {
            label: service.submit_samples(read_samples(label), source="train")
            for label in LABELS
            if paths_by_label.get(label)
            or any(sample.label == label for _, sample in named_samples)
        }
        self._refit_model(service)
        models = old_model, service.load_model()
        score_changes = [
            ScoreChange(name, sample.label, *(_score_sample(model, sample) for model in models))
            for name, sample in corrections
        ]
        return FileImportResult(outcome_counts, score_changes)

    def plan_mailbox_import(
        self,
        roots: Iterable[Path | ImapUrl],
        max_per_label: int,
        excluded_names: Sequence[str] = (),
    ) -> MailboxImportPlan:
        """Find and count the mail folders under `roots`. This does not access the store.

        A folder whose name matches a glob pattern in `excluded_names` gets the role "other".
        """
        unique_folders = {
            (
                folder.path,
                isinstance(folder, MailFolder) and folder.is_gmail_export and folder.role,
            ): folder
            for root in roots
            for folder in self._find_folders(root)
        }
        folders = [
            folder._replace(role="other") if _is_excluded(folder, excluded_names) else folder
            for folder in unique_folders.values()
        ]
        labeled_folders = [folder for folder in folders if folder.role in LABELS_BY_ROLE]
        message_counts = {
            folder: len(folder.uids)
            if isinstance(folder, ImapFolder)
            else count_trainable_messages(folder, self._on_error)
            for folder in self._track_progress(labeled_folders, "Counting", None)
        }
        quotas = _allocate_quotas(message_counts, max_per_label)
        return MailboxImportPlan(folders, message_counts, quotas)

    def import_mailboxes(
        self, service: TrainingService, plan: MailboxImportPlan
    ) -> Counter[SubmissionOutcome]:
        total = sum(plan.quotas.values())
        samples = self._track_progress(self._read_mailboxes(plan), "Importing", total)
        outcome_counts = service.submit_samples(samples, source="init")
        self._refit_model(service)
        return outcome_counts

    def _find_folders(self, root: Path | ImapUrl) -> Iterable[SourceFolder]:
        if isinstance(root, Path):
            return find_folders(root, self._on_error)
        assert self._imap_source
        return self._imap_source.find_folders(root, self._on_error)

    def _find_messages(self, sources: Sequence[Path | ImapUrl]) -> Iterator[RawMessage]:
        yield from find_messages(
            [path for path in sources if isinstance(path, Path)], self._on_error
        )
        for url in sources:
            if isinstance(url, ImapUrl):
                assert self._imap_source
                yield from self._imap_source.iter_messages(url, self._on_error)

    def _read_files(
        self,
        paths: Sequence[Path | ImapUrl],
        label: Label,
        submitter: str,
        is_correction: bool | None,
    ) -> Iterator[tuple[str, TrainingSample]]:
        """Yield the display name and the sample of each message in `paths`."""
        messages = self._skip_non_mail(self._find_messages(paths))
        messages = self._skip_excluded(messages, label)
        first_messages = list(islice(messages, MAX_CORRECTIONS + 1))
        if is_correction is None:
            is_correction = max(len(first_messages), len(paths)) <= MAX_CORRECTIONS and all(
                Path(message.name) in paths for message in first_messages
            )
        total = len(paths) if len(paths) > MAX_CORRECTIONS else None
        all_messages = chain(first_messages, messages)
        for message in self._track_progress(all_messages, f"Reading {label}", total):
            sample = TrainingSample.from_content(
                message.content, label, submitter, is_correction=is_correction
            )
            yield message.name, sample

    def _read_mailboxes(self, plan: MailboxImportPlan) -> Iterator[TrainingSample]:
        for folder, quota in plan.quotas.items():
            label, is_sent = LABELS_BY_ROLE[folder.role], folder.role == "sent"
            skip = plan.message_counts[folder] - quota
            messages = (
                folder.iter_messages(self._on_error, skip)
                if isinstance(folder, ImapFolder)
                else iter_trainable_messages(folder, self._on_error, skip)
            )
            for message in self._skip_non_mail(messages):
                yield TrainingSample.from_content(
                    message.content, label, folder.owner, is_correction=False, is_sent=is_sent
                )

    def _skip_non_mail(self, messages: Iterable[RawMessage]) -> Iterator[RawMessage]:
        for message in messages:
            if reason := get_non_mail_reason(message):
                self._on_skip(reason)
            else:
                yield message

    def _skip_excluded(self, messages: Iterable[RawMessage], label: Label) -> Iterator[RawMessage]:
        for message in messages:
            if reason := get_exclusion_reason(message, is_spam=label == "spam"):
                self._on_skip(reason)
            else:
                yield message

    def _refit_model(self, service: TrainingService) -> None:
        for _ in self._track_progress([None], "Fitting the model", None):
            service.refit_model()


def _is_excluded(folder: SourceFolder, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(folder.name.casefold(), pattern.casefold()) for pattern in patterns)


def _score_sample(model: Model, sample: TrainingSample) -> float | None:
    return model.score_message(sample.message).score if model.is_ready else None


def _allocate_quotas(
    message_counts: dict[SourceFolder, int], max_per_label: int
) -> dict[SourceFolder, int]:
    """Return how many of each folder's newest messages to import.

    Spam folders come last, so that a message in both kinds of folder is labeled spam.
    """
    quotas = {}
    for label in ("ham", "spam"):
        folders = sorted(
            (folder for folder in message_counts if LABELS_BY_ROLE[folder.role] == label),
            key=message_counts.__getitem__,
        )
        remaining_count = max_per_label
        for index, folder in enumerate(folders):
            # Small folders are imported completely, and large ones divide the remainder equally.
            quotas[folder] = min(message_counts[folder], remaining_count // (len(folders) - index))
            remaining_count -= quotas[folder]
    return {folder: quota for folder, quota in quotas.items() if quota}
