"""Changes to stored allow and deny entries and to recipient preferences, with authorization."""

import time
from collections.abc import Iterable, Iterator
from typing import get_args

from msgspec.structs import replace

from nbmilter.auth.principal import Principal
from nbmilter.config.aliases import load_alias_resolver
from nbmilter.config.match_lists import normalize_domain
from nbmilter.config.policy import ListEntry
from nbmilter.config.root import Settings
from nbmilter.config.senders import SenderPattern
from nbmilter.config.values import AddressOrDomain, Network
from nbmilter.errors import InvalidInputError, NotFoundError, PermissionDeniedError
from nbmilter.filtering.stored_lists import SITE_SCOPE
from nbmilter.storage import Store
from nbmilter.storage.preferences import (
    DigestFrequency,
    ListName,
    RecipientPreferences,
    StoredEntry,
)
from nbmilter.util.text import sanitize_text

MAX_ENTRIES_PER_RECIPIENT = 1000  # It does not limit an administrator.
MAX_ENTRIES_PER_DOMAIN_PRINCIPAL = 20_000  # Such a principal can name any number of recipients.
_MAX_NAME_CHARACTERS = 320


def parse_pattern(text: str) -> str:
    """Return the stored form of an address, a domain or a network. Raises InvalidInputError."""
    if "@" in text or ListEntry.infer_key(text) == "sender":
        return _parse_name(text, SenderPattern)
    try:
        return str(Network(text))
    except ValueError as error:
        raise InvalidInputError(f"{text[:100]!r} is not a network: {error}") from None


class PreferenceService:
    """Every method blocks. Changes reach all workers within two seconds.

    A `scope` is a recipient's address, which stands for its mailbox, a recipient domain, or "" for
    the site. One outside the principal's access raises PermissionDeniedError.
    """

    def __init__(self, settings: Settings, store: Store, principal: Principal) -> None:
        self._settings = settings
        self._repository = store.preferences
        self._principal = principal

    def add_entry(
        self, list_name: ListName, pattern: str, scope: str, *, is_unauthenticated: bool = False
    ) -> StoredEntry:
        """Store an entry in place of any with that pattern and scope, and return it."""
        (entry,) = self.add_entries([StoredEntry(list_name, pattern, scope, is_unauthenticated)])
        return entry

    def add_entries(self, entries: Iterable[StoredEntry]) -> list[StoredEntry]:
        """Store `entries`, and return them normalized. If one is invalid, none is stored."""
        entries = list(entries)
        scopes = {scope: self.resolve_scope(scope) for scope in {entry.scope for entry in entries}}
        created_by = sanitize_text(self._principal.name)
        entries = [
            replace(
                entry,
                pattern=parse_pattern(entry.pattern),
                scope=scopes[entry.scope],
                created_by=created_by,
                created_at=time.time(),
            )
            for entry in entries
        ]
        if not self._principal.is_administrator:
            for scope in scopes.values():
                stored = self._repository.iter_entries(scope=scope)
                patterns = {each.pattern for each in (*stored, *entries) if each.scope == scope}
                if len(patterns) > MAX_ENTRIES_PER_RECIPIENT:
                    raise InvalidInputError(
                        f"{scope} may have at most {MAX_ENTRIES_PER_RECIPIENT:,} entries"
                    )
        if domains := self._principal.domains:
            entry_count = self._repository.count_entries(domains) + len(entries)
            if entry_count > MAX_ENTRIES_PER_DOMAIN_PRINCIPAL:
                raise InvalidInputError(
                    f"these domains may have at most {MAX_ENTRIES_PER_DOMAIN_PRINCIPAL:,} entries"
                )
        self._repository.put_entries(entries)
        return entries

    def remove_entry(self, list_name: ListName, pattern: str, scope: str) -> None:
        pattern = parse_pattern(pattern)
        removed = [
            self._repository.remove_entry(list_name, pattern, name)
            for name in self._list_stored_scopes(scope)
        ]
        if not any(removed):
            raise NotFoundError(
                f"the store has no {list_name} entry {pattern} for {scope or 'the site'}"
            )

    def list_entries(
        self, list_name: ListName | None = None, scope: str | None = None
    ) -> Iterator[StoredEntry]:
        """Return the entries of `scope`. None, for all scopes, requires an administrator."""
        if scope is None:
            self._principal.require_administrator()
            return self._repository.iter_entries(list_name)
        names = self._list_stored_scopes(scope)
        return (entry for name in names for entry in self._repository.iter_entries(list_name, name))

    def search_entries(
        self, text: str, list_name: ListName | None, *, offset: int, limit: int
    ) -> list[StoredEntry]:
        """Return one page of the entries, of any scope, whose pattern or scope contains `text`."""
        self._principal.require_administrator()
        return self._repository.search_entries(text.lower(), list_name, offset=offset, limit=limit)

    def find_entries(
        self, list_name: ListName, scope: str | None, *, after: tuple[str, str] | None, limit: int
    ) -> list[StoredEntry]:
        """Return one page. `after` is a scope and a pattern. None as `scope` selects all that an
        administrator, or a principal with domains, can access."""
        domains = self._principal.domains
        if scope is not None:
            scope = self.resolve_scope(scope)
        elif not domains:
            self._principal.require_administrator()
        return self._repository.find_entries(
            list_name, scope, domains=domains, after=after, limit=limit
        )

    def get_preferences(self, address: str) -> RecipientPreferences:
        mailbox = self._resolve_mailbox(address)
        return self._repository.get_preferences([mailbox])[mailbox]

    def update_preferences(
        self,
        address: str,
        *,
        is_tag_only: bool | None = None,
        digest_frequency: DigestFrequency | None = None,
    ) -> None:
        """Change the preferences that are not None."""
        mailbox, frequencies = self._resolve_mailbox(address), get_args(DigestFrequency)
        if digest_frequency not in (None, *frequencies):
            raise InvalidInputError(f"digest_frequency must be one of {', '.join(frequencies)}")
        values = {"is_tag_only": is_tag_only, "digest_frequency": digest_frequency}
        if changes := {name: value for name, value in values.items() if value is not None}:
            self._repository.update_preferences(mailbox, **changes)

    def resolve_scope(self, scope: str) -> str:
        """Return the stored form of `scope`."""
        principal = self._principal
        if scope == SITE_SCOPE:
            is_permitted = False
        elif "@" in (scope := _parse_name(scope)):
            scope = load_alias_resolver(self._settings).query_mailbox(scope)
            # Access to an alias gives no access to the mailbox that it delivers to.
            is_permitted = principal.can_access_recipient(scope)
        else:
            is_permitted = scope in principal.domains
        if not (is_permitted or principal.is_administrator):
            raise PermissionDeniedError(f"{principal.name} has no access to these settings")
        return scope

    def _list_stored_scopes(self, scope: str) -> list[str]:
        """Include the address itself, whose entries may be from before it became an alias."""
        return sorted({self.resolve_scope(scope), scope and _parse_name(scope)})

    def _resolve_mailbox(self, address: str) -> str:
        if "@" not in (mailbox := self.resolve_scope(address)):
            raise InvalidInputError(f"expected a recipient's address, not {address!r}")
        return mailbox


def _parse_name(text: str, name_type: type[AddressOrDomain] = AddressOrDomain) -> str:
    try:
        if len(text) > _MAX_NAME_CHARACTERS or not text.isprintable():
            raise ValueError(f"write at most {_MAX_NAME_CHARACTERS} printable characters")
        local_part, separator, domain = name_type(text).rpartition("@")
    except ValueError as error:
        raise InvalidInputError(f"{text[:100]!r} is not valid: {error}") from None
    return f"{local_part}{separator}{normalize_domain(domain)}"
