"""What makes later mail resemble a corrected message: its sender or list, and its text."""

import zlib
from typing import NamedTuple

from nbmilter.classifier.analysis import Analysis
from nbmilter.classifier.near_duplicates import compute_sketch
from nbmilter.classifier.sender import MAX_NAME_CHARACTERS, Sender
from nbmilter.mail.parser import ParsedMessage
from nbmilter.util.text import sanitize_text


class CorrectionProfile(NamedTuple):
    """The fields are columns of the table `personal_verdicts`."""

    sender: str
    authentication: int
    is_subscription: bool
    link_domains_hash: int
    sketch: bytes


def build_correction_profile(
    message: ParsedMessage, analysis: Analysis, *, is_spam: bool
) -> CorrectionProfile:
    names, headers = list_sender_names(message, analysis.sender), message.headers
    is_discussion = "list-id" in headers and "list-post" in headers
    sketch = compute_sketch(analysis.features)
    return CorrectionProfile(
        # One spam on a discussion list counts against its author, and not against the list.
        names[1] if is_discussion and not is_spam else names[0],
        int(analysis.source.authentication),
        not is_discussion and ("list-id" in headers or "list-unsubscribe" in headers),
        hash_link_domains(analysis.sender),
        b"" if sketch is None else sketch.tobytes(),
    )


def list_sender_names(message: ParsedMessage, sender: Sender) -> list[str]:
    """Return the names under which a correction applies to `message`, most specific first."""
    address, headers = message.sender_address[:MAX_NAME_CHARACTERS].lower(), message.headers
    names = [address]
    if "list-id" in headers:
        names.insert(0, sender.source_name)
        if "list-post" in headers:
            names.insert(0, f"{address} on {sender.source_name}")
    elif "list-unsubscribe" in headers:
        names.insert(0, f"bulk mail from {sender.source_name}")
    return [name if name.isprintable() else sanitize_text(name) for name in names]


def hash_link_domains(sender: Sender) -> int:
    return zlib.crc32(" ".join(sorted(sender.link_domains)).encode(errors="replace"))
