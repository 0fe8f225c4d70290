"""The state that mail clients store with a message: read and deleted flags, and Gmail's labels."""

import re
from pathlib import Path

from nbmilter.mail.header_block import FIELD_VALUE
from nbmilter.mail.text import decode_words
from nbmilter.mailboxes.detection import extract_header_block
from nbmilter.mailboxes.reader import RawMessage
from nbmilter.mailboxes.roles import Role, get_path_role

_STATUS = re.compile(rb"^(?:X-)?Status:[ \t]*([RODAFTN]*)\s*$", re.MULTILINE)
_MOZILLA_STATUS = re.compile(rb"^X-Mozilla-Status:[ \t]*([0-9a-fA-F]{4})", re.MULTILINE)
_MOZILLA_STATUS2 = re.compile(rb"^X-Mozilla-Status2:[ \t]*([0-9a-fA-F]{8})", re.MULTILINE)
_MOZILLA_READ, _MOZILLA_EXPUNGED, _MOZILLA_IMAP_DELETED = 0x1, 0x8, 0x200000
_GMAIL_LABELS = re.compile(rb"^X-Gmail-Labels:(%b)" % FIELD_VALUE, re.I | re.M)
_UNREAD_LABELS = frozenset(
    {"unread", "ungelesen", "non lus", "no leídos", "da leggere", "não lida", "ongelezen"}
)
# In order of precedence, for a message with several labels.
_GMAIL_ROLES: tuple[Role, ...] = ("junk", "never", "other", "sent", "inbox")


def parse_maildir_flags(path: Path) -> str:
    return path.name.partition(":2,")[2]


def parse_mbox_flags(message: RawMessage) -> str:
    """Return the read and deleted status of the mbox `message` as Maildir flags."""
    headers = extract_header_block(message.content)
    status_flags = b"".join(_STATUS.findall(headers))
    bits = 0
    for pattern in (_MOZILLA_STATUS, _MOZILLA_STATUS2):
        if match := pattern.search(headers):
            bits |= int(match[1], 16)
    is_read = b"R" in status_flags or bits & _MOZILLA_READ
    is_deleted = b"D" in status_flags or bits & (_MOZILLA_EXPUNGED | _MOZILLA_IMAP_DELETED)
    return ("S" if is_read else "") + ("T" if is_deleted else "")


def parse_gmail_labels(message: RawMessage) -> list[str] | None:
    """Return the case-folded labels of `message`, or None if it is not from a Gmail export."""
    if not (match := _GMAIL_LABELS.search(extract_header_block(message.content))):
        return None
    value = decode_words(" ".join(match[1].decode(errors="replace").split()))
    return [name for label in value.casefold().split(",") if (name := label.strip(' "'))]


def get_gmail_role(labels: list[str]) -> Role:
    """Return the role that corresponds to `labels`. Unread received mail has the role "other"."""
    roles = {get_path_role(label.split("/")) for label in labels}
    role: Role = next((role for role in _GMAIL_ROLES if role in roles), "archive")
    is_unread = not _UNREAD_LABELS.isdisjoint(labels)
    return "other" if is_unread and role in ("inbox", "archive") else role


def get_exclusion_reason(message: RawMessage, *, is_spam: bool) -> str | None:
    """Return why a mailbox's `message` must not get the label that `is_spam` gives, or None.

    An .eml file and standard input are never excluded, since the user selected them.
    """
    path = Path(message.name)
    if message.name == "-" or path.suffix.lower() in (".eml", ".emlx"):
        return None
    # Users delete spam from Junk, but a move out of an mbox leaves a deleted copy too.
    if "T" in parse_mbox_flags(message) or (not is_spam and "T" in parse_maildir_flags(path)):
        return f"{message.name} is marked as deleted"
    if (labels := parse_gmail_labels(message)) is None:
        return None
    roles = {get_path_role(label.split("/")) for label in labels}
    if not is_spam and roles & {"junk", "never"}:
        return f"{message.name} is in Gmail's Spam, Trash or Drafts"
    # Gmail names the export of a single label after that label.
    is_selected_label = path.name.casefold().partition(".mbox")[0] in labels
    if is_spam and not is_selected_label and not roles & {"junk", "other"}:
        return f"{message.name} is not in Gmail's Spam"
    return None
