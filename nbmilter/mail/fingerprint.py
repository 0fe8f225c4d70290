"""Message fingerprints, which identify a message across mailboxes and file formats."""

import hashlib
import unicodedata

from nbmilter.mail.parser import ParsedMessage

# Delivery adds or rewrites the other headers.
_AUTHOR_HEADERS = ("from", "to", "cc", "subject", "date", "message-id")


def compute_fingerprint(message: ParsedMessage) -> str:
    """Return a hex digest of `message` that does not depend on its route or file format."""
    fields = [" ".join(" ".join(message.headers.get(name, ())).split()) for name in _AUTHOR_HEADERS]
    visible_text, links, attachments = message.fingerprint_content
    fields += [visible_text, message.markup]
    fields += [link.target for link in links]
    fields += [f"{name} {media_type}" for name, media_type in attachments]
    text = unicodedata.normalize("NFC", "\0".join(fields))
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=16).hexdigest()
