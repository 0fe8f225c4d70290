"""Checks of the state directory, the store and the model."""

import shutil
import sqlite3
import stat
import textwrap
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from nbmilter.config.root import Settings
from nbmilter.diagnostics.finding import Finding
from nbmilter.errors import UserError
from nbmilter.storage import open_store
from nbmilter.storage.integrity import find_integrity_errors
from nbmilter.training.artifacts import ARTIFACT_FIX, find_stored_artifacts
from nbmilter.training.status import get_training_status

_MAX_ERROR_CHARACTERS = 200
_RESTORE_BACKUP = "Stop the daemon, move store.sqlite* away, and run `nbmilter restore BACKUP`."


def check_permissions(settings: Settings, config_path: Path | None) -> Iterator[Finding]:
    directory, findings = settings.state_dir, []
    status = directory.stat()
    if status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        findings.append((f"other users can access {directory}", f"Run `chmod 700 {directory}`."))
    # Files in the feedback directories may belong to the users who put them there.
    paths = (*directory.glob("*"), *directory.glob("quarantine/*"))
    if foreign_path := next((path for path in paths if path.lstat().st_uid != status.st_uid), None):
        fix = f"Run `chown -R {status.st_uid}:{status.st_gid} {directory}`."
        findings.append((f"{foreign_path} does not belong to the directory's owner", fix))
    has_password = ":" in (settings.store or "").partition("//")[2].rpartition("@")[0]
    if config_path and has_password and config_path.stat().st_mode & stat.S_IROTH:
        fix = f"Run `chgrp {status.st_gid} {config_path}` and `chmod 640 {config_path}`."
        findings.append((f"anyone can read the database password in {config_path}", fix))
    yield from (Finding("problem", "permissions", *finding) for finding in findings)
    if not findings:
        yield Finding("ok", "permissions", f"{directory} is private")
    if (free_bytes := shutil.disk_usage(directory).free) < 2 * settings.limits.message_size:
        text = f"{directory} has only {free_bytes // 2**20} MB free, so mail may be deferred"
        yield Finding("warning", "store", text, "Free space on that file system.")


def check_sqlite_version(version: tuple[int, int, int]) -> Iterator[Finding]:
    """Warn of the WAL-reset bug: https://sqlite.org/wal.html#walresetbug."""
    has_backport = (3, 44, 6) <= version < (3, 45) or (3, 50, 7) <= version < (3, 51)
    if version < (3, 51, 3) and not has_backport:
        text = (
            f"SQLite {'.'.join(map(str, version))} has the WAL-reset bug, which can, rarely, "
            "corrupt a database that several processes write"
        )
        fix = (
            "Unless your distribution has patched it, use a Python with SQLite 3.51.3 or later, "
            "or set `store` to PostgreSQL. Run `nbmilter backup` daily."
        )
        yield Finding("warning", "store", text, fix)


def check_store_and_model(settings: Settings) -> Iterator[Finding]:
    if not settings.store:
        yield from check_sqlite_version(sqlite3.sqlite_version_info)
    try:
        with closing(open_store(settings)) as store:
            if errors := find_integrity_errors(store.database):
                # One row of SQLite's result can list many pages.
                summary = textwrap.shorten(errors[0], _MAX_ERROR_CHARACTERS)
                text = f"{store.database.sqlite_path} is corrupt: {summary}"
                yield Finding("problem", "store", text, _RESTORE_BACKUP)
                return
            message_count, used_bytes = store.quarantine.get_usage()
            status = get_training_status(settings, store)
            artifacts = find_stored_artifacts(store)
    except (UserError, OSError) as error:
        fix = "Check `store`, the database and the disk."
        if not settings.store:
            fix += f" If the file is corrupt: {_RESTORE_BACKUP}"
        yield Finding("problem", "store", str(error), fix)
        return
    used_fraction = used_bytes / settings.quarantine.max_size
    text = f"{message_count:,} messages use {used_fraction:.0%} of `quarantine.max_size`"
    if used_fraction > 0.8:
        fix = "Enable digests, set `quarantine.max_age`, or raise the limit."
        yield Finding("warning", "store", text, fix)
    else:
        yield Finding("ok", "store", text)
    if status.is_ready:
        yield Finding("ok", "model", f"{status.headline} {status.details[0]}")
    else:
        yield Finding("warning", "model", status.headline, "Run `nbmilter init MAILROOT`.")
    for artifact in artifacts:
        yield Finding("warning", "model", artifact.format_warning(), ARTIFACT_FIX)
    for warning in status.warnings:
        yield Finding("warning", "model", warning, "`nbmilter status` shows when it has passed.")
