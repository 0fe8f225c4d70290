"""Recognizes the probe message of `nbmilter doctor`, and reports its arrival.

The sender creates an empty result file in the state directory, named by a random token. A message
is a probe only while that file exists, so no remote client can send one. The file also carries the
result back, which SMTP cannot do after the queue.
"""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from nbmilter.config.root import Settings
from nbmilter.filtering.scanner import Scanner
from nbmilter.mail.spool import Content

PROBE_PREFIX = "nbmilter-probe-"
TOKEN_BYTES = 16
_TOKEN = f"{PROBE_PREFIX}([0-9a-f]{{{2 * TOKEN_BYTES}}})@"
_SENDER = re.compile(_TOKEN)
_MESSAGE_ID = re.compile(f"Message-ID: <{_TOKEN}".encode())
_MAX_HEADER_BYTES = 64 * 1024


class ProbeReport(msgspec.Struct):
    """The content of a result file. Both fields are None if only the envelope arrived."""

    score: float | None = None
    rule: str | None = None


def get_result_path(state_directory: Path, token: str) -> Path:
    return state_directory / f"probe-{token}"


def report_probe_envelope(sender: str, settings: Settings) -> None:
    """Confirm that the milter sees a listener's transactions, if `sender` has a probe's token."""
    if match := _SENDER.match(sender):
        with suppress(OSError), get_result_path(settings.state_dir, match[1]).open("r+b") as file:
            file.write(msgspec.json.encode(ProbeReport()))


def report_probe_message(content: Content, scanner: Scanner) -> bool:
    """Score `content` and write the result file if it is a probe. Return whether it is one."""
    if not (match := _MESSAGE_ID.search(content, 0, _MAX_HEADER_BYTES)):
        return False
    try:
        file = get_result_path(scanner.settings.state_dir, match[1].decode()).open("r+b")
    except FileNotFoundError:
        return False
    with file:
        # With no envelope, since its loopback client would exempt the probe as internal mail.
        scan_result = scanner.scan(None, content)
        file.write(msgspec.json.encode(ProbeReport(scan_result.score, scan_result.rule)))
    return True
