import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy as sql
from alembic import op

from nbmilter import storage
from nbmilter.config.root import Settings
from nbmilter.errors import UserError
from nbmilter.storage import Store, connect_store, open_store
from nbmilter.storage.backup import records
from nbmilter.storage.backup.file_format import read_backup
from nbmilter.storage.database import Database, StoreError
from nbmilter.storage.migrations import FORMAT_VERSION, list_migrations, runner
from nbmilter.storage.schema import held_recipients, metadata
from tests.support.basics import wait_until
from tests.support.formats import (
    FORMATS_DIRECTORY,
    describe_schema,
    install_frozen_store,
    restore_frozen_backup,
)
from tests.support.mail import make_spam
from tests.support.training import quarantine_content


@pytest.fixture
def empty_database(request, store_settings, tmp_path):
    """A second database of the same type as `store_settings`."""
    url = store_settings.store and request.getfixturevalue("postgresql").create_database()
    database = Database(url, tmp_path)
    yield database
    database.engine.dispose()


@pytest.fixture
def format_1_store(store_settings):
    """Not migrated."""
    install_frozen_store(store_settings)
    with closing(Store(store_settings)) as store:
        yield store


@pytest.fixture
def add_migration(monkeypatch):
    """A function that registers its argument as the migration to FORMAT_VERSION + 1."""

    def register(upgrade):
        version = FORMAT_VERSION + 1
        monkeypatch.setitem(sys.modules, "extra_migration", SimpleNamespace(upgrade=upgrade))
        migrations = [*list_migrations(), (version, "extra_migration")]
        monkeypatch.setattr(runner, "list_migrations", lambda: migrations)
        for module in (storage, records):
            monkeypatch.setattr(module, "FORMAT_VERSION", version)

    return register


def test_migration_numbers_are_consecutive():
    assert [version for version, _ in list_migrations()] == list(range(1, FORMAT_VERSION + 1))


def test_base_revision_equals_the_released_schema(format_1_store, empty_database):
    runner.upgrade_database(empty_database.engine, 1)
    assert describe_schema(empty_database) == describe_schema(format_1_store.database)


@pytest.mark.parametrize("origin", ["new store", "format 1 store", "format 1 backup"])
def test_schema_equals_schema_py(origin, store_settings, empty_database):
    if origin == "format 1 store":
        install_frozen_store(store_settings)
    with empty_database.begin_transaction() as connection:
        metadata.create_all(connection)
    with closing(open_store(store_settings)) as store:
        if origin == "format 1 backup":
            restore_frozen_backup(store)
        expected = describe_schema(empty_database)
        assert describe_schema(store.database) == expected, "see docs/formats.md"
        assert store.key_values.get("format_version") == FORMAT_VERSION


def test_failed_migration_rolls_back_every_step(store_settings, format_1_store, add_migration):
    def upgrade():
        op.execute("DELETE FROM journal")
        op.execute("SELECT * FROM missing_table")

    add_migration(upgrade)
    expected_schema = describe_schema(format_1_store.database)
    with pytest.raises(StoreError, match="missing_table"):
        open_store(store_settings)
    assert describe_schema(format_1_store.database) == expected_schema
    assert format_1_store.key_values.get("format_version") == 1
    with format_1_store.database.connect() as connection:
        assert connection.exec_driver_sql("SELECT count(*) FROM journal").scalar() > 0


def test_concurrent_processes_migrate_once(store_settings, format_1_store, add_migration):
    calls = []
    add_migration(lambda: calls.append(None))
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda _: open_store(store_settings).close(), range(4)))
    assert len(calls) == 1


def test_migration_waits_for_the_schema_lock(postgresql, tmp_path):
    settings = Settings(state_dir=tmp_path, store=postgresql.create_database())
    install_frozen_store(settings)
    query = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted"
    with closing(Store(settings)) as store, ThreadPoolExecutor(1) as executor:
        with store.database.acquire_lock("schema"), psycopg.connect(settings.store) as connection:
            future = executor.submit(open_store, settings)
            wait_until(lambda: connection.execute(query).fetchone(), "a waiting lock")
            assert store.key_values.get("format_version") == 1
        future.result().close()
        assert store.key_values.get("format_version") == FORMAT_VERSION


def test_worker_migrates_a_store_that_was_down_at_startup(store_settings, format_1_store):
    with closing(connect_store(store_settings)) as store:
        content = make_spam(9000)
        assert store.quarantine.read_content(quarantine_content(store, content)) == content
    assert format_1_store.key_values.get("format_version") == FORMAT_VERSION


def test_format_1_tables_without_a_version_are_migrated(store_settings, format_1_store):
    with format_1_store.database.begin_transaction() as connection:
        connection.exec_driver_sql("DELETE FROM facts")
    with closing(open_store(store_settings)) as store, store.database.connect() as connection:
        assert not sql.inspect(connection).has_table("passes")


def test_recreating_an_sqlite_table_keeps_its_child_rows(tmp_path, add_migration):
    def upgrade():
        with op.batch_alter_table("held_messages", recreate="always") as batch:
            batch.add_column(sql.Column("extra", sql.Text))

    settings = Settings(state_dir=tmp_path)
    install_frozen_store(settings)
    add_migration(upgrade)
    with closing(open_store(settings)) as store, store.database.connect() as connection:
        assert len(connection.execute(held_recipients.select()).all()) == 2
        assert connection.exec_driver_sql("PRAGMA foreign_keys").scalar() == 1


def test_foreign_key_violation_fails_the_migration(store_settings, format_1_store, add_migration):
    add_migration(lambda: op.execute("UPDATE held_messages SET id = 'other'"))
    with pytest.raises(StoreError, match="foreign key"):
        open_store(store_settings)
    assert format_1_store.key_values.get("format_version") == 1


def test_data_migration_applies_to_the_backup_only(store, add_migration):
    quarantine_content(store, make_spam(9000))
    add_migration(lambda: op.execute("UPDATE held_messages SET reason = 'migrated'"))
    restore_frozen_backup(store, replace=True)
    reasons = [message.reason for message in store.quarantine.iter_messages()]
    assert (len(reasons), reasons.count("migrated")) == (2, 1)
    assert list(store.database.state_dir.glob(".restore.*")) == []


def test_truncated_old_backup_restores_nothing(store, tmp_path):
    path = tmp_path / "truncated.backup"
    path.write_bytes((FORMATS_DIRECTORY / "1/nbmilter.backup").read_bytes()[:-4])
    with path.open("rb") as file, pytest.raises(UserError, match="truncated"):
        records.load_records(store, read_backup(file, "the backup")[1])
    assert not records.is_in_use(store)
    assert store.quarantine.content.list_files() == {}
    assert list(store.database.state_dir.glob(".restore.*")) == []


@pytest.mark.slow
def test_alembic_is_imported_only_to_migrate(tmp_path):
    script = (
        "import pathlib, sys, nbmilter.storage.backup.records\n"
        "settings = nbmilter.config.root.Settings(state_dir=pathlib.Path(sys.argv[1]))\n"
        "nbmilter.storage.open_store(settings)\n"
        "print('alembic' in sys.modules)"
    )
    install_frozen_store(Settings(state_dir=tmp_path / "old"))
    outputs = [
        subprocess.check_output([sys.executable, "-c", script, tmp_path / name], text=True).strip()
        for name in ("new", "old", "old")
    ]
    assert outputs == ["False", "True", "False"]
