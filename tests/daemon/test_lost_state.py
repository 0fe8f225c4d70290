"""Startup and worker replacement with an outdated or corrupt model, or an unusable store."""

import os
import signal
import smtplib
import struct
import urllib.error
from contextlib import closing

import pytest

from nbmilter.classifier.features import FEATURE_VERSION
from nbmilter.daemon.training_jobs import prepare_training
from nbmilter.errors import UserError
from nbmilter.storage import FORMAT_VERSION, open_store
from nbmilter.storage.model_file import load_model
from nbmilter.training.trainer_process import TrainerProcess
from tests.support.basics import wait_until
from tests.support.mail import get_header_values, make_gtube, make_ham, make_spam
from tests.support.postgresql import PostgreSQL
from tests.support.training import generate_messages, submit_messages, train_model

pytestmark = pytest.mark.slow


def train_site(site):
    """Train enough to flag spam, and too little to quarantine it."""
    with closing(open_store(site.settings)) as store:
        train_model(site.settings, store, 100)


def assert_spam_is_flagged(site, receiver):
    site.send(make_spam())
    assert get_header_values(receiver.messages[-1].content, "X-Spam-Flag") == ["YES"]


def assert_quarantine_is_unavailable(site):
    with pytest.raises(smtplib.SMTPDataError, match="452"):
        site.send(make_gtube())
    with pytest.raises(urllib.error.HTTPError, match="503"):
        site.http_get("/healthz")


def downgrade_feature_version(model_path):
    data = bytearray(model_path.read_bytes())
    struct.pack_into("<I", data, 12, FEATURE_VERSION - 1)
    model_path.write_bytes(data)


def test_ports_open_while_a_refit_is_pending(site, receiver):
    train_site(site)
    with closing(open_store(site.settings)) as store, store.database.acquire_lock("train"):
        submit_messages(store, generate_messages("ham", 1, 5000), "ham")
        site.start()
        assert_spam_is_flagged(site, receiver)
    wait_until(lambda: load_model(site.settings.model_path).ham_count == 101, "the refit")


def test_first_message_after_a_feature_version_upgrade_is_scored(site, receiver):
    train_site(site)
    downgrade_feature_version(site.settings.model_path)
    assert_spam_is_flagged(site.start(), receiver)


def test_startup_fails_with_an_outdated_model_and_no_database(site):
    train_site(site)
    downgrade_feature_version(site.settings.model_path)
    site.configure(store=f"postgresql://nbmilter@127.0.0.1:{site.upstream_port}/nbmilter")
    with pytest.raises(AssertionError, match="the database failed"):
        site.start()


@pytest.mark.parametrize("corrupt_model", [downgrade_feature_version, os.unlink])
def test_startup_fails_if_the_required_refit_fails(
    store_settings, store, corrupt_model, monkeypatch
):
    wait = TrainerProcess.wait

    def kill_trainer(child):
        child.kill()
        wait(child)

    train_model(store_settings, store, 30)
    submit_messages(store, generate_messages("ham", 1, 5000), "ham")
    with store.database.begin_transaction() as connection:
        connection.exec_driver_sql("DELETE FROM models")
    corrupt_model(store_settings.model_path)
    monkeypatch.setattr(TrainerProcess, "wait", kill_trainer)
    with pytest.raises(UserError, match="no usable model"):
        prepare_training(store_settings, store)


def test_truncated_model_affects_neither_a_running_nor_a_new_worker(site, receiver):
    train_site(site)
    with closing(open_store(site.settings)) as store, store.database.acquire_lock("train"):
        assert_spam_is_flagged(site.start(), receiver)
        os.truncate(site.settings.model_path, 0)
        assert_spam_is_flagged(site, receiver)
        assert "is replaced" not in site.read_log()
        os.kill(site.list_child_pids()[1], signal.SIGKILL)
        wait_until(lambda: "is replaced" in site.read_log())
        assert_spam_is_flagged(site, receiver)
    wait_until(lambda: site.settings.model_path.stat().st_size, "the refit")


def test_truncated_store_keeps_the_model_until_a_restore(site, receiver):
    train_site(site)
    site.run("backup", site.directory / "backup")
    expected_model = site.settings.model_path.read_bytes()
    os.truncate(site.state_dir / "store.sqlite", 0)
    assert_spam_is_flagged(site.start(), receiver)
    assert_quarantine_is_unavailable(site)
    assert "nbmilter restore" in site.read_log()
    site.stop()
    assert site.settings.model_path.read_bytes() == expected_model
    assert "Restored 200 lessons" in site.run("restore", site.directory / "backup").stdout
    site.start().send(make_gtube())
    assert site.http_get("/healthz")


def test_worker_refuses_a_newer_store_that_was_down_at_startup(site, receiver):
    with PostgreSQL() as server:
        site.configure(store=server.create_database())
        train_site(site)
        with closing(open_store(site.settings)) as store:
            store.key_values.set("format_version", FORMAT_VERSION + 1)
            with pytest.raises(AssertionError, match="Install the newer"):
                site.start()
            server.crash()
            site.start()
            server.start()
            site.send(make_ham())
            assert_quarantine_is_unavailable(site)
            assert store.quarantine.get_usage()[0] == 0
            site.stop()
