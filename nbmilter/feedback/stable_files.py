"""Reading files that other users write, once they are stable: closed and no longer changing."""

import fcntl
import os
import pwd
import signal
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from nbmilter.mail.spool import Content
from nbmilter.mailboxes.reader import check_size, spool_stream

MIN_STABLE_AGE_NANOSECONDS = 1_000_000_000
MAX_FILE_BYTES = 2 << 30
# Browsers, editors and file-transfer programs rename such files when they are complete.
TEMPORARY_SUFFIXES = (".tmp", ".part", ".partial", ".filepart", ".crdownload", ".swp")

type FileVersion = tuple[int, int, int]


class UnstableFileError(Exception):
    """The file may be partially written. The caller retries later."""


def is_stable(status: os.stat_result) -> bool:
    return abs(time.time_ns() - status.st_ctime_ns) >= MIN_STABLE_AGE_NANOSECONDS


def get_file_version(status: os.stat_result) -> FileVersion:
    return status.st_ino, status.st_size, status.st_ctime_ns


def read_stable_file(path: Path, expected_status: os.stat_result) -> Content:
    with open_stable_file(path, expected_status) as file:
        return read_remaining_content(file, path.name)


def read_remaining_content(file: IO[bytes], name: str) -> Content:
    # Checked first, so that an oversized file is not copied to the temporary directory.
    check_size(name, os.fstat(file.fileno()).st_size - file.tell(), MAX_FILE_BYTES)
    return spool_stream(name, file, MAX_FILE_BYTES)


@contextmanager
def open_stable_file(path: Path, expected_status: os.stat_result) -> Iterator[IO[bytes]]:
    """Open the regular file at `path` for reading, following no symbolic link.

    Raises UnstableFileError if the file is open for writing, or differs from `expected_status` on
    entry or exit.
    """
    expected_version = get_file_version(expected_status)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    with os.fdopen(descriptor, "rb", buffering=0) as file:
        status = os.fstat(descriptor)
        if get_file_version(status) != expected_version or not stat.S_ISREG(status.st_mode):
            raise UnstableFileError
        if _is_open_for_writing(descriptor):
            raise UnstableFileError
        yield file
        if get_file_version(os.fstat(descriptor)) != expected_version:
            raise UnstableFileError


def get_user_name(uid: int) -> str | None:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return None


def get_owner_name(status: os.stat_result) -> str:
    return get_user_name(status.st_uid) or f"uid {status.st_uid}"


def _is_open_for_writing(descriptor: int) -> bool:
    """Test with a read lease (fcntl(2)). Returns False for another user's file."""
    try:
        # A writer that opens the file during the lease triggers a signal, by default a fatal one.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False
