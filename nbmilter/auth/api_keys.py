"""Creation, verification and revocation of API keys."""

import hashlib
import re
import secrets
import time
from collections.abc import Collection

from nbmilter.auth.principal import Principal
from nbmilter.config.policy import Domain
from nbmilter.enums import ApiScope
from nbmilter.errors import ConflictError, InvalidInputError, NotFoundError
from nbmilter.mail.domains import decode_host
from nbmilter.storage import Store
from nbmilter.storage.api_keys import ApiKey
from nbmilter.util.text import sanitize_text

_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}")
_SECRET_PREFIX = "nbm_"


def create_api_key(
    store: Store, name: str, scopes: Collection[str], domains: Collection[str], created_by: str
) -> tuple[ApiKey, str]:
    """Store a key, and return it with its secret. Empty `scopes` selects all that it may have."""
    if not _NAME_PATTERN.fullmatch(name):
        raise InvalidInputError(
            f"{name[:100]!r} is not a key name: write up to 100 letters, digits, '.', '_' or '-'"
        )
    permitted_scopes = [scope for scope in ApiScope if not (domains and scope is ApiScope.STATUS)]
    if denied_scopes := set(scopes) - set(permitted_scopes):
        raise InvalidInputError(f"the scope {min(denied_scopes)} needs a key for the whole site")
    key = ApiKey(
        name,
        tuple(scope for scope in permitted_scopes if not scopes or scope in scopes),
        tuple(sorted(set(map(_parse_domain, domains)))),
        sanitize_text(created_by),
        time.time(),
    )
    secret = _SECRET_PREFIX + secrets.token_urlsafe(32)
    if not store.api_keys.add_key(key, _hash_secret(secret)):
        raise ConflictError(f"there is already a key named {name}")
    return key, secret


def revoke_api_key(store: Store, name: str) -> None:
    if not store.api_keys.remove_key(sanitize_text(name)):
        raise NotFoundError(f"there is no key named {name}")


def find_api_key(store: Store, secret: str) -> ApiKey | None:
    return store.api_keys.find_key(_hash_secret(secret))


def create_key_principal(key: ApiKey) -> Principal:
    # A recipient's domain may be in ASCII or in Unicode form.
    domains = frozenset((*key.domains, *map(decode_host, key.domains)))
    return Principal(name=f"api:{key.name}", is_administrator=not domains, domains=domains)


def _hash_secret(secret: str) -> str:
    # A secret has 256 random bits, so it needs neither a salt nor a slow hash.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _parse_domain(text: str) -> str:
    try:
        if text.startswith(("*", ".")):
            raise ValueError("a key does not cover subdomains, so name each of them")
        return str(Domain(text))
    except ValueError as error:
        raise InvalidInputError(f"{text[:100]!r} is not valid: {error}") from None
