"""Durable private files, which stay owned by the service account when root writes them."""

import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

STALE_TEMPORARY_FILE_SECONDS = 86400  # Longer than any write takes.


def create_private_directory(directory: Path) -> None:
    if not directory.is_dir():
        if not directory.parent.is_dir():
            create_private_directory(directory.parent)
        directory.mkdir(0o700, exist_ok=True)
        _chown_to_directory_owner(directory)
        with suppress(PermissionError):  # The parent may be writable but not readable.
            sync_directory(directory.parent)


def create_private_file(path: Path) -> None:
    """Create an empty file with mode 0600 at `path`, unless it exists."""
    with suppress(FileExistsError):
        os.close(_create_exclusive(path))


def write_durably(
    path: Path,
    chunks: Iterable[bytes],
    *,
    temporary_directory: Path | None = None,
    is_state: bool = True,
) -> None:
    """Replace `path` atomically with `chunks`, and fsync the file and its directory.

    If `is_state` is true and the caller is root, the file gets the owner of its directory.
    """
    temporary_path = (
        temporary_directory or path.parent
    ) / f".{path.name}.{secrets.token_hex(4)}.draft"
    try:
        with os.fdopen(_create_exclusive(temporary_path, is_state=is_state), "wb") as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    sync_directory(path.parent)


def remove_stale_temporary_files(directory: Path, modified_before: float) -> None:
    """Remove the temporary files of `write_durably` with an mtime before `modified_before`."""
    for temporary_path in directory.glob(".*.????????.draft"):
        with suppress(FileNotFoundError):
            if temporary_path.lstat().st_mtime < modified_before:
                temporary_path.unlink()


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def lock_file(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive flock on `path`. If not `wait`, raise BlockingIOError if it is held."""
    create_private_file(path)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def _create_exclusive(path: Path, *, is_state: bool = True) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    if is_state:
        _chown_to_directory_owner(path)
    return descriptor


def _chown_to_directory_owner(path: Path) -> None:
    if os.geteuid() == 0:
        directory = path.parent.stat()
        os.chown(path, directory.st_uid, directory.st_gid, follow_symlinks=False)
