"""Signed, expiring tokens for console sessions, sign-in links and digest links."""

import hmac
import secrets
from enum import Enum

from itsdangerous import BadData, URLSafeTimedSerializer

from nbmilter.config.root import Settings
from nbmilter.storage import Store

SIGN_IN_TTL_SECONDS = 15 * 60
SESSION_TTL_SECONDS = 12 * 3600

_SECRET_KEY = "signing_secret"
_SIGN_OUT_KEY = "last_sign_out {}"


class TokenPurpose(Enum):
    """The signing salt. A token that is signed for one purpose is invalid for any other."""

    SIGN_IN = "sign-in"
    SESSION = "session"
    RECIPIENT = "recipient"
    FLASH_MESSAGE = "notice"


class TokenSigner:
    """Signs with the site's secret, which is in the store so that all hosts share it."""

    def __init__(self, store: Store) -> None:
        self._secret = store.key_values.get(_SECRET_KEY) or store.key_values.setdefault(
            _SECRET_KEY, _generate_secret()
        )

    def sign(self, purpose: TokenPurpose, text: str) -> str:
        return self._create_serializer(purpose).dumps(text)

    def verify(self, purpose: TokenPurpose, token: str, max_age: int) -> str | None:
        """Return the signed text, or None if `token` is invalid or over `max_age` seconds old."""
        try:
            return str(self._create_serializer(purpose).loads(token, max_age))
        except BadData, UnicodeError:
            return None

    @property
    def digest_key(self) -> bytes:
        """The key that signs the passages of a digest."""
        return _derive_digest_key(self._secret)

    def _create_serializer(self, purpose: TokenPurpose) -> URLSafeTimedSerializer:
        return URLSafeTimedSerializer(self._secret, salt=purpose.value)


def read_digest_key(store: Store) -> bytes:
    """Return `TokenSigner.digest_key`, or b"" if there is no secret yet. Writes nothing."""
    secret = store.key_values.get(_SECRET_KEY)
    return _derive_digest_key(secret) if secret else b""


def _derive_digest_key(secret: str) -> bytes:
    return hmac.digest(secret.encode(), b"digest passage", "sha256")


def revoke_all_tokens(store: Store) -> None:
    """Rotate the signing secret, which invalidates all sessions, sign-in and digest links."""
    store.key_values.set(_SECRET_KEY, _generate_secret())


def revoke_sessions(store: Store, name: str) -> None:
    """Invalidate the sessions and sign-in links of the administrator `name`."""
    store.key_values.set(_SIGN_OUT_KEY.format(name), _generate_secret())


def get_session_subject(store: Store, name: str) -> str:
    """Return the payload of a sign-in or session token, valid until `name` next signs out."""
    return f"{store.key_values.get(_SIGN_OUT_KEY.format(name)) or 'never'} {name}"


def resolve_session_subject(store: Store, subject: str | None) -> str | None:
    """Return the administrator's name, or None if `subject` is missing or revoked."""
    name = (subject or "").partition(" ")[2]
    return name if subject and subject == get_session_subject(store, name) else None


def create_sign_in_link(
    settings: Settings, store: Store, name: str = "administrator", *, local: bool = False
) -> str:
    """Return a console URL. Changes made in its session are recorded under `name`."""
    url = settings.http.local_url if local else settings.http.base_url or settings.http.local_url
    # A reverse proxy may terminate TLS, so only the URL tells whether the cookie can be Secure.
    tls_parameter = "tls=1&" if url.lower().startswith("https:") else ""
    token = TokenSigner(store).sign(TokenPurpose.SIGN_IN, get_session_subject(store, name))
    return f"{url}/sign-in?{tls_parameter}token={token}"


def _generate_secret() -> str:
    return secrets.token_hex(32)
