"""Reports from Dovecot's pipe script, in a directory where mail users can only create files.

A report is the line `nbmilter-report 1 LABEL USER`, followed by the message.
"""

import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nbmilter.config.root import Settings
from nbmilter.errors import InvalidInputError, UserError
from nbmilter.feedback.stable_files import UnstableFileError, get_user_name, read_stable_file
from nbmilter.mailboxes.detection import get_non_mail_reason
from nbmilter.mailboxes.reader import RawMessage
from nbmilter.storage import Store
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.outcomes import format_outcomes
from nbmilter.training.service import FEEDBACK_PRINCIPAL, TrainingService
from nbmilter.util.files import STALE_TEMPORARY_FILE_SECONDS
from nbmilter.util.text import sanitize_text

log = logging.getLogger(__name__)

REPORT_BATCH_SIZE = 500
_FIRST_LINE = re.compile(rb"nbmilter-report (\d{1,4}) (ham|spam) ([^\n]{0,500})\n")


class _ReportFile(NamedTuple):
    path: Path
    status: os.stat_result


def get_reports_directory(settings: Settings) -> Path:
    return settings.learning.reports_dir or Path(f"{settings.state_dir}-reports")


class DovecotReportCollector:
    def __init__(self, store: Store) -> None:
        self._store = store
        # By path and ctime, so that a report is retried once its content or mode changes.
        self._errors: dict[tuple[Path, int], str] = {}

    @property
    def error(self) -> str | None:
        """Why the first of the unprocessable reports can't be processed."""
        return next(iter(self._errors.values()), None)

    def collect_samples(self, settings: Settings) -> bool:
        """Store the samples of the oldest batch of reports. Returns whether there were any."""
        reports = {
            (report.path, report.status.st_ctime_ns): report
            for report in _list_reports(settings, self._store)
        }
        self._errors = {key: error for key, error in self._errors.items() if key in reports}
        pending = [report for key, report in reports.items() if key not in self._errors]
        if not pending:
            return False
        pending.sort(key=lambda report: report.status.st_mtime_ns)
        processed_paths: list[Path] = []
        samples = self._read_samples(settings, pending[:REPORT_BATCH_SIZE], processed_paths)
        service = TrainingService(settings, self._store, FEEDBACK_PRINCIPAL)
        outcomes = service.submit_samples(samples, source="dovecot")
        for path in processed_paths:
            path.unlink(missing_ok=True)
        if outcomes:
            log.info("reports from Dovecot: %s", format_outcomes(outcomes))
        return bool(outcomes)

    def _read_samples(
        self, settings: Settings, reports: list[_ReportFile], processed_paths: list[Path]
    ) -> Iterator[TrainingSample]:
        """Yield the samples in `reports`, and append the deletable files to `processed_paths`."""
        for path, status in reports:
            try:
                content = read_stable_file(path, status)
                match = _FIRST_LINE.match(content)
                if match is None:
                    raise InvalidInputError(f"{path} was not written by nbmilter-report")
                version, label, reported_user = match.groups()
                if version != b"1":
                    self._errors[path, status.st_ctime_ns] = (
                        f"{path} has format version {version.decode()}, and needs a newer nbmilter"
                    )
                    continue
                message = RawMessage(str(path), content[match.end() :])
                if reason := get_non_mail_reason(message):
                    raise InvalidInputError(reason)
                yield TrainingSample.from_content(
                    message.content,
                    "spam" if label == b"spam" else "ham",
                    _get_submitter(settings, status.st_uid, reported_user.decode(errors="replace")),
                )
            except UnstableFileError, FileNotFoundError:
                continue
            except PermissionError:
                self._errors[path, status.st_ctime_ns] = (
                    f"{path} can't be read. Its directory needs nbmilter's group, and mode 3733"
                )
                continue
            except UserError as error:
                # Deleted, not set aside: it is a copy, and any local user could fill state_dir.
                log.warning("ignored a report: %s", sanitize_text(str(error)))
            processed_paths.append(path)


def _list_reports(settings: Settings, store: Store) -> Iterator[_ReportFile]:
    """Yield the complete reports, and delete the script's stale temporary files."""
    try:
        entries = list(os.scandir(get_reports_directory(settings)))
    except FileNotFoundError:
        if settings.learning.reports_dir:
            raise
        return
    cutoff = None
    for entry in entries:
        with suppress(FileNotFoundError):
            path, status = Path(entry.path), entry.stat(follow_symlinks=False)
            if entry.name.startswith("."):
                if cutoff is None:
                    cutoff = store.retention_clock.compute_cutoff(STALE_TEMPORARY_FILE_SECONDS)
                if status.st_ctime < cutoff and stat.S_ISREG(status.st_mode):
                    path.unlink()
            # A file with a second hard link may belong to someone other than the reporter.
            elif stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                yield _ReportFile(path, status)


def _get_submitter(settings: Settings, owner_uid: int, reported_user: str) -> str:
    """Return `reported_user` if the file's owner may act for mail users, else the owner."""
    owner = get_user_name(owner_uid)
    if owner is None or owner_uid == 0 or owner in settings.learning.mail_users:
        return reported_user or owner or f"uid {owner_uid}"
    return owner
