"""The drop directories under feedback/. A file is removed only after its samples are stored."""

import asyncio
import logging
import os
import re
import secrets
import shlex
import stat
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path

from nbmilter.auth.principal import Principal
from nbmilter.config.root import Settings
from nbmilter.errors import InvalidInputError, UserError
from nbmilter.feedback.open_writers import OpenWriterTracker
from nbmilter.feedback.stable_files import (
    MAX_FILE_BYTES,
    TEMPORARY_SUFFIXES,
    UnstableFileError,
    get_file_version,
    get_owner_name,
    get_user_name,
    is_stable,
    read_stable_file,
)
from nbmilter.mail.parser import parse_message
from nbmilter.mail.spool import Content
from nbmilter.mailboxes.detection import extract_forwarded_messages, get_non_mail_reason
from nbmilter.mailboxes.reader import extract_messages, is_metadata_file
from nbmilter.quarantine.service import QuarantineService
from nbmilter.storage import Store
from nbmilter.storage.database import StoreError
from nbmilter.storage.quarantine.messages import NotQuarantinedError
from nbmilter.storage.training.label_events import Label
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.storage.training.submission import SubmissionOutcome
from nbmilter.training.feedback_paths import (
    REASON_SUFFIX,
    SET_ASIDE_DIRECTORY,
    get_feedback_directory,
)
from nbmilter.training.outcomes import format_outcomes
from nbmilter.training.service import FEEDBACK_PRINCIPAL, TrainingService
from nbmilter.util.files import create_private_directory, write_durably
from nbmilter.util.text import sanitize_text

log = logging.getLogger(__name__)

LABELS_BY_DIRECTORY: dict[str, Label] = {
    "spam": "spam",
    "ham": "ham",
    "forwarded-spam": "spam",
    "forwarded-ham": "ham",
}

# Stable files wait this long for unstable ones, so that batch validation sees them together.
BATCH_WINDOW_SECONDS = 2
FILE_BATCH_SIZE = 200
MIN_RETRY_DELAY_SECONDS = 2
MAX_RETRY_DELAY_SECONDS = 900
_QUARANTINE_FILE_NAME = re.compile(r"\d{10}\.[0-9a-f]{12}(?::.*)?")


@dataclass
class DroppedFile:
    path: Path
    directory_name: str  # A key of LABELS_BY_DIRECTORY.
    status: os.stat_result
    quarantine_ids: list[str] = field(default_factory=list)  # Entries with the same content.
    # Set by `schedule_retry`:
    error: str | None = None
    retry_at: float = 0
    retry_delay: float = 0

    @property
    def submitter(self) -> str:
        return get_owner_name(self.status)

    @property
    def has_quarantine_name(self) -> bool:
        return bool(_QUARANTINE_FILE_NAME.fullmatch(self.path.name))

    def schedule_retry(self, error: Exception) -> None:
        self.error = str(error)
        delay = max(2 * self.retry_delay, MIN_RETRY_DELAY_SECONDS)
        self.retry_delay = min(delay, MAX_RETRY_DELAY_SECONDS)
        self.retry_at = time.monotonic() + self.retry_delay

    def remove_if_unchanged(self) -> None:
        """Delete the file, unless it was replaced or modified after `status` was taken."""
        with suppress(FileNotFoundError):
            if get_file_version(self.path.lstat()) == get_file_version(self.status):
                self.path.unlink()


def create_feedback_directories(settings: Settings) -> None:
    for name in LABELS_BY_DIRECTORY:
        create_private_directory(get_feedback_directory(settings) / name)


class DropDirectoryCollector:
    def __init__(self, settings: Settings, store: Store, stop_event: threading.Event) -> None:
        self._root = get_feedback_directory(settings)
        self._settings = settings
        self._store = store
        self._training_service = TrainingService(settings, store, FEEDBACK_PRINCIPAL)
        self._stop_event = stop_event
        self._pending_releases: dict[Path, DroppedFile] = {}
        self._failed_files: dict[Path, DroppedFile] = {}
        self._directory_errors: list[str] = []
        self._writers = OpenWriterTracker()
        self._batch_started_at: float | None = None
        self.has_unstable_files = False  # The last scan saw a file that will soon be stable.

    @property
    def error(self) -> str | None:
        """The first error of a directory or file. It does not block the other files."""
        errors = [*self._directory_errors, *(file.error for file in self._failed_files.values())]
        return errors[0] if errors else None

    def collect_samples(self) -> bool:
        """Store the samples of all stable files. Returns whether there were any."""
        outcomes: Counter[SubmissionOutcome] = Counter()
        for batch in batched(self._select_ready_files(), FILE_BATCH_SIZE, strict=False):
            read_files: list[DroppedFile] = []
            samples = self._read_batch(batch, read_files)
            outcomes += self._training_service.submit_samples(samples, source="feedback")
            for file in read_files:
                with self._retry_on_os_error(file):
                    self._dispose_file(file)
        if outcomes:
            log.info("feedback directories: %s", format_outcomes(outcomes))
        return bool(outcomes)

    async def release_due_messages(self, settings: Settings) -> str | None:
        """Release the quarantined messages that were moved to `ham`. Returns a remaining error."""
        self._settings = settings  # They may have been reloaded.
        for path, file in list(self._pending_releases.items()):
            if time.monotonic() >= file.retry_at:
                try:
                    await self._release_file(file)
                except UnstableFileError, FileNotFoundError:
                    pass  # The file was replaced or removed.
                except (UserError, OSError) as error:
                    file.schedule_retry(error)
                    continue
                del self._pending_releases[path]
        pending_files = list(self._pending_releases.values())
        return next((file.error for file in pending_files if file.error), None)

    def _select_ready_files(self) -> list[DroppedFile]:
        """Return the stable files, oldest first, or none while the batch window is open."""
        release_paths = set(self._pending_releases)
        listed = {file.path: file for file in self._list_files() if file.path not in release_paths}
        self._failed_files = {
            path: file
            for path, file in self._failed_files.items()
            if path in listed
            and get_file_version(listed[path].status) == get_file_version(file.status)
        }
        self._writers.read_events()
        files = [
            file
            for file in (listed | self._failed_files).values()
            if file.retry_at <= time.monotonic() and not self._has_idle_writer(file)
        ]
        stable_files = [file for file in files if is_stable(file.status)]
        self.has_unstable_files = len(stable_files) < len(files)
        if stable_files and self.has_unstable_files:
            self._batch_started_at = self._batch_started_at or time.monotonic()
            if time.monotonic() - self._batch_started_at < BATCH_WINDOW_SECONDS:
                return []
        self._batch_started_at = None
        return sorted(stable_files, key=lambda file: file.status.st_ctime_ns)

    def _create_quarantine_service(self, file: DroppedFile) -> QuarantineService:
        # Write access to the feedback directory is the authorization.
        principal = Principal.for_administrator(file.submitter)
        return QuarantineService(self._settings, self._store, principal)

    async def _release_file(self, file: DroppedFile) -> None:
        content = await asyncio.to_thread(read_stable_file, file.path, file.status)
        service = self._create_quarantine_service(file)
        with suppress(NotQuarantinedError):
            while file.quarantine_ids:
                await service.release_message(file.quarantine_ids[0], content=content)
                del file.quarantine_ids[0]
        # A release also submits the sample, but ignores a failure to do so.
        principal = Principal.for_administrator(file.submitter)
        training_service = TrainingService(self._settings, self._store, principal)
        await asyncio.to_thread(
            training_service.submit_correction, content, "ham", source="release"
        )
        if file.quarantine_ids:
            await asyncio.to_thread(self._set_aside_undelivered, file)
        else:
            await asyncio.to_thread(file.remove_if_unchanged)

    def _has_idle_writer(self, file: DroppedFile) -> bool:
        return is_stable(file.status) and self._writers.has_writer(file.path, file.status)

    @contextmanager
    def _retry_on_os_error(self, file: DroppedFile) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            file.schedule_retry(error)
            self._failed_files[file.path] = file

    def _list_files(self) -> Iterator[DroppedFile]:
        self._directory_errors = []
        for directory_name in LABELS_BY_DIRECTORY:
            create_private_directory(root := self._root / directory_name)
            for parent, subdirectories, names in os.walk(root, onerror=self._record_listing_error):
                self._writers.watch_directory(parent)
                names += [name for name in subdirectories if Path(parent, name).is_symlink()]
                subdirectories[:] = [
                    name for name in subdirectories if name != "tmp" and name[0] != "."
                ]
                # An undeletable file would be submitted at every retry, which reverses an undo.
                if names and not _can_delete_files(parent):
                    self._directory_errors.append(_format_permission_error(parent))
                    continue
                for name in names:
                    if not is_metadata_file(name) and not name.lower().endswith(TEMPORARY_SUFFIXES):
                        with suppress(FileNotFoundError, PermissionError):
                            path = Path(parent, name)
                            yield DroppedFile(path, directory_name, path.lstat())

    def _record_listing_error(self, error: OSError) -> None:
        if isinstance(error, PermissionError):
            self._directory_errors.append(_format_permission_error(error.filename))
        else:
            self._directory_errors.append(str(error))

    def _read_batch(
        self, files: tuple[DroppedFile, ...], read_files: list[DroppedFile]
    ) -> Iterator[TrainingSample]:
        """Yield the samples in `files`, and append each completely read file to `read_files`."""
        for file in files:
            with self._retry_on_os_error(file):
                try:
                    content = _read_file(file)
                    file.quarantine_ids = self._find_quarantine_ids(file, content)
                    if file.directory_name == "ham" and file.quarantine_ids:
                        self._pending_releases[file.path] = file
                        continue
                    for sample in self._extract_samples(file, content):
                        if self._stop_event.is_set():
                            return
                        yield sample
                    read_files.append(file)
                except UnstableFileError, FileNotFoundError:
                    pass
                except StoreError:
                    raise
                except UserError as error:
                    self._set_aside_file(file, str(error))

    def _find_quarantine_ids(self, file: DroppedFile, content: Content) -> list[str]:
        # The same content may be quarantined twice, for different recipients.
        return [
            message.id
            for message in self._store.quarantine.find_by_content(content)
            if file.path.name.startswith(message.id) or not file.has_quarantine_name
        ]

    def _extract_samples(self, file: DroppedFile, content: Content) -> Iterator[TrainingSample]:
        """Yield the samples, then raise InvalidInputError for no samples or an invalid forward."""
        skip_reason, forward_error, has_samples = None, None, False
        label = LABELS_BY_DIRECTORY[file.directory_name]
        name = str(file.path.relative_to(self._root / file.directory_name))
        for outer in extract_messages(name, content, MAX_FILE_BYTES):
            submitter, messages = file.submitter, [outer]
            if file.directory_name.startswith("forwarded-") and not get_non_mail_reason(outer):
                submitter = parse_message(outer.content).sender_address.lower() or submitter
                try:
                    messages = extract_forwarded_messages(outer, MAX_FILE_BYTES)
                except UserError as error:
                    forward_error, messages = forward_error or str(error), []
            for message in messages:
                if reason := get_non_mail_reason(message):
                    skip_reason = reason
                    continue
                sample = TrainingSample.from_content(message.content, label, submitter)
                if sample.is_digest:
                    skip_reason = (
                        f"{message.name} is one of nbmilter's digests, which are never learned"
                    )
                else:
                    has_samples = True
                    yield sample
        if forward_error or not has_samples:
            raise InvalidInputError(forward_error or skip_reason)

    def _dispose_file(self, file: DroppedFile) -> None:
        """Delete a file whose samples are stored, unless it may be the only copy of ham."""
        if LABELS_BY_DIRECTORY[file.directory_name] == "ham" and file.has_quarantine_name:
            self._set_aside_undelivered(file)
        else:
            self._delete_orphaned_entries(file)
            file.remove_if_unchanged()

    def _set_aside_undelivered(self, file: DroppedFile) -> None:
        if file.directory_name == "ham":
            cause = "it is no longer in the quarantine"
        else:
            cause = "only ham/ releases"
        reason = f"was learned, but not delivered now, because {cause}. It may be the only copy"
        self._set_aside_file(file, f"{file.path.name} {reason}")

    def _delete_orphaned_entries(self, file: DroppedFile) -> None:
        """Delete the quarantine entries of a file that was moved, not copied, from there."""
        for quarantine_id in file.quarantine_ids:
            if self._store.quarantine.content.read(quarantine_id) is None:
                with suppress(NotQuarantinedError):
                    self._create_quarantine_service(file).delete_message(quarantine_id)

    def _set_aside_file(self, file: DroppedFile, reason: str) -> None:
        """Move `file` to the set-aside directory, and write `reason` to a file next to it."""
        directory = self._root / SET_ASIDE_DIRECTORY
        create_private_directory(directory)
        target = directory / os.fsdecode(os.fsencode(file.path.name)[-200:]).lstrip(".")
        if os.path.lexists(target):
            target = target.with_name(f"{secrets.token_hex(4)}-{target.name}")
        file.path.rename(target)
        self._delete_orphaned_entries(file)
        text = sanitize_text(f"From feedback/{file.directory_name}: {reason}.")
        write_durably(Path(f"{target}{REASON_SUFFIX}"), [text.encode(), b"\n"])
        log.warning("set aside in %s: %s", directory, sanitize_text(reason))


def _can_delete_files(directory: str) -> bool:
    try:
        status = Path(directory).stat()
    except FileNotFoundError:
        return True
    if status.st_mode & stat.S_ISVTX and os.geteuid() not in (0, status.st_uid):
        return False
    return os.access(directory, os.W_OK | os.X_OK, effective_ids=True)


def _format_permission_error(directory: str) -> str:
    user = get_user_name(os.geteuid()) or os.geteuid()
    return (
        f"the files in {directory} are skipped, because nbmilter has no permission to delete them. "
        f"Run `chown -R {user} {shlex.quote(directory)}`"
    )


def _read_file(file: DroppedFile) -> Content:
    if not stat.S_ISREG(file.status.st_mode):
        raise InvalidInputError(f"{file.path.name} is a link or a special file. Drop a copy")
    try:
        return read_stable_file(file.path, file.status)
    except PermissionError:
        raise InvalidInputError(
            f"{file.path.name} belongs to {file.submitter}, and nbmilter can't read it. Change its "
            "owner to nbmilter's user, and move it back"
        ) from None
