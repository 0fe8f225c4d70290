"""Extraction of attachment content. `parse_message` only detects it, so that it never blocks."""

import time
from dataclasses import replace

from msgspec import structs

from nbmilter.mail.attachments.content import (
    NO_CONTENT,
    AttachmentContent,
    combine_contents,
    encode_record,
)
from nbmilter.mail.attachments.detection import PendingAttachments, find_pending_attachments
from nbmilter.mail.mime_scanner import iter_body_chunks
from nbmilter.mail.parameters import parse_charset
from nbmilter.mail.parser import Attachment, Link, ParsedMessage
from nbmilter.mail.spool import Content, release_pages
from nbmilter.mail.truncation import MAX_MESSAGE_BYTES, truncate_message
lazy from nbmilter.mail.attachments.parser_process import parse_in_subprocess

MAX_ENCODED_BYTES = 64 << 20
MESSAGE_TIMEOUT_SECONDS = 10.0  # No further attachment of a message is parsed after this time.


def extract_content(pending: PendingAttachments) -> AttachmentContent:
    """Parse the documents in `pending`, skipping any that fail. Blocks."""
    deadline = time.monotonic() + MESSAGE_TIMEOUT_SECONDS
    contents = []
    for file_format, part, is_recorded in pending.documents:
        if time.monotonic() > deadline:
            break
        if part.end - part.body_start > MAX_ENCODED_BYTES:
            continue
        charset = parse_charset(part.content_type.decode("latin-1"))
        content = parse_in_subprocess(file_format, charset, iter_body_chunks(part))
        release_pages(part.buffer)
        if is_recorded:
            content = structs.replace(content, text="", links=(), file_names=())
        elif part.media_type == b"text/html":  # `parse_message` has its text.
            content = structs.replace(content, text="")
        contents.append(content)
    return combine_contents([*contents, pending.known_content])


def load_attachment_content(message: ParsedMessage) -> AttachmentContent:
    """Return the attachment content of `message`. The first call blocks while it is extracted."""
    if (pending := message.pending_attachments) is not None:
        message.attachment_content = extract_content(pending)
        message.pending_attachments = None
    return message.attachment_content


def merge_attachment_content(message: ParsedMessage) -> ParsedMessage:
    """Return `message`, or a copy with its attachments' text, links and file names appended."""
    content = load_attachment_content(message)
    if content is NO_CONTENT:
        return message
    return replace(
        message,
        text="\n".join(filter(None, (message.text, content.text))),
        links=[*message.links, *(Link(target, text) for target, text in content.links)],
        attachments=[*message.attachments, *(Attachment(name, "") for name in content.file_names)],
        attachment_content=NO_CONTENT,
    )


def append_attachment_record(message: ParsedMessage) -> bytes:
    """Return the truncated source of a large `message`, with its loaded attachment content."""
    content = message.attachment_content
    return message.source if content is NO_CONTENT else message.source + encode_record(content)


def truncate_with_attachment_content(raw: Content) -> bytes:
    """Return `truncate_message(raw)` with a record of the attachment content that it drops."""
    truncated = truncate_message(raw)
    if len(raw) > MAX_MESSAGE_BYTES and (pending := find_pending_attachments(raw)):
        return truncated + encode_record(extract_content(pending))
    return truncated
