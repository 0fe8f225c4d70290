"""Reading of messages from files, directories, Maildirs and mboxes."""

import codecs
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from nbmilter.errors import InvalidInputError, NotFoundError, UserError
from nbmilter.mail.spool import CHUNK_BYTES, MAX_BYTES_IN_MEMORY, Content, Spool, load_file_content
from nbmilter.mailboxes.compression import is_compressed, iter_decompressed_chunks
from nbmilter.mailboxes.mbox import find_first_message_offset, split_mbox

MAX_DECOMPRESSED_BYTES = 16 * 2**30

_EXPORT_ADVICE = "Read it over IMAP, or export it with `doveadm backup -u USER maildir:DIRECTORY`"
DBOX_DESCRIPTION = f"in Dovecot's dbox format. {_EXPORT_ADVICE}"
_UNSUPPORTED_FORMATS = {
    re.compile(signature, re.DOTALL): description
    for signature, description in {
        rb"\xd0\xcf\x11\xe0": "an Outlook .msg file (or another Office file). Save the message "
        "as .eml, or convert it with msgconvert",
        rb"!BDN": "an Outlook .pst or .ost mailbox. Convert it to mbox files with readpst",
        rb"PK\x03\x04": "a zip archive. Unpack it first",
        rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it first",
        rb".{256}\0ustar": "a tar archive. Unpack it first",
        rb"[12](?: [A-Z][0-9a-f]{1,16}){1,8}\n(?:\x01\x02|\Z)": DBOX_DESCRIPTION,
        rb"CRYPTED\x03\x07": "ENCRYPTED by Dovecot's mail_crypt plugin. Read it over IMAP, or "
        "decrypt it with `doveadm fs get crypt`",
        rb"-----BEGIN (?:PGP MESSAGE|AGE ENCRYPTED)|age-encryption\.org/|Salted__"
        rb"|\x8c\x0d\x04|(?:\x84.|\x85..)\x03": "encrypted. Decrypt it first",
    }.items()
}
# Metadata files that mail servers, mail clients and file managers store next to messages.
_METADATA_FILE_NAME = re.compile(
    r"\..*|dovecot[.-].*|courier(?:imap|pop3).*|subscriptions|maildirfolder|maildirsize"
    r"|table_of_contents|thumbs\.db|desktop\.ini|.*\.(?:msf|plist|lock)",
    re.IGNORECASE | re.DOTALL,
)
_MAIL_SUFFIXES = (".eml", ".emlx", ".mbox", ".msg")
_EMLX_LENGTH = re.compile(rb"(\d{1,10}) *\r?\n")
_MAILDIR_SUBDIRECTORIES = ("cur", "new")


type ErrorHandler = Callable[[UserError], None]


class RawMessage(NamedTuple):
    name: str  # For display. May contain control characters.
    content: Content


def _raise_error(error: UserError) -> None:
    raise error


def find_messages(
    paths: Iterable[Path | str], on_error: ErrorHandler = _raise_error
) -> Iterator[RawMessage]:
    """Yield the messages under `paths`, in order. `-` is standard input.

    `on_error` is called for each unreadable path, and reading continues. The default raises.
    """
    for path in paths:
        name = str(path)
        try:
            yield from extract_messages(name, _read_file(name))
        except IsADirectoryError:
            yield from find_messages(iter_mail_files(Path(path), on_error), on_error)
        except OSError as error:
            on_error(make_read_error(name, error))
        except UserError as error:
            on_error(error)


def iter_mail_files(directory: Path, on_error: ErrorHandler = _raise_error) -> Iterator[Path]:
    """Yield the files under `directory` that may contain mail, sorted.

    Hidden files are skipped, and so are a Maildir's subfolders, such as Junk and Trash.
    """
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        on_error(make_read_error(str(directory), error))
        return
    maildir_entries = [
        entry
        for entry in entries
        if entry.name in _MAILDIR_SUBDIRECTORIES and os.path.isdir(entry)  # noqa: PTH112
    ]
    for entry in (
        maildir_entries if len(maildir_entries) == len(_MAILDIR_SUBDIRECTORIES) else entries
    ):
        if is_metadata_file(entry.name):
            continue
        try:
            is_directory, is_file = entry.is_dir(follow_symlinks=False), entry.is_file()
        except OSError as error:  # For example, a symlink into an inaccessible directory.
            on_error(make_read_error(entry.path, error))
            continue
        if is_file:
            yield Path(entry.path)
        elif is_directory and not (maildir_entries and entry.name == "tmp"):
            yield from iter_mail_files(Path(entry.path), on_error)


def is_metadata_file(file_name: str) -> bool:
    # Mail programs name a saved message after its subject, such as "Courier delivery failed".
    is_saved_mail = file_name.lower().endswith(_MAIL_SUFFIXES) and not file_name.startswith(".")
    return not is_saved_mail and bool(_METADATA_FILE_NAME.fullmatch(file_name))


def is_maildir(directory: Path) -> bool:
    return all((directory / name).is_dir() for name in _MAILDIR_SUBDIRECTORIES)


def make_read_error(name: str, error: OSError) -> UserError:
    error_class = NotFoundError if isinstance(error, FileNotFoundError) else InvalidInputError
    return error_class(f"{name} can't be read: {error.strerror or error}")


def extract_messages(
    name: str, content: Content, max_decompressed_bytes: int = MAX_DECOMPRESSED_BYTES
) -> Iterator[RawMessage]:
    """Yield the messages in the file `content`: at least one, or raise InvalidInputError."""
    if is_compressed(content):
        chunks = iter_decompressed_chunks(name, content, max_decompressed_bytes)
        content = _spool_chunks(name, chunks, max_decompressed_bytes)
    for signature, description in _UNSUPPORTED_FORMATS.items():
        if signature.match(content):
            raise InvalidInputError(f"{name} is {description}")
    if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        content = content[:].decode("utf-16", "replace").encode()
    if content.find(b"\n", 0) < 0:  # Classic Mac OS ends lines with CR.
        content = content[:].replace(b"\r", b"\n")

    if start := find_first_message_offset(content):
        if is_single_message_file(name):
            yield RawMessage(name, content[start:])
        else:
            yield from _number_messages(name, split_mbox(content))
    elif name[-5:].lower() == ".emlx" and (length := _EMLX_LENGTH.match(content)):
        # Apple Mail: the message's length, the message, and then a property list.
        yield RawMessage(name, content[length.end() : length.end() + int(length[1])])
    else:
        yield RawMessage(name, content[3:] if content[:3] == codecs.BOM_UTF8 else content)


def spool_stream(name: str, stream: IO[bytes], max_bytes: int) -> Content:
    """Return a copy of `stream`. Unlike a memory map, it is safe if the source is truncated."""
    return _spool_chunks(name, iter(lambda: stream.read(CHUNK_BYTES), b""), max_bytes)


def _spool_chunks(name: str, chunks: Iterable[bytes], max_bytes: int) -> Content:
    spool = Spool(Path(tempfile.gettempdir()))
    try:
        for chunk in chunks:
            spool.write(chunk)
            check_size(name, spool.size, max_bytes)
        return spool.get_content()
    finally:
        spool.close()


def check_size(name: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InvalidInputError(f"{name} is larger than the limit of {max_bytes >> 20:,} MB")


def _read_file(name: str) -> Content:
    if name == "-":
        return spool_stream("standard input", sys.stdin.buffer, MAX_DECOMPRESSED_BYTES)
    with open(name, "rb", buffering=0) as file:  # noqa: PTH123
        size = os.fstat(file.fileno()).st_size
        if not size:  # A pipe reports size 0.
            return spool_stream(name, file, MAX_DECOMPRESSED_BYTES)
        return file.read(size) if size <= MAX_BYTES_IN_MEMORY else load_file_content(file)


def is_single_message_file(name: str) -> bool:
    path = Path(name)
    return path.suffix.lower() == ".eml" or path.parent.name in _MAILDIR_SUBDIRECTORIES


def _number_messages(name: str, messages: Iterator[bytes]) -> Iterator[RawMessage]:
    first, second = next(messages), next(messages, None)
    if second is None:
        yield RawMessage(name, first)
        return
    yield RawMessage(f"{name}#1", first)
    yield RawMessage(f"{name}#2", second)
    for number, message in enumerate(messages, 3):
        yield RawMessage(f"{name}#{number}", message)
