import io
import os
import shutil
import time

import pytest
import sqlalchemy as sql

from nbmilter.auth.principal import Principal
from nbmilter.config.root import Settings
from nbmilter.errors import UserError
from nbmilter.quarantine.service import QuarantineService
from nbmilter.storage import open_store
from nbmilter.storage.backup.file_format import encode_backup, read_backup
from nbmilter.storage.backup.records import dump_store, is_in_use, load_records
from nbmilter.storage.journal.entries import JournalEntry, JournalFilter
from nbmilter.storage.schema import held_chunks, metadata, models
from tests.support.basics import require_program
from tests.support.mail import make_ham, make_spam
from tests.support.quarantine import sum_storage_bytes
from tests.support.training import generate_messages, quarantine_content, submit_messages

pytestmark = pytest.mark.slow

LARGE_MESSAGE = make_spam() + b"line\r\n" * 150_000


@pytest.fixture
def other_store(tmp_path):
    other_store = open_store(Settings(state_dir=tmp_path / "other"))
    yield other_store
    other_store.close()


def populate_store(store):
    submit_messages(store, generate_messages("ham", 250), "ham")
    store.key_values.set("secret", "abc")
    store.journal.append_entries(
        [JournalEntry(time=time.time(), action="delivered", reason="", subject="Zebra")]
    )
    return [quarantine_content(store, message) for message in (make_spam(1), LARGE_MESSAGE, b"")]


def create_backup(store):
    return b"".join(encode_backup(b"the model", dump_store(store)))


def restore_backup(store, data, **options):
    model, records = read_backup(io.BytesIO(data), "saved")
    load_records(store, records, **options)
    return model


def read_all_rows(store):
    with store.database.connect() as connection:
        return {
            table.name: sorted(map(tuple, connection.execute(sql.select(table))))
            for table in metadata.sorted_tables
            if table is not held_chunks and not table.info.get("derived")
        }


def generate_value(connection, column):
    """Return a value of the type of `column` that satisfies its foreign key."""
    for foreign_key in column.foreign_keys:
        return connection.scalar(sql.select(foreign_key.column))
    return {str: "text", bytes: b"\xff", int: 7, float: 0.5, bool: True}[column.type.python_type]


@pytest.mark.parametrize("direction", ["from", "into"])
def test_backup_round_trips_between_database_types(store, other_store, direction):
    source, target = (store, other_store) if direction == "from" else (other_store, store)
    ids = populate_store(source)
    assert restore_backup(target, create_backup(source)) == b"the model"
    assert read_all_rows(target) == read_all_rows(source)
    assert [target.quarantine.read_content(quarantine_id)[:] for quarantine_id in ids] == [
        make_spam(1),
        LARGE_MESSAGE,
        b"",
    ]
    assert len(target.journal.find_entries(JournalFilter("zebra"), limit=5)) == 1
    populate_store(target)  # New rows must get unused ids.
    submit_messages(target, [make_ham()], "ham")
    assert target.quarantine.get_usage()[0] == 6


def test_backup_covers_every_table_that_is_not_derived(store, other_store):
    populate_store(store)
    with store.database.begin_transaction() as connection:
        for table in metadata.sorted_tables:
            if table is not held_chunks and not connection.execute(table.select()).first():
                row = {column.name: generate_value(connection, column) for column in table.columns}
                connection.execute(table.insert(), row)
    expected = read_all_rows(store)
    assert [name for name, rows in expected.items() if not rows] == []
    restore_backup(other_store, create_backup(store))
    assert read_all_rows(other_store) == expected
    with other_store.database.connect() as connection:
        assert connection.execute(models.select()).all() == []


def test_backup_is_a_snapshot_despite_concurrent_writes(store, other_store):
    released, *kept = populate_store(store)
    records = dump_store(store)
    consumed_records = [next(records), next(records)]
    submit_messages(store, [make_spam()], "spam")
    quarantine_content(store, make_spam(2))
    store.quarantine.remove_message(released)
    load_records(other_store, [*consumed_records, *records])
    assert other_store.samples.count_samples() == {"ham": 250, "spam": 0}
    assert {message.id for message in other_store.quarantine.iter_messages()} == set(kept)
    assert other_store.quarantine.get_usage() == (2, sum_storage_bytes(other_store))


def test_corrupt_backup_restores_nothing(store, other_store):
    ids = populate_store(other_store)
    data = create_backup(other_store)
    flipped = bytearray(data)
    flipped[-6] ^= 1
    for corrupt_data in (data[:30], data[: len(data) // 2], data[:-1], bytes(flipped)):
        with pytest.raises(UserError, match="corrupt or truncated"):
            restore_backup(store, corrupt_data)
        assert not is_in_use(store)
        assert store.quarantine.content.read(ids[0]) is None
    with pytest.raises(UserError, match="has backup format 2"):
        restore_backup(store, data.replace(b"backup 1", b"backup 2", 1))
    with pytest.raises(UserError, match="not an nbmilter backup"):
        restore_backup(store, make_ham())


def test_replace_keeps_quarantined_messages_and_skips_deleted_ones(store, store_settings):
    deleted, lost, kept = populate_store(store)
    data = create_backup(store)
    submit_messages(store, [make_spam()], "spam")
    newer = quarantine_content(store, make_spam(2))
    QuarantineService(store_settings, store, Principal.for_administrator("admin")).delete_message(
        deleted
    )
    store.quarantine.remove_message(lost)
    with pytest.raises(UserError, match="not empty"):
        restore_backup(store, data)
    restore_backup(store, data, replace=True)
    assert store.samples.count_samples() == {"ham": 250, "spam": 0}
    assert {message.id for message in store.quarantine.iter_messages()} == {lost, kept, newer}
    assert store.quarantine.get_usage() == (3, sum_storage_bytes(store))
    assert store.quarantine.read_content(lost)[:] == LARGE_MESSAGE


def test_replace_restores_a_deleted_quarantine_directory(other_store):
    ids = populate_store(other_store)
    data = create_backup(other_store)
    shutil.rmtree(other_store.quarantine.content.directory)
    restore_backup(other_store, data, replace=True)
    assert [other_store.quarantine.read_content(quarantine_id)[:] for quarantine_id in ids] == [
        make_spam(1),
        LARGE_MESSAGE,
        b"",
    ]
    assert other_store.quarantine.get_usage()[0] == 3


def test_root_backup_is_not_chowned_to_the_directory_owner(site):
    require_program("chown", root=True)
    for directory in (site.directory / "home", site.state_dir):
        directory.mkdir()
        os.chown(directory, 65534, 65534)
    open_store(site.settings).close()
    for file, owner in (
        (site.directory / "home/create_backup", 0),
        (site.state_dir / "saved", 65534),
    ):
        site.run("backup", file)
        assert file.stat().st_uid == owner


def test_restore_lists_orphaned_quarantine_files(site):
    store = open_store(site.settings)
    older = quarantine_content(store, make_spam(1))
    site.run("backup", site.directory / "saved")
    newer = quarantine_content(store, make_spam(2))
    store.close()
    store.database.sqlite_path.unlink()
    warning = site.run("restore", site.directory / "saved").stderr
    assert str(store.quarantine.content.find_path(newer)) in warning and older not in warning


def test_move_store_refuses_a_row_without_a_file(site, postgresql):
    store = open_store(site.settings)
    quarantine_id = quarantine_content(store, make_spam())
    store.quarantine.content.find_path(quarantine_id).rename(site.directory / quarantine_id)
    url = postgresql.create_database()
    assert quarantine_id in site.run("move-store", url, check=False).stderr
    site.run("quarantine", "delete", quarantine_id)
    assert "Copied" in site.run("move-store", url).stdout
