"""Bypass tokens, with which mail that nbmilter sends bypasses its own milter.

A token is an expiry time and an HMAC of it and the envelope. The key is a file in `state_dir`, so
issuing or verifying a token makes no database call.
"""

import hmac
import re
import secrets
import time

from nbmilter.mail.envelope import Envelope
from nbmilter.storage.database import Database
from nbmilter.storage.key_values import KeyValueStore
from nbmilter.util.files import lock_file, write_durably

TOKEN_TTL_SECONDS = 600

_KEY_BYTES = 32
_SHARED_KEY_NAME = "bypass_token_key"
_TOKEN = re.compile(r"([0-9a-f]{12})([0-9a-f]{64})")
# Postfix removes some of these from an address before it shows the address to a milter.
_QUOTING = re.compile(r'["\\\s]')


class BypassTokens:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._key_path = database.state_dir / "bypass-token.key"

    def issue_token(self, envelope: Envelope) -> str:
        """Return a token for the sender and recipients of `envelope`. May create the key file."""
        expiry = f"{int(time.time()) + TOKEN_TTL_SECONDS:012x}"
        return expiry + _compute_signature(self._read_or_create_key(), expiry, envelope)

    def verify_token(self, token: str, envelope: Envelope) -> bool:
        """Return whether `token` was issued for `envelope` and has not expired. Writes nothing."""
        match = _TOKEN.fullmatch(token)
        if not match or int(match[1], 16) < time.time() or not (key := self._read_key()):
            return False
        return hmac.compare_digest(match[2], _compute_signature(key, match[1], envelope))

    def synchronize_key(self) -> None:
        """Give all hosts of a shared database one key, so that each accepts the others' tokens."""
        key = self._read_or_create_key()
        if self._database.is_shared:
            key_values = KeyValueStore(self._database)
            shared_key = bytes.fromhex(
                key_values.get(_SHARED_KEY_NAME)
                or key_values.setdefault(_SHARED_KEY_NAME, key.hex())
            )
            if shared_key != key:
                write_durably(self._key_path, [shared_key])

    def _read_key(self) -> bytes | None:
        """Return None if the key file is missing or truncated."""
        try:
            key = self._key_path.read_bytes()
        except FileNotFoundError:
            return None
        return key if len(key) == _KEY_BYTES else None

    def _read_or_create_key(self) -> bytes:
        if key := self._read_key():
            return key
        with lock_file(self._key_path.with_suffix(".lock")):
            if not (key := self._read_key()):
                key = secrets.token_bytes(_KEY_BYTES)
                write_durably(self._key_path, [key])
        return key


def _compute_signature(key: bytes, expiry: str, envelope: Envelope) -> str:
    addresses = (_QUOTING.sub("", item.address) for item in (envelope.sender, *envelope.recipients))
    signed_text = "\n".join((expiry, *addresses))
    return hmac.digest(key, signed_text.encode(errors="surrogateescape"), "sha256").hex()
