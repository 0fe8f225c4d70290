"""Files of the mail to report addresses, from its acceptance until it is answered.

A report is `ID.report`: a line of JSON, and the message. Learning replaces it with `ID.reply`.
"""

import hashlib
from itertools import chain
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from nbmilter.mail.spool import Content, iter_chunks
from nbmilter.storage.training.label_events import Label
from nbmilter.util.files import create_private_directory, write_durably

REPORT_SUFFIX = ".report"
REPLY_SUFFIX = ".reply"


class ReportHeader(Struct, kw_only=True):
    format: Literal[1] = 1
    address: str  # The report address.
    labels: list[Label]  # Both, if the message went to addresses of both kinds.
    sender: str  # The envelope sender, or "" if it is outside the site's domains.
    login: str  # The SASL login that identifies the user, or "" if `sender` does.


def get_queue_directory(state_dir: Path) -> Path:
    return state_dir / "report-queue"


def write_report(state_dir: Path, header: ReportHeader, content: Content) -> None:
    """Store and fsync a report. A client's retry replaces the same file."""
    line = msgspec.json.encode(header) + b"\n"
    digest = hashlib.sha256(line)
    for chunk in iter_chunks(content):
        digest.update(chunk)
    create_private_directory(directory := get_queue_directory(state_dir))
    path = directory / f"{digest.hexdigest()[:32]}{REPORT_SUFFIX}"
    write_durably(path, chain([line], iter_chunks(content)))


def read_report(path: Path) -> tuple[ReportHeader, bytes]:
    with path.open("rb") as file:
        return msgspec.json.decode(file.readline(), type=ReportHeader), file.read()


def list_queue_files(state_dir: Path, suffix: str) -> list[Path]:
    """Return the paths oldest first, so that a user's latest correction takes effect."""
    paths = get_queue_directory(state_dir).glob(f"[!.]*{suffix}")
    return sorted(paths, key=lambda path: path.stat().st_mtime_ns)
