"""Authentication of HTTP requests: by session cookie, or by the token in a digest link."""

import secrets
from typing import NamedTuple

from aiohttp import web

from nbmilter.auth.principal import Principal
from nbmilter.auth.tokens import (
    SESSION_TTL_SECONDS,
    SIGN_IN_TTL_SECONDS,
    TokenPurpose,
    TokenSigner,
    resolve_session_subject,
    revoke_sessions,
)
from nbmilter.errors import PermissionDeniedError
from nbmilter.storage import Store

_SESSION_COOKIE = "nbmilter_session"
_SIGN_IN_HINT = "Run `nbmilter console` on the server, and open the link it prints."


class AuthenticationError(PermissionDeniedError):
    """`hint` tells the user how to obtain valid credentials."""

    def __init__(self, message: str, hint: str) -> None:
        super().__init__(message)
        self.hint = hint


class Session(NamedTuple):
    principal: Principal
    # Every form sends it back: an administrator's CSRF token, or a recipient's link token.
    form_token: str


class Authenticator:
    """Create one per request, so that a rotated secret takes effect at once. All calls block."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.signer = TokenSigner(store)

    def sign_in(self, request: web.Request, response: web.Response) -> None:
        """Verify the sign-in token of `request`, and set a session cookie on `response`."""
        token = request.query.get("token", "")
        subject = self.signer.verify(TokenPurpose.SIGN_IN, token, SIGN_IN_TTL_SECONDS)
        if resolve_session_subject(self._store, subject) is None:
            raise AuthenticationError("This link has expired", _SIGN_IN_HINT)
        cookie = self.signer.sign(TokenPurpose.SESSION, f"{secrets.token_hex(16)} {subject}")
        set_cookie(response, _SESSION_COOKIE, cookie, secure="tls" in request.query)

    def authenticate_administrator(self, request: web.Request, form_token: str) -> Session:
        """Verify the session cookie, and for a POST that `form_token` is its CSRF token."""
        cookie = request.cookies.get(_SESSION_COOKIE, "")
        payload = self.signer.verify(TokenPurpose.SESSION, cookie, SESSION_TTL_SECONDS) or ""
        csrf_token, _, subject = payload.partition(" ")
        if (name := resolve_session_subject(self._store, subject)) is None:
            raise AuthenticationError("Sign in", _SIGN_IN_HINT)
        if request.method == "POST" and not secrets.compare_digest(
            form_token.encode(errors="replace"), csrf_token.encode()
        ):
            raise AuthenticationError(
                "Nothing was changed", "The form is out of date. Reload it, and try again."
            )
        return Session(Principal.for_administrator(name), csrf_token)

    def authenticate_recipient(self, link_token: str, max_age: int) -> Session:
        """Verify the token of a digest link. No cookie is used, so no CSRF token is needed."""
        if (address := self.signer.verify(TokenPurpose.RECIPIENT, link_token, max_age)) is None:
            raise AuthenticationError(
                "This link has expired" if link_token else "This page needs your personal link",
                "A new link can be sent to your mailbox.",
            )
        return Session(Principal.for_recipient(address), link_token)


def end_session(store: Store, principal: Principal, response: web.Response) -> None:
    """Revoke all sessions of `principal`, and delete the session cookie through `response`."""
    revoke_sessions(store, principal.name)
    response.del_cookie(_SESSION_COOKIE, path="")


def set_cookie(response: web.Response, name: str, value: str, *, secure: bool = False) -> None:
    # Without a Path attribute, the browser scopes the cookie to the console's URL prefix.
    response.set_cookie(name, value, path="", httponly=True, samesite="Lax", secure=secure)
