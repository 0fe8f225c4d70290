import os
import signal
from pathlib import Path

import pytest
from msgspec.structs import replace

from nbmilter.config.learning import ModelSettings
from nbmilter.config.root import Settings
from nbmilter.daemon.training_jobs import prepare_training
from nbmilter.storage import open_store
from nbmilter.storage.model_file import load_model
from nbmilter.storage.monitor import StoreMonitor
from nbmilter.training.job_errors import read_job_errors
from nbmilter.training.metrics import TrainingCollector
from tests.support.basics import wait_until
from tests.support.mail import get_header_values, make_ham
from tests.support.postgresql import PostgreSQL
from tests.support.training import (
    build_mbox,
    build_newsletter,
    generate_messages,
    run_training_jobs_in_thread,
    score_content,
    submit_messages,
    train_model,
)

pytestmark = pytest.mark.slow


def collect_metrics(reloadable_settings, store):
    metrics = TrainingCollector(reloadable_settings, StoreMonitor(store)).collect()
    return {(s.name, *s.labels.values()): s.value for metric in metrics for s in metric.samples}


def test_dropped_file_changes_verdict_and_mislabeled_batch_is_reported(site, receiver):
    train_model(site.settings, open_store(site.settings))
    site.start()

    def is_flagged(message):
        site.send(message)
        return get_header_values(receiver.messages[-1].content, "X-Spam-Flag") == ["YES"]

    assert not is_flagged(build_newsletter(1))
    (site.state_dir / "feedback/spam/inbox").write_bytes(
        build_mbox(generate_messages("ham", 100, 5000))
    )
    wait_until(lambda: site.get_metric("nbmilter_lessons_waiting") == 100)
    (site.state_dir / "feedback/spam/missed.eml").write_bytes(build_newsletter())
    wait_until(lambda: is_flagged(build_newsletter(1)))
    assert not is_flagged(make_ham())
    assert site.get_metric("nbmilter_lessons", label="spam") == 151
    assert "100 spam lessons from" in site.read_log() and "must wait" in site.run("status").stdout
    wait_until(lambda: "score 0.0 -> " in site.read_log(), "the score change")


def test_trainer_blocked_on_lock_exits_with_its_parent(site):
    store = open_store(site.settings)
    site.start()
    services = wait_until(site.list_child_pids)[0]
    with store.database.acquire_lock("train"):
        submit_messages(store, [make_ham()], "ham")
        children = Path(f"/proc/{services}/task/{services}/children")
        trainer = int(wait_until(lambda: children.read_text().strip()))
        wait_until(lambda: f" {trainer} " in Path("/proc/locks").read_text())
        os.kill(services, signal.SIGKILL)
        wait_until(lambda: f" {trainer} " not in Path("/proc/locks").read_text())
    wait_until(lambda: load_model(site.settings.model_path).ham_count == 1, "the next trainer")


def test_settings_change_triggers_refit_and_failure_is_reported(tmp_path):
    settings = Settings(state_dir=tmp_path / "state")
    store = open_store(settings)
    train_model(settings, store, 30)
    settings.model_path.write_bytes(b"damaged")
    with run_training_jobs_in_thread(settings, store) as reloadable_settings:
        assert load_model(settings.model_path).is_ready
        words = tmp_path / "words"
        reloadable_settings.current = replace(
            settings, model=ModelSettings(kind="bernoulli", word_list=words)
        )
        wait_until(lambda: collect_metrics(reloadable_settings, store)["nbmilter_refit_failing",])
        assert "words can't be read" in read_job_errors(settings)["refitting"]
        words.write_text("free\nmeeting\n")
        wait_until(lambda: not read_job_errors(settings))
        assert load_model(settings.model_path).vocabulary_size == 2


def test_shared_samples_survive_database_crash(tmp_path, caplog):
    with PostgreSQL() as server:
        url = server.create_database()
        first, second = (Settings(state_dir=tmp_path / name, store=url) for name in "ab")
        first_store, second_store = open_store(first), open_store(second)
        train_model(first, first_store)
        with (
            run_training_jobs_in_thread(first, first_store) as reloadable_settings,
            run_training_jobs_in_thread(second, second_store),
        ):
            assert second.model_path.read_bytes() == first.model_path.read_bytes()
            server.crash()
            dropped = first.state_dir / "feedback/spam/missed.eml"
            dropped.write_bytes(build_newsletter())
            wait_until(lambda: "reading the feedback folders" in read_job_errors(first))
            prepare_training(second, second_store)
            assert dropped.exists() and score_content(second, build_newsletter(1)) < 5
            assert collect_metrics(reloadable_settings, first_store)["nbmilter_model_ready",] == 1
            server.start()
            wait_until(
                lambda: (
                    score_content(second, build_newsletter(1))
                    >= 5
                    <= score_content(first, build_newsletter(1))
                )
            )
            assert (
                collect_metrics(reloadable_settings, first_store)[
                    "nbmilter_corrections_total", "spam"
                ]
                == 1
            )
        assert caplog.text.count("reading the feedback folders failed") == 1
        first_store.close()
        second_store.close()
