"""Exclusion of Trash, and of folders that may be Trash, from `learning.watch_ham`."""

import glob
from pathlib import Path

from nbmilter.mailboxes.reader import is_maildir
from nbmilter.mailboxes.roles import get_name_role, get_path_role

# Dovecot creates one of these in the directory that contains a user's folders.
_MAIL_ROOT_MARKERS = ("dovecot-uidvalidity", "subscriptions", ".subscriptions", ".imap")


def is_uncertain_ham(pattern: Path, file: Path) -> bool:
    """Return whether `file` is in a folder that `pattern` does not name and that may be Trash.

    Special-use flags are not stored on disk. So of a user's folders that a wildcard or recursion
    reaches, only the inbox, sent and archive folders are known to contain ham.
    """
    mailbox = file.parent.parent if file.parent.name in ("cur", "new") else file
    literal_depth = max(
        (depth for depth, part in enumerate(pattern.parts, 1) if not glob.has_magic(part)),
        default=0,
    )
    parent, names = Path(*mailbox.parts[:literal_depth]), mailbox.parts[literal_depth:]
    for index, name in enumerate(names):
        if name.startswith(".") or _is_mail_root(parent):
            return get_path_role(names[index:]) not in ("inbox", "sent", "archive")
        if get_name_role(name) in ("never", "junk"):
            return True
        parent /= name
    return False


def _is_mail_root(directory: Path) -> bool:
    if get_name_role(directory.name) in ("archive", "sent"):
        return False
    return is_maildir(directory) or any((directory / name).exists() for name in _MAIL_ROOT_MARKERS)
