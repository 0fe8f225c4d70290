"""DKIM canonicalization (RFC 6376 section 3.4), in time that is linear in the input."""

import asyncio
import hashlib
import re
from typing import NamedTuple

from nbmilter.checks.header_block import normalize_line_endings
from nbmilter.mail.spool import CHUNK_BYTES, Content, release_pages

_SPACE_RUN = re.compile(rb"   *+")  # A literal prefix of two bytes makes the search faster.
_BARE_LF_OR_TRAILING_SPACE = re.compile(rb"\n(?<![^ ]\r\n)")


class BodyHash(NamedTuple):
    digest: bytes
    length: int  # Of the canonical body.


def canonicalize_fields(fields: list[tuple[bytes, bytes]], is_relaxed: bool) -> bytes:
    """Join the canonical `fields`, each a lower-case name and a whole field. No final CRLF."""
    if not is_relaxed:
        return b"\r\n".join([field for _, field in fields])
    lines = [
        name + b":" + field.partition(b":")[2].replace(b"\r\n", b"").strip(b" \t")
        for name, field in fields
    ]
    return _collapse_whitespace(b"\r\n".join(lines))


async def hash_body(content: Content, body_offset: int, is_relaxed: bool) -> BodyHash:
    """Return the SHA-256 of the canonical body. Yields to the event loop between chunks."""
    hasher = BodyHasher(is_relaxed)
    for offset in range(body_offset, len(content), CHUNK_BYTES):
        if offset > body_offset:
            await asyncio.sleep(0)
        hasher.update(content[offset : offset + CHUNK_BYTES])
        release_pages(content)
    return hasher.finalize()


class BodyHasher:
    """Canonicalizes and hashes a body that is split at arbitrary offsets."""

    def __init__(self, is_relaxed: bool) -> None:
        self._is_relaxed = is_relaxed
        self._hash = hashlib.sha256()
        self._length = 0
        self._carry = b""  # A final space or CR, whose meaning depends on the next byte.
        self._deferred_line_count = 0  # CRLFs that are hashed only if text follows.

    def update(self, chunk: bytes) -> None:
        data = self._carry + chunk
        if not self._is_relaxed:
            data = normalize_line_endings(data)
        elif _BARE_LF_OR_TRAILING_SPACE.search(data := _collapse_whitespace(data)):
            data = normalize_line_endings(data).replace(b" \r\n", b"\r\n")
        end = len(data) - data.endswith(b"\r")
        if self._is_relaxed:
            end -= data.endswith(b" ", 0, end)
        data, self._carry = data[:end], data[end:]
        if not data.endswith(b"\r"):
            end = len(data.rstrip(b"\r\n"))
            end = max(end, data.rfind(b"\r\r", end) + 1)  # A bare CR is text.
        if end:
            self._write_text(data[:end])
        self._deferred_line_count += (len(data) - end) // 2

    def finalize(self) -> BodyHash:
        if self._carry.endswith(b"\r"):
            self._write_text(self._carry)
        if self._length or not self._is_relaxed:
            self._hash.update(b"\r\n")
            self._length += 2
        return BodyHash(self._hash.digest(), self._length)

    def _write_text(self, text: bytes) -> None:
        self._length += 2 * self._deferred_line_count + len(text)
        while line_count := min(self._deferred_line_count, CHUNK_BYTES):
            self._hash.update(b"\r\n" * line_count)
            self._deferred_line_count -= line_count
        self._hash.update(text)


def _collapse_whitespace(data: bytes) -> bytes:
    return _SPACE_RUN.sub(b" ", data.replace(b"\t", b" "))
