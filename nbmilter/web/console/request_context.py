"""One authenticated console request: its principal, its fields, and helpers for the response."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from typing import Literal
from urllib.parse import parse_qsl, urlencode

from aiohttp import web
from multidict import MultiDict

from nbmilter.auth.principal import Principal
from nbmilter.auth.tokens import TokenPurpose, TokenSigner
from nbmilter.config.root import Settings
from nbmilter.errors import InvalidInputError
from nbmilter.filtering.preference_service import PreferenceService
from nbmilter.filtering.thresholds import classify_score
from nbmilter.quarantine.service import QuarantineService
from nbmilter.storage import Store
from nbmilter.storage.model_file import ReloadableModel
from nbmilter.storage.quarantine.messages import QuarantinedMessage
from nbmilter.training.service import TrainingService
from nbmilter.util.text import sanitize_text
from nbmilter.web.authentication import set_cookie
from nbmilter.web.console.responses import create_redirect, render_template

PAGE_SIZE = 50
# All routes for recipients have this prefix, so a reverse proxy can publish only those.
RECIPIENT_PATH_PREFIX = "/my/"

_FLASH_COOKIE = "nbmilter_notice"
_FLASH_TTL_SECONDS = 60
_UNDO_ENTRY = "undo"  # In the flash cookie, in place of a message's level.
_CONSOLE_URL = re.compile(r"\./[a-z]*(\?[!-~]*)?")
# Exceeds the length of any valid value, so that a truncated value is still rejected as too long.
_MAX_FIELD_LENGTH = 20_000

type FlashMessage = tuple[Literal["success", "info", "error"], str]


@dataclass(frozen=True)
class RequestContext:
    """All URLs that it builds are relative, so the console works under any reverse proxy path."""

    request: web.Request
    fields: MultiDict[str]  # From the query string, or from the form of a POST.
    settings: Settings
    store: Store
    model: ReloadableModel
    signer: TokenSigner
    principal: Principal
    form_token: str

    @property
    def is_recipient(self) -> bool:
        return not self.principal.is_administrator

    @property
    def quarantine_service(self) -> QuarantineService:
        return QuarantineService(self.settings, self.store, self.principal)

    @property
    def training_service(self) -> TrainingService:
        return TrainingService(self.settings, self.store, self.principal)

    @property
    def preference_service(self) -> PreferenceService:
        return PreferenceService(self.settings, self.store, self.principal)

    def find_leased_ids(self, messages: Iterable[QuarantinedMessage]) -> set[str]:
        """Return the ids of the `messages` that are being released to all of their recipients."""
        recipients = {message.id: message.recipients for message in messages}
        leases = self.store.quarantine.find_leased_recipients(recipients)
        return {
            quarantine_id
            for quarantine_id, addresses in recipients.items()
            if all((quarantine_id, address) in leases for address in addresses)
        }

    def get_text(self, name: str) -> str:
        return self.fields.get(name, "").strip()

    def get_choice(self, name: str, choices: Collection[str]) -> str:
        """Return the field `name`, which must be in `choices`. The first choice is the default."""
        if (value := self.get_text(name) or next(iter(choices))) not in choices:
            raise InvalidInputError(f"{name} can't be {value!r}")
        return value

    def get_integer(self, name: str) -> int | None:
        if (value := self.get_text(name)) and not (value.isdecimal() and len(value) < 19):
            raise InvalidInputError(f"{name} must be a non-negative integer of at most 18 digits")
        return int(value) if value else None

    def get_score(self, name: str) -> float | None:
        if not (value := self.get_text(name)):
            return None
        with suppress(ValueError):
            if 0 <= (score := float(value.replace(",", "."))) <= 10:
                return score
        raise InvalidInputError(f"{name} is {value!r}, expected a score from 0 to 10")

    def get_day_start(self, name: str, *, offset_days: int = 0) -> float | None:
        """Return the timestamp of local midnight, `offset_days` after the date in field `name`."""
        if not (value := self.get_text(name)):
            return None
        try:
            day = date.fromisoformat(value) + timedelta(days=offset_days)
            return datetime(day.year, day.month, day.day).timestamp()
        except ValueError, OverflowError:
            message = f"{name} is {value!r}, expected a date such as 2026-03-31"
            raise InvalidInputError(message) from None

    def get_console_url(self, name: str) -> str | None:
        """Return the URL in field `name`, or None if it points outside the console."""
        url = self.get_text(name)
        return url if _CONSOLE_URL.fullmatch(url) else None

    def build_url(self, page: str, /, **fields: object) -> str:
        if self.is_recipient:
            fields = {"token": self.form_token, **fields}
        query = urlencode(
            {name: value for name, value in fields.items() if value not in ("", None)}
        )
        return f"./{page}?{query}" if query else f"./{page}"

    def build_current_url(self, /, **overrides: object) -> str:
        """Return the URL of this page, with `overrides` applied to its query."""
        return self.build_url(self.request.path.rpartition("/")[2], **{**self.fields, **overrides})

    def render_page(self, template: str, status: int = 200, /, **variables: object) -> web.Response:
        """Render `template`, and consume any pending flash messages."""
        cookie = self.request.cookies.get(_FLASH_COOKIE, "")
        payload = self.signer.verify(TokenPurpose.FLASH_MESSAGE, cookie, _FLASH_TTL_SECONDS)
        flash_entries = json.loads(payload or "[]")
        response = render_template(
            template,
            status,
            context=self,
            settings=self.settings,
            flash_messages=[entry for entry in flash_entries if entry[0] != _UNDO_ENTRY],
            undo_fields=[value for kind, value in flash_entries if kind == _UNDO_ENTRY],
            classify_score=classify_score,
            **variables,
        )
        if cookie:
            response.del_cookie(_FLASH_COOKIE, path="")
        return response

    def redirect_to_first_page(self) -> web.Response:
        """For a later page of a list that has become empty. Pending flash messages remain."""
        return create_redirect(self.build_current_url(after=None))

    def redirect_back(
        self,
        *flash_messages: FlashMessage,
        field: str = "back",
        undo_fields: Sequence[tuple[str, str]] = (),
    ) -> web.Response:
        """Redirect to the URL in the form's `field`.

        That page displays `flash_messages`, and an Undo button that submits any `undo_fields`.
        """
        response = create_redirect(self.get_console_url(field) or self.build_url(""))
        # Truncated to fit in a cookie.
        messages = [(level, sanitize_text(text, 250)) for level, text in flash_messages[:4]]
        payload = json.dumps(
            [*messages, *((_UNDO_ENTRY, field) for field in undo_fields)], ensure_ascii=False
        )
        set_cookie(response, _FLASH_COOKIE, self.signer.sign(TokenPurpose.FLASH_MESSAGE, payload))
        return response


# Set once the request is authenticated.
CONTEXT_KEY = web.RequestKey("context", RequestContext)


async def read_fields(request: web.Request) -> MultiDict[str]:
    """Return the sanitized form fields of a POST, or else the query parameters."""
    if request.method != "POST":
        query = request.rel_url.raw_query_string
    elif request.content_type == "application/x-www-form-urlencoded":
        query = (await request.read()).decode(errors="replace")
    else:
        raise InvalidInputError("the Content-Type must be application/x-www-form-urlencoded")
    pairs = parse_qsl(query, keep_blank_values=True)
    return MultiDict((name, sanitize_text(value, _MAX_FIELD_LENGTH)) for name, value in pairs)
