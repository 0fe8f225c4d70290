"""The keys of the JSON API. Only the SHA-256 of each secret is stored."""

import sqlalchemy as sql
from msgspec import Struct
from msgspec.structs import asdict

from nbmilter.enums import ApiScope
from nbmilter.storage.database import Database
from nbmilter.storage.schema import api_keys


class ApiKey(Struct, frozen=True):
    name: str
    scopes: tuple[ApiScope, ...]
    domains: tuple[str, ...]  # Empty for a key of the whole site.
    created_by: str
    created_at: float


class ApiKeyRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        # A token of the change detector, and the keys that were found under it, by SHA-256.
        self._cache: tuple[object, dict[str, ApiKey]] = None, {}

    def add_key(self, key: ApiKey, sha256: str) -> bool:
        """Return False, and store nothing, if `key.name` is in use."""
        lists = {"scopes": " ".join(key.scopes), "domains": " ".join(key.domains)}
        insert = self._database.upsert(api_keys).values(asdict(key) | lists | {"sha256": sha256})
        insert = insert.on_conflict_do_nothing(index_elements=["name"])
        with self._database.begin_transaction() as connection:
            return connection.scalar(insert.returning(api_keys.c.name)) is not None

    def remove_key(self, name: str) -> bool:
        """Return whether the key existed."""
        with self._database.begin_transaction() as connection:
            return bool(connection.execute(api_keys.delete().filter_by(name=name)).rowcount)

    def find_key(self, sha256: str) -> ApiKey | None:
        token, (cached_token, keys) = self._database.change_detector.read_token(), self._cache
        if token != cached_token:
            self._cache = token, (keys := {})
        if sha256 not in keys and (matches := self._select_keys(api_keys.c.sha256 == sha256)):
            keys[sha256] = matches[0]
        return keys.get(sha256)

    def list_keys(self) -> list[ApiKey]:
        return self._select_keys(sql.true())

    def _select_keys(self, condition: sql.ColumnElement[bool]) -> list[ApiKey]:
        query = api_keys.select().where(condition).order_by(api_keys.c.name)
        with self._database.connect() as connection:
            return [
                ApiKey(
                    row.name,
                    tuple(map(ApiScope, row.scopes.split())),
                    tuple(row.domains.split()),
                    row.created_by,
                    row.created_at,
                )
                for row in connection.execute(query)
            ]
