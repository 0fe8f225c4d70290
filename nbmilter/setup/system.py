"""Commands, files and the transaction with which `setup` changes the host."""

import os
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import Any, NamedTuple, Self

from nbmilter.errors import UnavailableError, UserError
from nbmilter.util.files import sync_directory, write_durably

SEARCH_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"
START_TIMEOUT_SECONDS = 900  # As the unit's TimeoutStartSec.
_TERMINATION_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class FileChange(NamedTuple):
    path: Path
    content: bytes | None  # None removes the file.
    mode: int = 0o644  # For a new file. An existing one keeps its mode and owner.


def find_program(name: str) -> str | None:
    return shutil.which(name, path=SEARCH_PATH)


def run_command(*command: str | Path, **options: Any) -> str:
    """Return the standard output of `command`. Raises UnavailableError if it fails."""
    options.setdefault("env", os.environ | {"PATH": SEARCH_PATH})
    command_line = shlex.join(map(str, command))
    try:
        process = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=START_TIMEOUT_SECONDS,
            check=False,
            **options,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnavailableError(f"can't run `{command_line}`: {error}") from error
    if process.returncode:
        output = (process.stderr or process.stdout).strip()
        raise UnavailableError(
            f"`{command_line}` exited with status {process.returncode}\n{output}".strip()
        )
    return str(process.stdout)


def try_command(*command: str | Path) -> bool:
    """Return whether `command` exits with status 0."""
    try:
        run_command(*command)
    except UnavailableError:
        return False
    return True


def read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def write_file(change: FileChange) -> None:
    """Apply `change` atomically. A symbolic link is followed."""
    path = change.path.resolve()
    if change.content is None:
        path.unlink(missing_ok=True)
        return
    temporary_path = path.with_name(f".{path.name}.nbmilter")
    try:
        write_durably(temporary_path, [change.content], is_state=False)
        temporary_path.chmod(change.mode)
        if path.exists():
            status = path.stat()
            os.chown(temporary_path, status.st_uid, status.st_gid)
            shutil.copymode(path, temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    sync_directory(path.parent)


def list_missing_directories(directory: Path) -> list[Path]:
    """Return `directory` and those of its parents that don't exist, outermost first."""
    return [path for path in (*reversed(directory.parents), directory) if not path.exists()]


def remove_empty_directory(directory: Path) -> None:
    if directory.is_dir() and not any(directory.iterdir()):
        directory.rmdir()


class Transaction:
    """Runs its rollback actions, last first, after an exception or a termination signal."""

    def __init__(self) -> None:
        self._rollback_actions: list[Callable[[], object]] = []

    def __enter__(self) -> Self:
        self._previous_handlers = {
            number: signal.signal(number, _raise_interruption) for number in _TERMINATION_SIGNALS
        }
        return self

    def __exit__(self, _type: object, error: BaseException | None, _: TracebackType | None) -> None:
        for number in _TERMINATION_SIGNALS:
            signal.signal(number, lambda *_: None)
        rollback_errors = self._roll_back() if error else []
        for number, handler in self._previous_handlers.items():
            signal.signal(number, handler)
        if isinstance(error, UserError | OSError):
            outcome = "The rollback failed:" if rollback_errors else "All changes were rolled back."
            raise UnavailableError("\n".join((str(error), outcome, *rollback_errors))) from error

    def add_rollback(self, action: Callable[[], object]) -> None:
        self._rollback_actions.append(action)

    def create_directory(self, directory: Path) -> None:
        for path in list_missing_directories(directory):
            self.add_rollback(lambda path=path: remove_empty_directory(path))  # type: ignore[misc]
            path.mkdir()
            path.chmod(0o755)

    def write_files(self, changes: list[FileChange]) -> None:
        for change in changes:
            self.create_directory(change.path.parent)
            previous = change._replace(content=read_file(change.path))
            self.add_rollback(lambda previous=previous: _restore_file(previous))  # type: ignore[misc]
            write_file(change)

    def _roll_back(self) -> list[str]:
        errors = []
        for action in reversed(self._rollback_actions):
            try:
                action()
            except (UserError, OSError) as error:
                errors.append(str(error))
        return errors


def _restore_file(previous: FileChange) -> None:
    if read_file(previous.path) != previous.content:
        write_file(previous)


def _raise_interruption(number: int, _frame: object) -> None:
    raise UnavailableError(f"interrupted by {signal.Signals(number).name}")
