"""Reverts the changes that another spam filter made to a stored message.

Arriving mail has no report wrapper and no subject tag, so a model trained on them detects no spam.
"""

import base64
import re
from itertools import islice

from nbmilter.mail.header_block import FIELD_VALUE
from nbmilter.mail.mime_scanner import Entity, iter_body_chunks, iter_leaf_parts, scan_root_entity
from nbmilter.mail.spool import Content
from nbmilter.mail.text import decode_words

MAX_WRAPPER_DEPTH = 5
_MAX_WRAPPER_PARTS = 4
_MAX_HEADER_BYTES = 256 << 10

_ORIGINAL_PARAMETER = re.compile(rb""";\s*x-spam-type\s*=\s*"?original\b""", re.IGNORECASE)
_SUBJECT = re.compile(rb"^subject[ \t]*:(%b)" % FIELD_VALUE, re.I | re.M)
_PREVIOUS_SUBJECT = re.compile(rb"^x-spam-prev-subject:(%b)" % FIELD_VALUE, re.I | re.M)
_SPAM_STATUS = re.compile(rb"^x-spam-status:(%b)" % FIELD_VALUE, re.I | re.M)

_QUALIFIER = (
    r"(?:(?:possibl[ey]|probabl[ey]|suspect(?:ed)?|likely|potential|maybe|high|low)[ _-]?)?"
)
_VERDICT = r"(?:spam(?:verdacht|assassin)?|junk|bulk|phish(?:ing)?|спам)(?:[ _-]?(?:e-?)?mail)?"
_SCORE = r"(?:[ :=_(\[-]{0,3}(?:(?:score|hits|level|high|medium|low)[ :=]{0,2})?[\d./%]{0,20}\)?)"
_TAG_TEXT = rf" ?{_QUALIFIER}{_VERDICT}[?!]{{0,3}}{_SCORE} ?"
_SUBJECT_TAG = re.compile(
    rf"\s*+(?:[\[{{(<]{{1,2}}[*-]{{0,9}}{_TAG_TEXT}[*+-]{{0,30}}[\]}})>]{{1,2}}:?"
    rf"|(?P<delimiter>[*+#=!-])(?P=delimiter){{0,9}}+{_TAG_TEXT}(?P=delimiter)++(?: ?\([\d.]++\))?"
    rf"|{_QUALIFIER}(?-i:SPAM):)\s*+",
    re.IGNORECASE,
)


def restore_original_message(content: Content) -> Content:
    """Return `content` without SpamAssassin's report wrapper and without spam subject tags."""
    root = scan_root_entity(content, 0, len(content))
    for _ in range(MAX_WRAPPER_DEPTH):
        if not (original := _extract_wrapped_message(root)):
            break
        content, root = original, scan_root_entity(original, 0, len(original))
    return _remove_subject_tags(root)


def is_subject_tag(text: str) -> bool:
    """Return whether `restore_original_message` removes all of `text` from a subject."""
    return _SUBJECT_TAG.fullmatch(text) is not None


def _get_header_block(root: Entity) -> bytes:
    return root.buffer[root.start : min(root.header_end, root.start + _MAX_HEADER_BYTES)]


def _extract_wrapped_message(root: Entity) -> bytes | None:
    """Return the message that `report_safe` 1 or 2 attached to `root`, or None."""
    if root.media_type != b"multipart/mixed":
        return None
    # nbmilter scanned the wrapper itself, so it arrived in this form, and may be a forgery.
    if any(b"version=nbmilter" in value for value in _SPAM_STATUS.findall(_get_header_block(root))):
        return None
    parts = iter_leaf_parts(root, is_opaque=lambda part: part.start != root.start)
    for part in islice(parts, _MAX_WRAPPER_PARTS):
        if _ORIGINAL_PARAMETER.search(part.content_type):
            if part.encoding.startswith((b"base64", b"quoted-printable")):
                return b"".join(iter_body_chunks(part))
            return part.buffer[part.body_start : part.end].removesuffix(b"\r")
    return None


def _remove_subject_tags(root: Entity) -> Content:
    headers = _get_header_block(root)
    if not (field := _SUBJECT.search(headers)):
        return root.buffer
    value = tagged_value = field[1].removesuffix(b"\r")
    # With `report_safe 0`, SpamAssassin saves the subject that it rewrites.
    if previous := _PREVIOUS_SUBJECT.search(headers):
        previous_value = previous[1].removesuffix(b"\r")
        if b" ".join(value.split()).endswith(b" ".join(previous_value.split())):
            value = previous_value
    # Undecoded first, which preserves raw 8-bit text in any charset.
    text = _strip_tags(value.decode(errors="surrogateescape"))
    value = text.encode(errors="surrogateescape")
    if b"=?" in value:
        decoded = decode_words(" ".join(value.decode(errors="replace").split()))
        if (stripped := _strip_tags(decoded)) != decoded:
            value = b" =?utf-8?b?%b?=" % base64.b64encode(stripped.strip().encode(errors="replace"))
    if value == tagged_value:
        return root.buffer
    start = root.start + field.start(1)
    return root.buffer[:start] + value + root.buffer[start + len(tagged_value) :]


def _strip_tags(subject: str) -> str:
    offset = 0
    while tag := _SUBJECT_TAG.match(subject, offset):
        offset = tag.end()
    return f" {subject[offset:]}" if offset else subject
