"""The key that signs the check results in delivered mail. All hosts and backups share it."""

import secrets

from nbmilter.storage.key_values import KeyValueStore

_KEY_NAME = "check_results_key"


def create_results_key(key_values: KeyValueStore) -> None:
    """Create the key, unless it exists."""
    if not read_results_key(key_values):
        key_values.setdefault(_KEY_NAME, secrets.token_hex(32))


def read_results_key(key_values: KeyValueStore) -> bytes:
    """Return the key, or b"" if no daemon has run yet."""
    return bytes.fromhex(key_values.get(_KEY_NAME) or "")
