"""Frozen stores and backups, and schema comparison."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg
import sqlalchemy as sql

from nbmilter.storage.backup.file_format import read_backup
from nbmilter.storage.backup.records import load_records

FORMATS_DIRECTORY = Path(__file__).parent.parent / "formats"

_POSTGRESQL_SCHEMA = """
    SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, column_default)
    FROM information_schema.columns WHERE table_schema = 'public'
    UNION SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION SELECT conrelid::regclass || ' ' || pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'public'::regnamespace
"""
_SQLITE_SCHEMA = """
    SELECT sql FROM sqlite_master WHERE sql NOT LIKE 'CREATE TABLE%'
    UNION SELECT printf('%s.%s %s not null %d default %s primary key %d',
        m.name, c.name, c.type, c."notnull", c.dflt_value, c.pk)
    FROM sqlite_master m, pragma_table_info(m.name) c WHERE m.type = 'table'
    UNION SELECT printf('%s.%s references %s.%s on update %s on delete %s',
        m.name, k."from", k."table", k."to", k.on_update, k.on_delete)
    FROM sqlite_master m, pragma_foreign_key_list(m.name) k WHERE m.type = 'table'
    UNION SELECT printf('%s unique (%s)', m.name, group_concat(c.name))
    FROM sqlite_master m, pragma_index_list(m.name) i, pragma_index_info(i.name) c
    WHERE m.type = 'table' AND i.origin = 'u' GROUP BY i.name
"""


def install_frozen_store(settings, version=1):
    """Create the store and the quarantine files that the release with format `version` left."""
    directory = FORMATS_DIRECTORY / str(version)
    if settings.store:
        with psycopg.connect(settings.store) as connection:
            connection.execute((directory / "postgresql.sql").read_bytes())
    else:
        shutil.copytree(directory / "quarantine", settings.state_dir / "quarantine")
        with closing(sqlite3.connect(settings.state_dir / "store.sqlite")) as connection:
            connection.execute("PRAGMA journal_mode = WAL")
            connection.executescript(f"BEGIN; {(directory / 'sqlite.sql').read_text()} COMMIT;")


def restore_frozen_backup(store, version=1, **options):
    with (FORMATS_DIRECTORY / str(version) / "nbmilter.backup").open("rb") as file:
        load_records(store, read_backup(file, "the backup")[1], **options)


def describe_schema(database):
    """Return a set of strings: the columns, constraints, indexes and triggers of `database`.

    Column order is ignored, because ALTER TABLE can only append.
    """
    with database.connect() as connection:
        query = _POSTGRESQL_SCHEMA if database.is_shared else _SQLITE_SCHEMA
        return {" ".join(text.split()) for text in connection.scalars(sql.text(query))}
