"""Runs Postfix's command-line programs, and parses their output."""

import os
import re
lazy import subprocess

from nbmilter.errors import UnavailableError

DAEMON_TIMEOUT_SECONDS = 5  # For callers on whose result a message waits.
INTERACTIVE_TIMEOUT_SECONDS = 60  # For commands such as `doctor`.
# The table types whose entries `postmap -s` can list.
LISTABLE_TABLE_TYPES = frozenset(
    {"btree", "cdb", "dbm", "hash", "inline", "lmdb", "sdbm", "texthash"}
)
_ERROR_LINE = re.compile(r"(?m)^\S+ (?:fatal|panic|error): (.*)")


class PostfixCommandError(UnavailableError):
    """A Postfix program is missing, timed out or failed."""


def run_postfix_command(
    *command: str, stdin: str = "", timeout_seconds: float = DAEMON_TIMEOUT_SECONDS
) -> str:
    """Return the standard output of `command`, or raise PostfixCommandError."""
    try:
        process = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout_seconds,
            env=os.environ | {"PATH": f"{os.environ.get('PATH', '')}:/usr/sbin"},
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise PostfixCommandError(f"can't run {command[0]}: {error}") from error
    if match := _ERROR_LINE.search(process.stderr):
        raise PostfixCommandError(f"{command[0]} failed: {match[1]}")
    is_key_missing = process.returncode == 1 and command[:2] == ("postmap", "-q")
    if process.returncode and not is_key_missing:
        raise PostfixCommandError(f"{command[0]} exited with status {process.returncode}")
    return process.stdout


def parse_postconf_output(output: str) -> dict[str, str]:
    """Map the name in each `name = value` line of `output` to its value."""
    assignments = (line.partition("=") for line in output.splitlines())
    return {name.strip(): value.strip() for name, _, value in assignments}


def parse_postmap_output(output: str) -> list[tuple[str, str]]:
    """Return the keys and values that `postmap -s` or `postmap -q -` printed."""
    entries = (line.partition("\t") for line in output.split("\n") if line)
    return [(key, value) for key, _, value in entries]
