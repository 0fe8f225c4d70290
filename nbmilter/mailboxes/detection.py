"""Detection of files that are not mail, and extraction of forwarded messages."""

import re
from collections.abc import Iterator

from fast_mail_parser import ParseError, parse_email_tree

from nbmilter.errors import InvalidInputError
from nbmilter.mail.header_block import find_header_end
from nbmilter.mail.mime_scanner import PREAMBLE, Entity, iter_leaf_parts, scan_root_entity
from nbmilter.mail.spool import Content
from nbmilter.mail.truncation import format_part_headers
from nbmilter.mailboxes.reader import RawMessage, check_size, extract_messages

_MAX_SEARCH_BYTES = 64 << 10
_MAIL_HEADER = re.compile(
    rb"(?:^|\r)(?:from|to|subject|date|received|message-id|return-path|content-type)[ \t]*:",
    re.IGNORECASE | re.MULTILINE,
)


class NoAttachedMessageError(InvalidInputError):
    """A forward has no message as an attachment."""


def extract_header_block(content: Content) -> bytes:
    prefix = content[:_MAX_SEARCH_BYTES]
    preamble = PREAMBLE.match(prefix)
    start = preamble.end() if preamble else 0
    # Searching from `start + 1` tolerates one blank line before the headers.
    return prefix[start : find_header_end(prefix, start + 1).offset]


def get_non_mail_reason(message: RawMessage) -> str | None:
    """Return why `message` cannot be used for training, or None if it is mail."""
    if not message.content[:_MAX_SEARCH_BYTES].strip():
        return f"{message.name} is empty"
    headers = extract_header_block(message.content)
    if not _MAIL_HEADER.search(headers):
        return f"{message.name} is not mail: it begins with no header such as From or Subject"
    # IMAP servers store an mbox's state in a pseudo-message at its start.
    if b"FOLDER INTERNAL DATA" in headers and b"\nX-IMAP" in headers:
        return f"{message.name} is the IMAP server's mailbox metadata, not mail"
    return None


def extract_forwarded_messages(wrapper: RawMessage, max_bytes: int) -> list[RawMessage]:
    """Return the messages attached to `wrapper`, unmodified.

    Raises InvalidInputError if there are none, or if their total decompressed size exceeds
    `max_bytes`.
    """
    attached = []
    total_bytes = 0
    try:
        for file_name, content in _extract_attached_messages(wrapper.content):
            for message in extract_messages(
                f"the attachment {file_name or 'message'}", content, max_bytes
            ):
                total_bytes += len(message.content)
                check_size(wrapper.name, total_bytes, max_bytes)
                attached.append(message)
    except ParseError as error:
        raise InvalidInputError(
            f"the attachments of {wrapper.name} can't be read: {error}"
        ) from error
    if not attached:
        raise NoAttachedMessageError(
            f"{wrapper.name} has no message attached. Forward it as an attachment"
        )
    return attached


def _extract_attached_messages(content: Content) -> Iterator[tuple[str, bytes]]:
    """Yield file names and contents. The library gets one leaf at a time, which bounds its time."""
    for part in iter_leaf_parts(scan_root_entity(content, 0, len(content)), is_opaque=_is_message):
        file_name = _parse_file_name(part)
        if _is_message(part) or file_name.lower().endswith((".eml", ".emlx", ".msg")):
            body = content[part.body_start : part.end]
            if content[part.end : part.end + 1] == b"\n":  # The CRLF belongs to the delimiter.
                body = body.removesuffix(b"\r")
            leaf = b"Content-Transfer-Encoding: %b\n\n%b" % (part.encoding[:40], body)
            yield file_name, parse_email_tree(leaf).content or b""


def _is_message(part: Entity) -> bool:
    return part.media_type.startswith(b"message/rfc822") or part.media_type == b"message/global"


def _parse_file_name(part: Entity) -> str:
    return parse_email_tree(format_part_headers(part, b"application/octet-stream")).filename
