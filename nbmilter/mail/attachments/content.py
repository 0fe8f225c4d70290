"""What is extracted from attachments, its limits, and its form in a truncated message."""

import binascii
from collections.abc import Sequence

import msgspec

from nbmilter.mail.spool import Content

MAX_TEXT_CHARACTERS = 3_000
MAX_LINKS = 30
MAX_FILE_NAMES = 20
MAX_NAME_CHARACTERS = 200
MAX_RECORD_BYTES = 128 << 10

# Stored training samples contain this prefix, so it must not change.
_RECORD_PREFIX = b"\nnbmilter-attachment-content: "


class AttachmentContent(msgspec.Struct, frozen=True, omit_defaults=True):
    """All strings are untrusted. Stored training samples contain the field names."""

    text: str = ""
    links: tuple[tuple[str, str], ...] = ()  # Target and link text.
    file_names: tuple[str, ...] = ()  # Of the files inside archives and TNEF.
    executable_name: str = ""
    disguised_name: str = ""
    has_password_form: bool = False


NO_CONTENT = AttachmentContent()


def combine_contents(contents: Sequence[AttachmentContent]) -> AttachmentContent:
    """Concatenate `contents` without duplicates, and apply the limits."""
    texts = dict.fromkeys(content.text for content in contents if content.text)
    links = dict.fromkeys(link for content in contents for link in content.links)
    names = dict.fromkeys(
        name[-MAX_NAME_CHARACTERS:] for content in contents for name in content.file_names
    )
    executable_name = next(filter(None, (content.executable_name for content in contents)), "")
    disguised_name = next(filter(None, (content.disguised_name for content in contents)), "")
    return AttachmentContent(
        "\n".join(texts)[:MAX_TEXT_CHARACTERS],
        tuple(links)[:MAX_LINKS],
        tuple(names)[:MAX_FILE_NAMES],
        executable_name[-MAX_NAME_CHARACTERS:],
        disguised_name[-MAX_NAME_CHARACTERS:],
        any(content.has_password_form for content in contents),
    )


def encode_record(content: AttachmentContent) -> bytes:
    """Return `content` as a line for the MIME epilogue, which fingerprints do not cover."""
    return _RECORD_PREFIX + binascii.b2a_base64(msgspec.json.encode(content))


def decode_record(raw: Content) -> AttachmentContent | None:
    """Return the content that `encode_record` appended to `raw`, if any. A sender can forge it."""
    offset = raw.rfind(_RECORD_PREFIX, max(0, len(raw) - MAX_RECORD_BYTES))
    if offset < 0:
        return None
    try:
        encoded = binascii.a2b_base64(raw[offset + len(_RECORD_PREFIX) :])
        return combine_contents([msgspec.json.decode(encoded, type=AttachmentContent)])
    except ValueError, RecursionError, msgspec.DecodeError:
        return None
