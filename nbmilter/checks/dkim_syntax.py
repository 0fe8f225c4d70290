"""DKIM-Signature fields and key records (RFC 6376 sections 3.5 and 3.6, RFC 8301, RFC 8463)."""

import binascii
import re
from typing import NamedTuple

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey
from cryptography.hazmat.primitives.serialization import load_der_public_key
from msgspec import Struct

from nbmilter.checks.caching import cache_parser
from nbmilter.checks.names import normalize_domain
from nbmilter.mail.check_results import DkimResult, is_subdomain

MAX_SIGNATURE_BYTES = 16 * 1024
MIN_RSA_BITS = 1024
MAX_RSA_BITS = 8192
MAX_RSA_EXPONENT_BITS = 64

_WHITESPACE = " \t\r\n"
_REQUIRED_TAGS = frozenset(("v", "a", "b", "bh", "d", "h", "s"))
_KEY_TYPES = frozendict({"rsa-sha256": "rsa", "ed25519-sha256": "ed25519"})
_CANONICALIZATION = re.compile(r"(simple|relaxed)(?:/(simple|relaxed))?")
_SIGNATURE_VALUE = re.compile(rb";[ \t\r\n]*+b[ \t\r\n]*+=([^;]*+)")
_NUMBER = re.compile(r"[0-9]{1,76}")


class Signature(Struct, frozen=True):
    domain: str
    selector: str
    algorithm: str
    identity_domain: str
    signed_fields: tuple[tuple[bytes, int], ...]  # Each name, and its occurrence from the bottom.
    is_header_relaxed: bool
    is_body_relaxed: bool
    body_length: int | None
    body_digest: bytes
    value: bytes
    unsigned_field: bytes  # The field with an empty b=.

    @property
    def key_name(self) -> str:
        return f"{self.selector}._domainkey.{self.domain}"

    @property
    def key_type(self) -> str:
        return _KEY_TYPES[self.algorithm]


class Key(NamedTuple):
    public_key: RSAPublicKey | Ed25519PublicKey
    key_type: str
    is_strict: bool  # t=s: i= may not be a subdomain of d=.


class _SyntaxError(Exception):
    """Its message is stored as a reason, so it has no text from the sender."""


def parse_signature(field: bytes, current_time: float) -> Signature | DkimResult:
    """Return the signature in `field`, or the permerror that makes a key look-up needless."""
    domain = selector = ""
    try:
        if len(field) > MAX_SIGNATURE_BYTES:
            raise _SyntaxError(f"signature exceeds {MAX_SIGNATURE_BYTES} bytes")
        tags = _parse_tags(field.partition(b":")[2].decode(errors="replace"))
        domain, selector = normalize_domain(tags.get("d", "")), normalize_domain(tags.get("s", ""))
        return _build_signature(field, tags, domain, selector, current_time)
    except _SyntaxError as error:
        return DkimResult("permerror", domain, selector, reason=str(error))


@cache_parser
def parse_key(text: str) -> Key | str:
    """Return the key in the TXT record `text`, or the reason why it is unusable."""
    try:
        tags = _parse_tags(text)
        if tags.get("v", "DKIM1") != "DKIM1" or "p" not in tags:
            return "not a key record"
        if not tags["p"]:
            return "key revoked"
        if "sha256" not in _split_list(tags.get("h", "sha256")):
            return "key does not allow sha256"
        if {"*", "email"}.isdisjoint(_split_list(tags.get("s", "*"))):
            return "key is not for email"
        key_type = tags.get("k", "rsa").lower()
        public_key = _load_public_key(key_type, _decode_base64(tags["p"]))
    except _SyntaxError as error:
        return str(error)
    except ValueError, UnsupportedAlgorithm:
        return "invalid key data"
    return Key(public_key, key_type, "s" in _split_list(tags.get("t", "")))


def _load_public_key(key_type: str, data: bytes) -> RSAPublicKey | Ed25519PublicKey:
    if key_type == "ed25519":
        return Ed25519PublicKey.from_public_bytes(data)
    if key_type != "rsa" or not isinstance(key := load_der_public_key(data), RSAPublicKey):
        raise _SyntaxError("unsupported key type")
    if not MIN_RSA_BITS <= key.key_size <= MAX_RSA_BITS:
        raise _SyntaxError(f"key has {key.key_size} bits, expected {MIN_RSA_BITS}-{MAX_RSA_BITS}")
    if key.public_numbers().e.bit_length() > MAX_RSA_EXPONENT_BITS:
        raise _SyntaxError(f"key exponent exceeds {MAX_RSA_EXPONENT_BITS} bits")
    return key


def _build_signature(
    field: bytes, tags: dict[str, str], domain: str, selector: str, current_time: float
) -> Signature:
    if not tags.keys() >= _REQUIRED_TAGS:
        raise _SyntaxError("required tag missing")
    if tags["v"] != "1":
        raise _SyntaxError("unsupported version")
    if "." not in domain or not selector:
        raise _SyntaxError("invalid domain or selector")
    if (algorithm := tags["a"].lower()) not in _KEY_TYPES:
        raise _SyntaxError("unsupported algorithm")  # Includes rsa-sha1, by RFC 8301.
    if not (canonicalization := _CANONICALIZATION.fullmatch(tags.get("c", "simple").lower())):
        raise _SyntaxError("unsupported canonicalization")
    if "q" in tags and "dns/txt" not in _split_list(tags["q"]):
        raise _SyntaxError("unsupported query method")
    signed_fields = _parse_signed_fields(tags["h"])
    if (b"from", 1) not in signed_fields:
        raise _SyntaxError("From is not signed")
    identity_domain = normalize_domain(tags["i"].rpartition("@")[2]) if "i" in tags else domain
    if not is_subdomain(identity_domain, domain):
        raise _SyntaxError("identity is outside the signing domain")
    signing_time, expiry_time = _parse_number(tags, "t"), _parse_number(tags, "x")
    if expiry_time is not None and expiry_time < max(current_time, signing_time or 0):
        raise _SyntaxError("signature expired")
    return Signature(
        domain,
        selector,
        algorithm,
        identity_domain,
        signed_fields,
        canonicalization[1] == "relaxed",
        canonicalization[2] == "relaxed",
        _parse_number(tags, "l"),
        _decode_base64(tags["bh"]),
        _decode_base64(tags["b"]),
        _remove_signature_value(field),
    )


@cache_parser
def _parse_signed_fields(text: str) -> tuple[tuple[bytes, int], ...]:
    signed_fields = []
    counts: dict[bytes, int] = {}
    for name in b"".join(text.encode().lower().split()).split(b":"):
        counts[name] = counts.get(name, 0) + 1
        signed_fields.append((name, counts[name]))
    return tuple(signed_fields)


def _remove_signature_value(field: bytes) -> bytes:
    """Return `field`, which has a b= tag, without that tag's value."""
    match = _SIGNATURE_VALUE.search(field.replace(b":", b";", 1))
    assert match
    return field[: match.start(1)] + field[match.end(1) :]


def _parse_tags(text: str) -> dict[str, str]:
    tags = {}
    for item in text.split(";"):
        name, equals_sign, value = item.partition("=")
        name = name.strip(_WHITESPACE)
        if equals_sign and name not in tags:
            tags[name] = value.strip(_WHITESPACE)
        elif name or equals_sign:
            raise _SyntaxError("invalid or duplicate tag")
    return tags


def _split_list(value: str) -> list[str]:
    return [item.strip(_WHITESPACE) for item in value.lower().split(":")]


def _parse_number(tags: dict[str, str], name: str) -> int | None:
    if name not in tags:
        return None
    if not _NUMBER.fullmatch(tags[name]):
        raise _SyntaxError(f"tag {name} is not a number")
    return int(tags[name])


def _decode_base64(value: str) -> bytes:
    data = value.encode().translate(None, b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(data + b"=" * (-len(data) % 4), strict_mode=True)
    except binascii.Error:
        raise _SyntaxError("invalid base64") from None
