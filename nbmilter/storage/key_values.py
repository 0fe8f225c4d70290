"""A key-value store that all processes and hosts share, such as the format version."""

import json
from typing import Any

import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.schema import key_values

_SELECT_VALUE = sql.select(key_values.c.value).where(key_values.c.name == sql.bindparam("name"))
_UPSERT_VALUE = sql.text(
    f"INSERT INTO {key_values.name} (name, value) VALUES (:name, :value) "
    "ON CONFLICT (name) DO UPDATE SET value = excluded.value"
)


class KeyValueStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, name: str) -> Any:
        """Return the value of `name`, or None if it is not set."""
        with self._database.connect() as connection:
            return read_value(connection, name)

    def set(self, name: str, value: object) -> None:
        with self._database.begin_transaction() as connection:
            write_value(connection, name, value)

    def setdefault(self, name: str, value: object) -> Any:
        """Store `value` unless `name` is already set, and return the stored value."""
        insert = self._database.upsert(key_values).values(name=name, value=json.dumps(value))
        with self._database.begin_transaction() as connection:
            connection.execute(insert.on_conflict_do_nothing())
        return self.get(name)


def read_value(connection: sql.Connection, name: str) -> Any:
    """Return the value of `name`, or None if it is not set."""
    value = connection.scalar(_SELECT_VALUE, {"name": name})
    return None if value is None else json.loads(value)


def write_value(connection: sql.Connection, name: str, value: object) -> None:
    """Set `name` to `value` in the open transaction of `connection`."""
    connection.execute(_UPSERT_VALUE, {"name": name, "value": json.dumps(value)})
