"""A store that is lost, replaced, corrupt or newer never costs the model or a message."""

import shutil
from contextlib import closing

import psycopg
import pytest

from nbmilter.config.root import Settings
from nbmilter.storage import connect_store, open_store
from nbmilter.storage.database import StoreError
from nbmilter.storage.integrity import LostStoreError, find_integrity_errors
from nbmilter.storage.migrations import FORMAT_VERSION
from nbmilter.storage.model_file import load_model
from nbmilter.training.trainer import refit_model
from tests.support.quarantine import quarantine_message
from tests.support.training import generate_messages, submit_messages, train_model


def destroy_store(settings, store):
    store.close()
    if settings.store:
        with psycopg.connect(settings.store) as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    else:
        store.database.sqlite_path.unlink()


def test_lost_store_is_recreated_only_after_the_model_is_deleted(store_settings, store):
    train_model(store_settings, store, 30)
    destroy_store(store_settings, store)
    with pytest.raises(LostStoreError, match="nbmilter restore"):
        open_store(store_settings)
    store_settings.model_path.write_bytes(b"corrupt")
    with pytest.raises(LostStoreError):
        open_store(store_settings)
    store_settings.model_path.unlink()
    with closing(open_store(store_settings)) as new_store:
        train_model(store_settings, new_store, 26)
    assert load_model(store_settings.model_path).ham_count == 26


def test_refit_keeps_the_model_if_another_process_recreated_the_store(store_settings, store):
    train_model(store_settings, store, 30)
    expected_model = store_settings.model_path.read_bytes()
    destroy_store(store_settings, store)
    with closing(open_store(store_settings, is_import=True)) as new_store:
        submit_messages(new_store, generate_messages("spam", 1), "spam")
        with pytest.raises(LostStoreError):
            refit_model(store_settings, new_store)
    assert store_settings.model_path.read_bytes() == expected_model


def test_forgetting_every_sample_still_empties_the_model(store_settings, store):
    train_model(store_settings, store, 30)
    store.samples.forget_samples(submitter="admin")
    refit_model(store_settings, store)
    assert not load_model(store_settings.model_path).is_ready


def test_pooled_connection_refuses_a_store_that_was_upgraded(store_settings, store):
    with closing(connect_store(store_settings)) as worker_store:
        quarantine_message(worker_store)
        store.key_values.set("format_version", FORMAT_VERSION + 1)
        with pytest.raises(StoreError, match="Install the newer"):
            quarantine_message(worker_store)
        store.key_values.set("format_version", FORMAT_VERSION)
        quarantine_message(worker_store)
    assert store.quarantine.get_usage()[0] == 2


def test_pooled_connection_never_commits_to_an_unlinked_file(tmp_path):
    settings = Settings(state_dir=tmp_path / "state")
    open_store(settings).close()
    path = settings.state_dir / "store.sqlite"
    shutil.copy(path, tmp_path / "copy")
    with closing(connect_store(settings)) as worker_store:
        assert worker_store.quarantine.get_usage()[0] == 0
        for file in settings.state_dir.glob("store.sqlite*"):
            file.unlink()
        (tmp_path / "copy").rename(path)
        quarantine_message(worker_store)
        with closing(open_store(settings)) as store:
            assert store.quarantine.get_usage()[0] == 1
        path.unlink()
        with pytest.raises((StoreError, OSError)):
            quarantine_message(worker_store)


def test_integrity_check_reports_zeroed_pages(tmp_path):
    settings = Settings(state_dir=tmp_path)
    with closing(open_store(settings)) as store:
        submit_messages(store, generate_messages("ham", 300), "ham")
        assert find_integrity_errors(store.database) == []
    with store.database.sqlite_path.open("r+b") as file:
        file.seek(store.database.sqlite_path.stat().st_size // 2)
        file.write(bytes(65536))
    with closing(open_store(settings)) as store:
        assert find_integrity_errors(store.database)
