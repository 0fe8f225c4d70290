"""Training from watched mailboxes, such as every user's Junk folder. They are never modified.

They are polled, which also works on NFS. An unchanged Maildir costs two stat calls. A checkpoint
is the ctime, in nanoseconds, up to which a mailbox's files have been read. An mbox also has a
position, so that only appended messages are read.
"""

import glob
import hashlib
import logging
import math
import os
import socket
import stat
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from nbmilter.config.root import Settings
from nbmilter.errors import NotFoundError, UserError
from nbmilter.feedback.mbox_position import MboxPosition, find_resume_offset, get_end_position
from nbmilter.feedback.stable_files import (
    MAX_FILE_BYTES,
    MIN_STABLE_AGE_NANOSECONDS,
    TEMPORARY_SUFFIXES,
    FileVersion,
    UnstableFileError,
    get_file_version,
    get_owner_name,
    open_stable_file,
    read_remaining_content,
)
from nbmilter.feedback.watched_ham import is_uncertain_ham
from nbmilter.mailboxes.detection import get_non_mail_reason
from nbmilter.mailboxes.discovery import derive_mailbox_name
from nbmilter.mailboxes.message_state import get_exclusion_reason, parse_maildir_flags
from nbmilter.mailboxes.reader import (
    extract_messages,
    is_single_message_file,
    iter_mail_files,
    make_read_error,
)
from nbmilter.storage import Store
from nbmilter.storage.training.label_events import Label
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.storage.training.submission import SubmissionOutcome
from nbmilter.training.outcomes import format_outcomes
from nbmilter.training.service import FEEDBACK_PRINCIPAL, TrainingService
from nbmilter.util.text import sanitize_text

log = logging.getLogger(__name__)

# A ctime further ahead than this was written before the clock was set back, and is not NFS skew.
MAX_CLOCK_SKEW_NANOSECONDS = 60_000_000_000
# Precedes every ctime. 0 means that there is no checkpoint.
_RESCAN_CHECKPOINT = 1


class MailboxWatcher:
    def __init__(self, store: Store, stop_event: threading.Event) -> None:
        self.error: str | None = None  # Of the last scan.
        self._store = store
        self._stop_event = stop_event
        self._checkpoints: dict[str, int] | None = None
        # By label and mailbox path, the directory ctimes at which no file remained to be read.
        self._scanned_ctimes: dict[tuple[Label, str], tuple[int, ...]] = {}
        # By checkpoint key, the versions of the future-dated files that have been read.
        self._future_files: dict[str, set[FileVersion]] = {}

    def scan_mailboxes(self, settings: Settings) -> bool:
        """Store the samples of all new files. Returns whether any message was read."""
        watches: list[tuple[Label, Path]] = [("ham", path) for path in settings.learning.watch_ham]
        watches += [("spam", path) for path in settings.learning.watch_spam]
        errors: list[UserError] = []
        outcomes: Counter[SubmissionOutcome] = Counter()
        service = TrainingService(settings, self._store, FEEDBACK_PRINCIPAL)
        for label, pattern in watches:
            watch_start = self._get_watch_start(_compute_key(label, pattern))
            mailboxes = sorted(glob.glob(str(pattern)))  # noqa: PTH207
            if not mailboxes:
                errors.append(NotFoundError(f"nothing that nbmilter may read matches {pattern}"))
            for mailbox in mailboxes:
                if self._stop_event.is_set():
                    return False
                try:
                    outcomes += self._scan_mailbox(
                        service, label, pattern, mailbox, watch_start, errors
                    )
                except FileNotFoundError:
                    pass
                except OSError as error:
                    errors.append(make_read_error(mailbox, error))
        suffix = f" (and {len(errors) - 1:,} more)" if len(errors) > 1 else ""
        self.error = f"{errors[0]}{suffix}" if errors else None
        if outcomes["learned"] or outcomes["relabelled"]:
            log.info("watched mailboxes: %s", format_outcomes(outcomes))
        return bool(outcomes)

    def _scan_mailbox(
        self,
        service: TrainingService,
        label: Label,
        pattern: Path,
        mailbox: str,
        watch_start: int,
        errors: list[UserError],
    ) -> Counter[SubmissionOutcome]:
        stable_cutoff = time.time_ns() - MIN_STABLE_AGE_NANOSECONDS
        future_cutoff = stable_cutoff + MAX_CLOCK_SKEW_NANOSECONDS
        mailbox_ctimes = _get_mailbox_ctimes(mailbox)
        if mailbox_ctimes and self._scanned_ctimes.get((label, mailbox)) == mailbox_ctimes:
            return Counter()
        path = Path(mailbox)
        mailbox_status = path.stat()
        is_directory = stat.S_ISDIR(mailbox_status.st_mode)
        # The key includes the inode, because a directory renamed to this path contains old files.
        key = _compute_key(label, path, mailbox_status.st_ino if is_directory else 0)
        checkpoint = self._load_checkpoints().get(key, 0)
        if checkpoint > time.time_ns():  # The clock was set back, so new files may precede it.
            checkpoint = _RESCAN_CHECKPOINT
        next_checkpoint = stable_cutoff
        file_statuses: list[os.stat_result] = []
        future_files = self._future_files.get(key, set())
        unread_files = set()
        wildcard_matches = [
            part
            for part, pattern_part in zip(path.parts, pattern.parts, strict=False)
            if part != pattern_part
        ]
        submitter = derive_mailbox_name(wildcard_matches) or get_owner_name(mailbox_status)
        listing_errors: list[UserError] = []
        mbox_checkpoints: dict[str, int] = {}

        def read_new_samples() -> Iterator[TrainingSample]:
            nonlocal next_checkpoint
            files = (
                iter_mail_files(path, listing_errors.append) if is_directory else [path.resolve()]
            )
            for file in files:
                with suppress(FileNotFoundError):
                    status = file.lstat()
                    if not stat.S_ISREG(status.st_mode):
                        continue
                    file_statuses.append(status)
                    ctime = status.st_ctime_ns
                    is_future = ctime > future_cutoff
                    is_new = checkpoint < ctime <= stable_cutoff
                    if not is_new and (not is_future or get_file_version(status) in future_files):
                        continue
                    if label == "ham" and is_uncertain_ham(pattern, file if is_directory else path):
                        continue
                    # Mail that predates the watch is an import. An mbox has only one ctime.
                    is_correction = ctime > watch_start and (is_directory or checkpoint > 0)
                    is_filed = (
                        is_correction and is_directory and "T" not in parse_maildir_flags(file)
                    )
                    filed_at = status.st_ctime if is_filed and not is_future else 0
                    try:
                        for sample in self._read_samples(
                            file, status, label, submitter, is_correction, mbox_checkpoints
                        ):
                            yield sample._replace(filed_at=filed_at)
                    except FileNotFoundError:
                        pass
                    except (UnstableFileError, OSError) as error:
                        next_checkpoint = min(next_checkpoint, ctime - 1)
                        unread_files.add(get_file_version(status))
                        if isinstance(error, OSError):
                            errors.append(make_read_error(str(file), error))

        outcomes = service.submit_samples(read_new_samples(), source="watched")
        self._update_checkpoints(mbox_checkpoints, persist=True)
        errors += listing_errors
        if listing_errors:
            return outcomes
        self._future_files[key] = {
            get_file_version(status)
            for status in file_statuses
            if status.st_ctime_ns > future_cutoff
        } - unread_files
        # Files only leave the set that precedes a checkpoint. If it grew, the clock was set back
        # and has passed the checkpoint again, for example while the daemon was stopped.
        size_key = _compute_key(key, "size")
        previous_size = self._load_checkpoints().get(size_key, math.inf)
        is_rescan_due = _sum_sizes(file_statuses, checkpoint) > previous_size
        if is_rescan_due:
            next_checkpoint = _RESCAN_CHECKPOINT
        self._update_checkpoints(
            {key: next_checkpoint, size_key: _sum_sizes(file_statuses, next_checkpoint)},
            persist=bool(outcomes) or is_rescan_due or checkpoint == _RESCAN_CHECKPOINT,
        )
        ctimes = [*mailbox_ctimes, *(status.st_ctime_ns for status in file_statuses)]
        is_stable = not any(stable_cutoff < ctime <= future_cutoff for ctime in ctimes)
        if mailbox_ctimes and is_stable and next_checkpoint == stable_cutoff and not unread_files:
            self._scanned_ctimes[label, mailbox] = mailbox_ctimes
        return outcomes

    def _read_samples(
        self,
        file: Path,
        status: os.stat_result,
        label: Label,
        submitter: str,
        is_correction: bool,
        mbox_checkpoints: dict[str, int],
    ) -> Iterator[TrainingSample]:
        """Yield the unread samples of `file`. For an mbox, then add to `mbox_checkpoints`."""
        if self._stop_event.is_set():
            raise UnstableFileError
        if file.name.lower().endswith(TEMPORARY_SUFFIXES):
            return
        keys = [_compute_key(label, file, name) for name in MboxPosition._fields]
        position = MboxPosition(*(self._load_checkpoints().get(key, 0) for key in keys))
        is_single_message = is_single_message_file(str(file))
        try:
            with open_stable_file(file, status) as stream:
                stream.seek(find_resume_offset(stream.fileno(), status.st_size, position))
                content = read_remaining_content(stream, file.name)
                end = (
                    position
                    if is_single_message
                    else get_end_position(stream.fileno(), status.st_size)
                )
            for message in extract_messages(str(file), content, MAX_FILE_BYTES):
                if self._stop_event.is_set():
                    raise UnstableFileError
                is_excluded = not is_single_message and get_exclusion_reason(
                    message, is_spam=label == "spam"
                )
                if not is_excluded and not get_non_mail_reason(message):
                    yield TrainingSample.from_content(
                        message.content, label, submitter, is_correction=is_correction
                    )
            if end != position:
                mbox_checkpoints.update(zip(keys, end, strict=True))
        except UserError as error:
            log.warning("skipped in a watched mailbox: %s", sanitize_text(str(error)))

    def _load_checkpoints(self) -> dict[str, int]:
        if self._checkpoints is None:
            self._checkpoints = self._store.watch_checkpoints.load_all()
        return self._checkpoints

    def _get_watch_start(self, key: str) -> int:
        """Return when the watch began, in nanoseconds. A missing or future value becomes now."""
        checkpoints, now = self._load_checkpoints(), time.time_ns()
        if checkpoints.get(key, math.inf) > now:
            self._update_checkpoints({key: now}, persist=True)
        return checkpoints[key]

    def _update_checkpoints(self, checkpoints: dict[str, int], *, persist: bool) -> None:
        if persist:
            self._store.watch_checkpoints.save_all(checkpoints)
        self._load_checkpoints().update(checkpoints)


def _sum_sizes(statuses: Iterable[os.stat_result], checkpoint: int) -> int:
    """Return the total size of the files in `statuses` whose ctime is at most `checkpoint`."""
    return sum(status.st_size for status in statuses if status.st_ctime_ns <= checkpoint)


def _get_mailbox_ctimes(mailbox: str) -> tuple[int, ...]:
    """Return the ctimes that new mail changes. A plain directory may be nested, so it has none."""
    try:
        return os.stat(f"{mailbox}/cur").st_ctime_ns, os.stat(f"{mailbox}/new").st_ctime_ns  # noqa: PTH116
    except NotADirectoryError:
        return (Path(mailbox).stat().st_ctime_ns,)
    except FileNotFoundError:
        return ()


def _compute_key(*parts: object) -> str:
    # Includes the hostname, because one path may name different mailboxes on two machines.
    return hashlib.sha256(ascii((socket.gethostname(), *map(str, parts))).encode()).hexdigest()[:32]
