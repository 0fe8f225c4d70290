"""Runs migrations with Alembic's operations.

The file number is the revision. It is recorded as `format_version` in the key-value store, where
older releases look for it, so there is no `alembic_version` table.
"""

import importlib
import threading

import sqlalchemy as sql
from alembic.migration import MigrationContext
from alembic.operations import Operations

from nbmilter.storage.database import LOCK_TIMEOUT_SECONDS, StoreError, translate_database_errors
from nbmilter.storage.key_values import read_value, write_value
from nbmilter.storage.migrations import FORMAT_VERSION_KEY, list_migrations
from nbmilter.storage.schema import key_values

# `alembic.op` is a process-wide proxy for one connection.
_OPERATIONS_LOCK = threading.Lock()


def upgrade_database(engine: sql.Engine, target_version: int) -> None:
    """Run every migration up to `target_version` that the database lacks, in one transaction.

    An empty database has version 0. For a shared database, the caller holds the schema lock.
    """
    with _OPERATIONS_LOCK, translate_database_errors(), engine.connect() as connection:
        connection.detach()  # The session settings below must not return to the pool.
        has_tables = sql.inspect(connection).has_table(key_values.name)
        if connection.dialect.name == "sqlite":
            # `batch_alter_table` drops the old table, which would cascade to the child tables.
            connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        elif has_tables:
            connection.exec_driver_sql(f"SET lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'")
            # Other hosts read the version before each transaction. This makes them wait for the
            # new one, instead of writing rows in the old format during the migration.
            connection.exec_driver_sql(f"LOCK TABLE {key_values.name}")
        stored_version = read_value(connection, FORMAT_VERSION_KEY) if has_tables else 0
        violation_count = _count_foreign_key_violations(connection)
        with Operations.context(MigrationContext.configure(connection)):
            for version, module_name in _select_migrations(stored_version, target_version):
                importlib.import_module(module_name).upgrade()
                write_value(connection, FORMAT_VERSION_KEY, version)
        if _count_foreign_key_violations(connection) > violation_count:
            raise StoreError(
                f"the migration from format {stored_version} to {target_version} violates a "
                "foreign key. The store is unchanged"
            )
        connection.commit()


def _select_migrations(stored_version: int, target_version: int) -> list[tuple[int, str]]:
    migrations = list_migrations()
    for expected_version, (version, module_name) in enumerate(migrations, start=1):
        if version != expected_version:
            raise ValueError(f"{module_name} has number {version}, expected {expected_version}")
    return migrations[stored_version:target_version]


def _count_foreign_key_violations(connection: sql.Connection) -> int:
    if connection.dialect.name != "sqlite":
        return 0  # PostgreSQL enforces foreign keys during the migration.
    query = "SELECT count(*) FROM pragma_foreign_key_check"
    return int(connection.exec_driver_sql(query).scalar_one())
