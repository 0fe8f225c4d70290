"""The keyed hashes that stand for correspondents. Stored rows depend on every detail of them."""

import hashlib
import re
from collections.abc import Iterator

from nbmilter.mail.domains import decode_host, get_organizational_domain, normalize_host
lazy from nbmilter.mail.confusables import compute_skeleton
lazy from nbmilter.mail.correspondence import OutgoingMessage

_MAX_TEXT_CHARACTERS = 254
_WORD = re.compile(r"\w+")


def normalize_address(address: str) -> str:
    """Return `address` in lower case, with an ASCII domain and without quotes or a +extension."""
    local_part, _, domain = address[:_MAX_TEXT_CHARACTERS].lower().rpartition("@")
    local_part = local_part.strip('"')
    return f"{local_part.partition('+')[0] or local_part}@{normalize_host(domain)}"


def normalize_display_name(name: str) -> str:
    """Return a form that ignores word order and punctuation, or "" for fewer than two words.

    A single word, such as "Support" or a first name, identifies nobody.
    """
    words = _WORD.findall(compute_skeleton(name[:_MAX_TEXT_CHARACTERS]))
    return " ".join(sorted(words)) if len(words) > 1 else ""


def get_registered_domain(host: str) -> str:
    return get_organizational_domain(host[:_MAX_TEXT_CHARACTERS])


def compute_domain_skeleton(domain: str) -> str:
    return compute_skeleton(decode_host(domain))


def compute_hash(key: bytes, *fields: str) -> int:
    """Return a signed 64-bit hash of `fields`, the first of which names the kind of record."""
    data = "\0".join(fields).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=8, key=key).digest(), signed=True)


def iter_message_hashes(key: bytes, outgoing: OutgoingMessage) -> Iterator[tuple[int, bool]]:
    """Yield each hash to record for `outgoing`, and whether it is that of a Message-ID."""
    users = set(map(normalize_address, outgoing.user_addresses))
    reply_users = users.union(map(normalize_address, outgoing.reply_addresses))
    if name := normalize_display_name(outgoing.display_name):
        yield compute_hash(key, "name", name), False
    for address in set(map(normalize_address, outgoing.recipients)) - users:
        domain = get_registered_domain(address.rpartition("@")[2])
        yield compute_hash(key, "address", address), False
        yield compute_hash(key, "domain", domain), False
        yield compute_hash(key, "skeleton", compute_domain_skeleton(domain)), False
        for user in users:
            yield compute_hash(key, "correspondent", user, address), False
        for user in reply_users if outgoing.message_id else ():
            yield compute_hash(key, "message", user, address, outgoing.message_id), True
