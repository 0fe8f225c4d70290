"""The allow and deny entries and the recipient preferences that are kept in the store.

Each write takes the next revision, and a removal leaves a tombstone, so that a worker can read only
the rows that changed since the revision that it has.
"""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import batched
from typing import Any, Literal

import sqlalchemy as sql
from msgspec import Struct
from msgspec.structs import asdict

from nbmilter.storage.database import Database
from nbmilter.storage.key_values import read_value, write_value
from nbmilter.storage.schema import key_values, list_entries, recipient_preferences

ListName = Literal["allow", "deny"]
DigestFrequency = Literal["scheduled", "daily", "weekly", "never"]

_REVISION_KEY = "preferences_revision"
_WRITE_BATCH_SIZE = 2000  # Short transactions, so that an import delays no quarantine write.
_entry_columns = list_entries.c


class StoredEntry(Struct, frozen=True):
    list_name: ListName
    pattern: str  # An address, a domain with its subdomains, or a network in CIDR form.
    scope: str = ""  # A mailbox, a recipient domain, or "" for the site.
    is_unauthenticated: bool = False
    created_by: str = ""
    created_at: float = 0.0


class RecipientPreferences(Struct, frozen=True):
    is_tag_only: bool = False  # Spam is flagged, and never quarantined or rejected.
    digest_frequency: DigestFrequency = "scheduled"  # "scheduled" is at each of `digest.times`.


class PreferenceRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_revision(self) -> int:
        with self._database.connect() as connection:
            return read_value(connection, _REVISION_KEY) or 0

    def put_entries(self, entries: Iterable[StoredEntry]) -> None:
        """Store `entries`. Each replaces the entry with its scope and pattern, in either list."""
        insert = self._database.upsert(list_entries)
        upsert = insert.on_conflict_do_update(
            index_elements=["scope", "pattern"],
            set_={c.name: insert.excluded[c.name] for c in _entry_columns if not c.primary_key},
        )
        for batch in batched(entries, _WRITE_BATCH_SIZE, strict=False):
            with self._begin_revision() as (connection, revision):
                values = {"revision": revision, "created_at": time.time()}
                rows = {(entry.scope, entry.pattern): asdict(entry) | values for entry in batch}
                connection.execute(upsert, list(rows.values()))

    def remove_entry(self, list_name: ListName, pattern: str, scope: str) -> bool:
        """Return whether the entry existed."""
        update = list_entries.update().filter_by(scope=scope, pattern=pattern, list_name=list_name)
        with self._begin_revision() as (connection, revision):
            return bool(connection.execute(update.values(list_name="", revision=revision)).rowcount)

    def iter_entries(
        self, list_name: ListName | None = None, scope: str | None = None
    ) -> Iterator[StoredEntry]:
        """Yield the entries by scope and pattern. An argument of None matches any."""
        query = _select_entries(list_name)
        if scope is not None:
            query = query.where(_entry_columns.scope == scope)
        for row in self._iter_rows(query):
            yield StoredEntry(*row)

    def search_entries(
        self, text: str, list_name: ListName | None, *, offset: int, limit: int
    ) -> list[StoredEntry]:
        """Return one page of the entries whose pattern or scope contains `text`."""
        query = _select_entries(list_name).where(
            _entry_columns.pattern.contains(text, autoescape=True)
            | _entry_columns.scope.contains(text, autoescape=True)
        )
        return [StoredEntry(*row) for row in self._iter_rows(query.offset(offset).limit(limit))]

    def find_entries(
        self,
        list_name: ListName,
        scope: str | None,
        *,
        domains: Collection[str],
        after: tuple[str, str] | None,
        limit: int,
    ) -> list[StoredEntry]:
        """Return entries by scope and pattern, from the first that is greater than `after`.

        Non-empty `domains` selects only those domains and their mailboxes.
        """
        query = _select_entries(list_name)
        if scope is not None:
            query = query.where(_entry_columns.scope == scope)
        if domains:
            query = query.where(_is_in_domains(domains))
        if after is not None:
            query = query.where(sql.tuple_(_entry_columns.scope, _entry_columns.pattern) > after)
        return [StoredEntry(*row) for row in self._iter_rows(query.limit(limit))]

    def count_entries(self, domains: Collection[str]) -> int:
        """Return the number of entries of `domains` and of their mailboxes."""
        query = sql.select(sql.func.count()).where(_entry_columns.list_name != "")
        with self._database.connect() as connection:
            return connection.scalar(query.where(_is_in_domains(domains))) or 0

    def iter_entry_changes(self, after_revision: int) -> Iterator[tuple[str, str, str, bool, str]]:
        """Yield scope, pattern, list name ("" if removed), `is_unauthenticated` and `created_by`.

        The rows are ordered by scope.
        """
        names = "scope", "pattern", "list_name", "is_unauthenticated", "created_by"
        query = sql.select(*(_entry_columns[name] for name in names))
        if not after_revision:
            return self._iter_rows(query.order_by(_entry_columns.scope))
        # Sorted here, because with ORDER BY the planner would scan the primary key.
        return iter(sorted(self._iter_rows(query.where(_entry_columns.revision > after_revision))))

    def get_preferences(self, mailboxes: Collection[str]) -> dict[str, RecipientPreferences]:
        columns = recipient_preferences.c
        query = sql.select(columns.mailbox, columns.is_tag_only, columns.digest_frequency)
        preferences = dict.fromkeys(mailboxes, RecipientPreferences())
        for batch in batched(mailboxes, _WRITE_BATCH_SIZE, strict=False):
            for mailbox, *values in self._iter_rows(query.where(columns.mailbox.in_(batch))):
                preferences[mailbox] = RecipientPreferences(*values)
        return preferences

    def update_preferences(self, mailbox: str, **changes: object) -> None:
        """Set the fields of RecipientPreferences that `changes` names."""
        with self._begin_revision() as (connection, revision):
            changes["revision"] = revision
            values = asdict(RecipientPreferences()) | changes
            insert = self._database.upsert(recipient_preferences).values(mailbox=mailbox, **values)
            connection.execute(
                insert.on_conflict_do_update(index_elements=["mailbox"], set_=changes)
            )

    def iter_tag_only_changes(self, after_revision: int) -> Iterator[tuple[str, bool]]:
        columns = recipient_preferences.c
        query = sql.select(columns.mailbox, columns.is_tag_only)
        return self._iter_rows(query.where(columns.revision > after_revision))

    def _iter_rows(self, query: sql.Select[Any]) -> Iterator[Any]:
        with self._database.connect() as connection:
            for rows in connection.execute(query.execution_options(yield_per=2000)).partitions():
                yield from rows

    @contextmanager
    def _begin_revision(self) -> Iterator[tuple[sql.Connection, int]]:
        insert = self._database.upsert(key_values).values(name=_REVISION_KEY, value="0")
        # The lock on this row makes the writers of all hosts commit in revision order.
        lock_row = insert.on_conflict_do_update(
            index_elements=["name"], set_={"value": key_values.c.value}
        )
        with self._database.begin_transaction() as connection:
            connection.execute(lock_row)
            revision = read_value(connection, _REVISION_KEY) + 1
            write_value(connection, _REVISION_KEY, revision)
            yield connection, revision


def _select_entries(list_name: ListName | None) -> sql.Select[Any]:
    return (
        sql.select(*(_entry_columns[name] for name in StoredEntry.__struct_fields__))
        .where(_entry_columns.list_name.in_([list_name] if list_name else ["allow", "deny"]))
        .order_by(_entry_columns.scope, _entry_columns.pattern)
    )


def _is_in_domains(domains: Collection[str]) -> sql.ColumnElement[bool]:
    scope = _entry_columns.scope
    suffixes = (scope.endswith(f"@{domain}", autoescape=True) for domain in domains)
    return sql.or_(scope.in_(domains), *suffixes)
