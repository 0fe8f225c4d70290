"""DKIM verification (RFC 6376 section 6)."""

import binascii
import hashlib
import time

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.padding import PKCS1v15
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey
from cryptography.hazmat.primitives.hashes import SHA256

from nbmilter.checks.canonicalization import BodyHash, canonicalize_fields, hash_body
from nbmilter.checks.dkim_syntax import Key, Signature, parse_key, parse_signature
from nbmilter.checks.header_block import HeaderBlock
from nbmilter.checks.resolver import DnsSession
from nbmilter.mail.check_results import DkimResult, Outcome
from nbmilter.mail.spool import Content

MAX_SIGNATURES = 8
MAX_KEY_RECORDS = 4

_RSA_PARAMETERS = (PKCS1v15(), SHA256())


class DkimCheck:
    """Verifies the first MAX_SIGNATURES signatures. Construction starts the key look-ups."""

    def __init__(self, dns: DnsSession, header: HeaderBlock) -> None:
        self._dns = dns
        self._header = header
        self._body_hashes: dict[bool, BodyHash] = {}
        fields = header.fields.get(b"dkim-signature", [])[:MAX_SIGNATURES]
        self._signatures = [parse_signature(field, time.time()) for field in fields]
        for signature in self._signatures:
            if isinstance(signature, Signature):
                dns.start_lookup(signature.key_name, "TXT")

    async def verify(self, content: Content) -> tuple[DkimResult, ...]:
        """Return a result for each signature. `content` is the whole message."""
        results = []
        for signature in self._signatures:
            if isinstance(signature, DkimResult):
                results.append(signature)
                continue
            outcome, reason = await self._verify_signature(signature, content)
            prefix = binascii.b2a_base64(signature.value[:6], newline=False).decode()
            results.append(
                DkimResult(
                    outcome,
                    signature.domain,
                    signature.selector,
                    signature.algorithm,
                    prefix,
                    reason,
                )
            )
        return tuple(results)

    async def _verify_signature(
        self, signature: Signature, content: Content
    ) -> tuple[Outcome, str]:
        is_relaxed = signature.is_body_relaxed
        if is_relaxed not in self._body_hashes:
            body_offset = len(self._header.raw)
            self._body_hashes[is_relaxed] = await hash_body(content, body_offset, is_relaxed)
        body = self._body_hashes[is_relaxed]
        if signature.body_length is not None and signature.body_length < body.length:
            return "policy", "body length limit leaves text unsigned"
        if body.digest != signature.body_digest or signature.body_length not in (None, body.length):
            return "fail", "body hash mismatch"

        answer = await self._dns.lookup(signature.key_name, "TXT")
        if answer.status == "failure":
            return "temperror", "key query failed"
        failure: tuple[Outcome, str] = ("permerror", "no key")
        for key in map(parse_key, answer.records[:MAX_KEY_RECORDS]):
            if isinstance(key, str):
                reason = key
            elif key.key_type != signature.key_type:
                reason = "key type does not match the algorithm"
            elif key.is_strict and signature.identity_domain != signature.domain:
                reason = "key does not allow subdomains"
            elif _is_valid_signature(key, signature.value, self._build_signed_data(signature)):
                return "pass", ""
            else:
                failure = ("fail", "signature mismatch")
                continue
            if failure[0] != "fail":
                failure = ("permerror", reason)
        return failure

    def _build_signed_data(self, signature: Signature) -> bytes:
        """Select each signed field from the bottom up. A name with no field left adds nothing."""
        fields = self._header.fields
        selected_fields = [
            (name, fields[name][-occurrence])
            for name, occurrence in signature.signed_fields
            if name in fields and occurrence <= len(fields[name])
        ]
        selected_fields.append((b"dkim-signature", signature.unsigned_field))
        return canonicalize_fields(selected_fields, signature.is_header_relaxed)


def _is_valid_signature(key: Key, value: bytes, signed_data: bytes) -> bool:
    try:
        if isinstance(key.public_key, RSAPublicKey):
            key.public_key.verify(value, signed_data, *_RSA_PARAMETERS)
        else:
            key.public_key.verify(value, hashlib.sha256(signed_data).digest())
    except InvalidSignature, ValueError:
        return False
    return True
