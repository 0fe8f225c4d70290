"""Discovery of users' mail folders, and of their messages that are usable for training."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from nbmilter.errors import InvalidInputError, NotFoundError, UserError
from nbmilter.mail.spool import load_file_content
from nbmilter.mailboxes.compression import is_compressed, iter_decompressed_chunks
from nbmilter.mailboxes.detection import get_non_mail_reason
from nbmilter.mailboxes.mbox import find_first_message_offset
from nbmilter.mailboxes.message_state import (
    get_gmail_role,
    parse_gmail_labels,
    parse_maildir_flags,
    parse_mbox_flags,
)
from nbmilter.mailboxes.reader import (
    DBOX_DESCRIPTION,
    MAX_DECOMPRESSED_BYTES,
    ErrorHandler,
    RawMessage,
    find_messages,
    is_maildir,
    is_metadata_file,
    iter_mail_files,
    make_read_error,
)
from nbmilter.mailboxes.roles import Role, decode_folder_name, get_name_role, get_path_role

_MAIL_ROOT_NAMES = frozenset({"maildir", ".maildir", "mail", "mbox"})
_SKIPPED_DIRECTORIES = frozenset({"cur", "new", "tmp", "node_modules", "lost+found"})
_MAX_DEPTH = 7
_PREFIX_BYTES = 16 << 10
_GMAIL_EXPORT_ROLES: tuple[Role, ...] = ("inbox", "sent", "archive", "junk")


class MailFolder(NamedTuple):
    path: Path  # A Maildir or an mbox.
    owner: str
    role: Role
    # A Gmail export is one mbox, which has a MailFolder for each role of its labels.
    is_gmail_export: bool = False

    @property
    def name(self) -> str:
        """The decoded folder name, for display."""
        return decode_folder_name(self.path.name).lstrip(".")


def find_folders(root: Path, on_error: ErrorHandler) -> Iterator[MailFolder]:
    root = root.resolve()
    if not root.exists():
        raise NotFoundError(f"{root} does not exist")
    ancestor_names = [
        part for part in root.parts[1:] if part[0] != "." and get_name_role(part) == "other"
    ]
    mailboxes = list(_iter_mailbox_paths(root, 0, on_error))
    # Dovecot writes dovecot-uidvalidity in a user's mail root, so such a path is a user even if it
    # has a folder's name.
    role_paths = (
        path for path in mailboxes if path.name[:1] != "." and get_name_role(path.name) != "other"
    )
    user_roots = {path for path in role_paths if os.path.lexists(path / "dovecot-uidvalidity")}
    # A sibling of an Inbox or Sent folder, or a child of a Maildir, is a folder and not a user.
    folder_parents = {
        path.parent
        for path in {*mailboxes} - user_roots
        if get_name_role(path.name) in ("inbox", "sent")
    }
    folder_parents.update(mailboxes)
    for path in mailboxes:
        parts = path.relative_to(root).parts
        user_depth = next(
            (
                depth
                for depth in range(len(parts))
                if root.joinpath(*parts[:depth]) in folder_parents
            ),
            None,
        )
        if path in user_roots:
            owner, role = derive_mailbox_name(path.parts[1:]), get_path_role(())
        else:
            user, names = _split_user_and_folder(parts or root.parts[-1:], user_depth)
            owner, role = (
                derive_mailbox_name([*ancestor_names, *user] if parts else ancestor_names),
                get_path_role(names),
            )
        if role in ("inbox", "filed", "other") and _is_gmail_export(path):
            yield from (MailFolder(path, owner, role, True) for role in _GMAIL_EXPORT_ROLES)
            continue
        # Read messages in the inbox of an address such as spam@example.org are not ham.
        is_spam_trap = (
            role in ("inbox", "filed") and get_name_role(owner.partition("@")[0]) == "junk"
        )
        yield MailFolder(path, owner, "other" if is_spam_trap else role)


def iter_trainable_messages(
    folder: MailFolder, on_error: ErrorHandler, skip: int = 0
) -> Iterator[RawMessage]:
    """Return the messages of `folder`, except deleted ones, drafts and unreviewed ones.

    An unread message in an inbox or a user-defined folder is unreviewed.
    The oldest `skip` of them are omitted.
    """
    if folder.path.is_dir():
        return find_messages(_list_trainable_files(folder, on_error)[skip:], on_error)
    messages = find_messages([folder.path], on_error)
    trainable = (
        message
        for message in messages
        if _is_trainable_in_mbox(folder, message) and not get_non_mail_reason(message)
    )
    return islice(trainable, skip, None)


def count_trainable_messages(folder: MailFolder, on_error: ErrorHandler) -> int:
    if folder.path.is_dir():
        files = _list_trainable_files(folder, on_error)
        # Reading the newest file reports an encrypted store before anything is imported.
        next(find_messages(files[-1:], on_error), None)
        return len(files)
    return sum(1 for _ in iter_trainable_messages(folder, on_error))


def _list_trainable_files(folder: MailFolder, on_error: ErrorHandler) -> list[Path]:
    files = [
        path
        for path in iter_mail_files(folder.path, on_error)
        # Skip symlinks, by which a user could make root read another user's file.
        if is_trainable(folder.role, parse_maildir_flags(path)) and not path.is_symlink()
    ]
    return sorted(files, key=lambda path: path.name)  # Names start with the delivery time.


def derive_mailbox_name(parts: Sequence[str]) -> str:
    """Return the user name for the path `parts`: example.org/sales gives sales@example.org."""
    parts = [part for part in parts if part.lower() not in _MAIL_ROOT_NAMES]
    if len(parts) >= 2 and "." in parts[-2].strip(".") and "@" not in parts[-1]:
        return f"{parts[-1]}@{parts[-2]}"
    return parts[-1] if parts else ""


def is_trainable(role: Role, flags: str) -> bool:
    return (
        "T" not in flags and "D" not in flags and (role not in ("inbox", "filed") or "S" in flags)
    )


def _is_trainable_in_mbox(folder: MailFolder, message: RawMessage) -> bool:
    labels = parse_gmail_labels(message)
    if folder.is_gmail_export:
        return labels is not None and get_gmail_role(labels) == folder.role
    if labels and folder.role != "junk" and get_gmail_role(labels) in ("junk", "never"):
        return False
    return is_trainable(folder.role, parse_mbox_flags(message))


def _read_prefix(path: Path) -> bytes:
    """Return the first decompressed bytes of the file at `path`."""
    with path.open("rb") as file:
        prefix = file.read(_PREFIX_BYTES)
        if not is_compressed(prefix):
            return prefix
        content = load_file_content(file)
    chunks = iter_decompressed_chunks(str(path), content, MAX_DECOMPRESSED_BYTES)
    return next(chunks, b"")[:_PREFIX_BYTES]


def _is_gmail_export(path: Path) -> bool:
    with suppress(OSError, UserError):  # Counting the messages reports the error.
        return parse_gmail_labels(RawMessage(str(path), _read_prefix(path))) is not None
    return False


def _is_dbox(directory: Path) -> bool:
    return (directory / "dbox-Mails").is_dir() or any(
        any(directory.glob(pattern)) for pattern in ("mailboxes/*/dbox-Mails", "storage/m.[0-9]*")
    )


def _iter_mailbox_paths(path: Path, depth: int, on_error: ErrorHandler) -> Iterator[Path]:
    try:
        if path.is_file():
            if find_first_message_offset(_read_prefix(path)):
                yield path
            return
        is_maildir_path = is_maildir(path)
        if not is_maildir_path and _is_dbox(path):
            raise InvalidInputError(f"{path} is {DBOX_DESCRIPTION}")
        entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    except OSError as error:
        on_error(make_read_error(str(path), error))
        return
    except UserError as error:
        on_error(error)
        return
    if is_maildir_path:
        yield path
    has_dotted_folders = is_maildir_path or path.name.lower() in _MAIL_ROOT_NAMES
    has_mboxes = (
        depth == 0
        or "archive" in map(get_name_role, path.parts[-2:])
        or path.suffix == ".sbd"
        or any(part.lower() in _MAIL_ROOT_NAMES for part in path.parts[-min(depth + 1, 2) :])
        or any(get_name_role(entry.name) in ("inbox", "sent") for entry in entries)
    )
    for entry in entries if depth < _MAX_DEPTH else ():
        if entry.is_dir(follow_symlinks=False):
            is_hidden = entry.name[0] == "." and not has_dotted_folders and entry.name != ".maildir"
            if entry.name not in _SKIPPED_DIRECTORIES and not is_hidden:
                yield from _iter_mailbox_paths(Path(entry.path), depth + 1, on_error)
        elif entry.is_file(follow_symlinks=False) and not is_metadata_file(entry.name):
            # In a home directory, open only files with a known mailbox name.
            has_mailbox_name = (
                entry.name.lower() in _MAIL_ROOT_NAMES
                or ".mbox" in entry.name.lower()
                or get_name_role(entry.name) != "other"
            )
            if not is_maildir_path and (has_mailbox_name or has_mboxes):
                yield from _iter_mailbox_paths(Path(entry.path), depth + 1, on_error)


def _split_user_and_folder(
    parts: Sequence[str], user_depth: int | None
) -> tuple[Sequence[str], Sequence[str]]:
    """Split the path `parts` into those that name the user and those that name the folder.

    If `user_depth` is not None, `parts[:user_depth]` is known to contain one user's folders.
    """
    for index, part in enumerate(parts):
        if part.lower() in ("maildir", ".maildir"):
            return parts[:index], parts[index + 1 :]
    if user_depth is not None:
        return parts[:user_depth], parts[user_depth:]
    for index, part in enumerate(parts):
        if part.lower() in _MAIL_ROOT_NAMES:
            return parts[:index], parts[index + 1 :]
        if part.startswith(".") or get_name_role(part) != "other":
            return parts[:index], parts[index:]
    return parts, ()
