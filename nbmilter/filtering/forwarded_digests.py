"""Recognizes a forwarded digest, so that the spam subjects that it lists are not scored.

Each passage of a digest ends in a signature of its letters and digits and of the digest's
recipient, which survives quoting, wrapping and conversion between HTML and text. Only passages
with a valid signature are exempt from scoring, so a signature is of no use for any other content.
"""

import dataclasses
import hmac
import re
from collections.abc import Iterator
from typing import Self

from msgspec import Struct

from nbmilter.config.root import Settings
from nbmilter.mail.correspondence import parse_addresses
from nbmilter.mail.envelope import Envelope
from nbmilter.mail.html.extraction import parse_html
from nbmilter.mail.links import Link
from nbmilter.mail.mime_scanner import iter_body_chunks, iter_leaf_parts, scan_root_entity
from nbmilter.mail.parameters import parse_charset
from nbmilter.mail.parser import MAX_PART_CHARACTERS, ParsedMessage
from nbmilter.mail.text import collapse_whitespace, decode_text
from nbmilter.mail.truncation import MAX_MESSAGE_BYTES, MAX_TEXT_CHARACTERS
lazy from nbmilter.auth.tokens import read_digest_key
lazy from nbmilter.storage import Store

# The number of signed characters, then 48 bits of their HMAC.
_SIGNATURE = re.compile(r"ref-([0-9a-f]{3})[0-9a-f]{12}")
_SIGNED_CHARACTER = re.compile(r"[^\W_]")
_DIGEST_SUBJECT = re.compile(r"(?:\w{1,4}: ?)*+(?:Summary: )?[\d,]++ messages? held as spam")
_LINK_LABEL = re.compile(r"Review(?: or release)?|All your quarantined mail")


class DigestKey(Struct, frozen=True):
    """The `SnapshotPart` with the key of digest signatures. Empty until the site has a secret."""

    key: bytes = b""

    def refresh(self, store: Store, settings: Settings) -> Self:
        key = read_digest_key(store) if settings.digest.sender or settings.digest.summary else b""
        return self if key == self.key else type(self)(key)


def sign_passage(key: bytes, address: str, text: str) -> str:
    """Return the signature that follows `text` in the digest for `address`."""
    characters = "".join(_SIGNED_CHARACTER.findall(text))[-0xFFF:]
    signed_bytes = f"{address.lower()}\n{characters}".encode(errors="replace")
    return f"ref-{len(characters):03x}{hmac.digest(key, signed_bytes, 'sha256')[:6].hex()}"


def has_digest_signature(message: ParsedMessage) -> bool:
    """Return whether `message` has anything in the form of a signature, valid or not."""
    return _SIGNATURE.search(message.text) is not None


def remove_digest(
    message: ParsedMessage, key: bytes, address: str, base_url: str
) -> ParsedMessage | None:
    """Return `message` without the digest for `address`, or None if it has no such passage."""
    url_prefix = f"{base_url}/my/"
    digest_url = re.compile(rf"{re.escape(url_prefix)}(?:message)?\?token=[\w.&=-]*+", re.ASCII)
    texts, links, is_recognized = [], list(message.links), False
    for text, part_links in _iter_text_parts(message.source):
        segments = list(_iter_unsigned_text(text, key, address))
        is_recognized |= sum(map(len, segments)) < len(text)
        segments = [_LINK_LABEL.sub("", digest_url.sub("", segment)) for segment in segments]
        if remainder := " ".join(filter(_SIGNED_CHARACTER.search, segments)):
            texts.append(collapse_whitespace(remainder, MAX_PART_CHARACTERS))
        links += part_links
    if not is_recognized:
        return None
    # The parser's text limit may have truncated a link inside the prefix.
    links = [
        link
        for link in dict.fromkeys(links)
        if not link.target.startswith(url_prefix) and not url_prefix.startswith(link.target)
    ]
    return dataclasses.replace(
        message,
        subject="" if _DIGEST_SUBJECT.fullmatch(message.subject) else message.subject,
        text="\n".join(texts)[:MAX_TEXT_CHARACTERS],
        links=links,
        markup=message.markup if links or message.image_hosts else "",
    )


def _iter_text_parts(source: bytes) -> Iterator[tuple[str, list[Link]]]:
    """Yield the whole visible text of each part, HTML first, with the links of HTML parts."""
    parts = iter_leaf_parts(scan_root_entity(source, 0, len(source)))
    for part in sorted(parts, key=lambda part: part.media_type != b"text/html"):
        if part.media_type.startswith(b"text/"):
            charset = parse_charset(part.content_type.decode("latin-1"))
            text, links = decode_text(b"".join(iter_body_chunks(part)), charset), list[Link]()
            if part.media_type == b"text/html":
                html = parse_html(text, MAX_MESSAGE_BYTES)
                text, links = html.text, html.links
            yield text, links


def _iter_unsigned_text(text: str, key: bytes, address: str) -> Iterator[str]:
    start = 0
    for signature in _SIGNATURE.finditer(text):
        characters = _SIGNED_CHARACTER.finditer(text, start, signature.start())
        offsets = [match.start() for match in characters][-int(signature[1], 16) :]
        passage_start = offsets[0] if offsets else signature.start()
        expected = sign_passage(key, address, text[passage_start : signature.start()])
        is_valid = hmac.compare_digest(expected, signature[0])
        yield text[start : passage_start if is_valid else signature.end()]
        start = signature.end()
    yield text[start:]


def list_digest_owners(
    envelope: Envelope | None, message: ParsedMessage, *, is_author_proven: bool
) -> set[str]:
    """Return the addresses whose digests `message` may contain: its author and sole recipient."""
    if envelope is None:
        recipients = set(parse_addresses(message, "to", "cc"))
    else:
        recipients = {recipient.address for recipient in envelope.recipients}
    owners = recipients if len(recipients) == 1 else set()
    return owners | {message.sender_address} if is_author_proven else owners
