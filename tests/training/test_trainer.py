import os
import signal
import threading
import time
from itertools import count

import pytest
import sqlalchemy as sql
from msgspec.structs import replace

from nbmilter.config.learning import LearningSettings, ModelSettings
from nbmilter.config.root import Settings
from nbmilter.config.web import QuarantineSettings
from nbmilter.errors import UserError
from nbmilter.feedback import stable_files
from nbmilter.feedback.drop_directory import DropDirectoryCollector, create_feedback_directories
from nbmilter.storage import open_store
from nbmilter.storage.model_file import load_model
from nbmilter.storage.training import sample_content
from nbmilter.training.model_sync import read_word_list
from nbmilter.training.status import get_training_status
from nbmilter.training.trainer import refit_model
from tests.support.mail import make_ham
from tests.support.training import (
    build_newsletter,
    generate_messages,
    score_content,
    submit_messages,
    train_model,
)


def submit_reports(store, messages, label, submitter, source="dovecot"):
    submit_messages(store, messages, label, submitter=submitter, source=source, is_correction=True)


@pytest.mark.slow
def test_undo_restores_identical_model(store_settings, store):
    train_model(store_settings, store)
    original_model, since = store_settings.model_path.read_bytes(), time.time()
    submit_reports(
        store,
        [*generate_messages("ham", 30), build_newsletter()],
        "spam",
        "sales",
        source="confirm",
    )
    submit_reports(store, generate_messages("spam", 5), "spam", "sales", source="confirm")
    refit_model(store_settings, store)
    assert store_settings.model_path.read_bytes() != original_model
    assert store.samples.undo_events(submitter="sales", since=since) == 36
    refit_model(store_settings, store)
    assert store_settings.model_path.read_bytes() == original_model


def test_model_is_independent_of_submission_order(store_settings, store, tmp_path):
    train_model(store_settings, store, 40)
    settings = Settings(state_dir=tmp_path / "other")
    other = open_store(settings)
    for label in ("spam", "ham"):
        submit_messages(
            other, reversed(generate_messages(label, 40)), label, submitter="someone else"
        )
        refit_model(settings, other)
    assert settings.model_path.read_bytes() == store_settings.model_path.read_bytes()


def test_correction_applies_to_next_copy_and_records_score_change(store_settings, store):
    train_model(store_settings, store)
    before = score_content(store_settings, build_newsletter())
    submit_reports(store, [build_newsletter()], "spam", "sales")
    refit_model(store_settings, store)
    assert before < 5 <= score_content(store_settings, build_newsletter(copy=1))
    assert (
        max(
            score_content(store_settings, message)
            for message in generate_messages("ham", 300, 5000)
        )
        < 5
    )
    (event,) = store.samples.list_events(submitter="sales")
    after = score_content(store_settings, build_newsletter())
    assert (event.score_before, event.score_after) == (before, after)


def test_refit_parses_messages_only_when_feature_cache_is_invalid(
    store_settings, store, monkeypatch
):
    train_model(store_settings, store, 30)
    parse_calls, parse_message = [], sample_content.parse_message
    monkeypatch.setattr(
        sample_content, "parse_message", lambda raw: parse_calls.append(1) or parse_message(raw)
    )
    refit_model(replace(store_settings, model=ModelSettings(kind="bernoulli")), store)
    assert (load_model(store_settings.model_path).kind, len(parse_calls)) == ("bernoulli", 0)
    for _ in range(2):
        store_settings.model_path.write_bytes(b"damaged")
        refit_model(replace(store_settings, trusted_verifier="mx.example.org"), store)
        assert (load_model(store_settings.model_path).verifier, len(parse_calls)) == (
            "mx.example.org",
            60,
        )


@pytest.mark.parametrize("start", [0, 5000], ids=["already trained", "new"])
@pytest.mark.slow
def test_validation_withholds_mislabeled_inbox_and_accepts_other_submitters(
    store_settings, store, start
):
    train_model(store_settings, store)
    submit_reports(store, generate_messages("ham", 100, start), "spam", "sales")
    submit_reports(store, [build_newsletter()], "spam", "office")
    refit_model(store_settings, store)
    (batch,) = store.samples.list_waiting_batches()
    assert (batch.submitter, batch.label, batch.sample_count) == ("sales", "spam", 100)
    assert "false positives would rise" in batch.reason
    assert (
        score_content(store_settings, make_ham())
        < 5
        <= score_content(store_settings, build_newsletter(copy=1))
    )
    assert (
        "100 spam lessons from sales must wait"
        in get_training_status(store_settings, store).warnings[0]
    )

    assert store.samples.accept_events(submitter="sales") == 100
    submit_reports(store, [make_ham(9000)], "spam", "sales")
    refit_model(store_settings, store)
    assert store.samples.list_waiting_batches() == []
    assert load_model(store_settings.model_path).spam_count == 252


@pytest.mark.slow
def test_validation_withholds_incrementally_submitted_batch(store_settings, store):
    train_model(store_settings, store)
    original_model = store_settings.model_path.read_bytes()
    for start in range(5000, 5060, 6):
        submit_reports(store, generate_messages("ham", 6, start), "spam", "sales")
        refit_model(store_settings, store)
    assert [batch.sample_count for batch in store.samples.list_waiting_batches()] == [60]
    assert store_settings.model_path.read_bytes() == original_model


@pytest.mark.slow
def test_validation_withholds_spam_as_ham_but_not_campaigns_or_administrator(store_settings, store):
    train_model(store_settings, store)
    submit_reports(store, generate_messages("spam", 60, 5000), "ham", "sales", source="feedback")
    submit_reports(store, [build_newsletter(copy) for copy in range(40)], "spam", "office")
    refit_model(store_settings, store)
    assert [
        (batch.submitter, "false negatives" in batch.reason)
        for batch in store.samples.list_waiting_batches()
    ] == [("sales", True)]
    submit_reports(store, generate_messages("spam", 60, 5000), "ham", "sales", source="train")
    submit_reports(store, generate_messages("ham", 60, 5000), "spam", "desk")
    refit_model(replace(store_settings, learning=LearningSettings(guard=False)), store)
    assert store.samples.count_samples() == {"ham": 210, "spam": 250}


def test_word_list_accepts_bom_and_crlf_and_rejects_other_encodings(tmp_path):
    path = tmp_path / "WORDS.TXT"
    path.write_bytes("\ufeffMeeting\r\n\r\n  FREE \r\n# A comment\r\nfree\r\nGrüße".encode())
    assert read_word_list(path) == ("free", "grüße", "meeting")
    for encoding in ("utf-16", "cp1252", "utf-16-le"):
        path.write_bytes("Grüße\n".encode(encoding))
        with pytest.raises(UserError, match="not UTF-8"):
            read_word_list(path)


def train_until_killed(settings, fatal_step):
    """Collect and refit, and SIGKILL this process at SQL write or file operation `fatal_step`."""
    steps = count()

    def count_step(*_):
        if next(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)

    for name in ("fsync", "replace", "unlink"):
        original = getattr(os, name)
        setattr(os, name, lambda *a, original=original, **k: count_step() or original(*a, **k))
    store = open_store(settings)
    sql.event.listen(store.database.engine, "commit", count_step)
    sql.event.listen(
        store.database.engine,
        "before_cursor_execute",
        lambda _connection, _cursor, text, *_: text.startswith("SELECT") or count_step(),
    )
    DropDirectoryCollector(settings, store, threading.Event()).collect_samples()
    refit_model(settings, store)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.slow
def test_sigkill_at_any_step_preserves_samples_and_model(store_settings, store, monkeypatch):
    monkeypatch.setattr(stable_files, "MIN_STABLE_AGE_NANOSECONDS", 0)
    train_model(store_settings, store, 30)
    create_feedback_directories(store_settings)
    directory = store_settings.state_dir / "feedback" / "spam"
    for fatal_step in count():
        (directory / "dropped.eml").write_bytes(build_newsletter(fatal_step))
        store.close()
        if not (child := os.fork()):
            try:
                train_until_killed(store_settings, fatal_step)
                os._exit(0)
            finally:
                os._exit(1)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert load_model(store_settings.model_path).is_ready
        DropDirectoryCollector(store_settings, store, threading.Event()).collect_samples()
        refit_model(store_settings, store)
        assert load_model(store_settings.model_path).spam_count == 31 + fatal_step
        if exit_code != -signal.SIGKILL:
            break
    assert exit_code == 0 and fatal_step > 20
    assert [*directory.iterdir(), *store_settings.state_dir.glob(".*")] == []


@pytest.mark.parametrize("increment", [30, 3])
@pytest.mark.slow
def test_validation_withholds_bulk_release_of_spam(store_settings, store, increment):
    train_model(store_settings, store, 300)
    original_model = store_settings.model_path.read_bytes()
    for start in range(5000, 5030, increment):
        submit_reports(
            store, generate_messages("spam", increment, start), "ham", "sales", source="digest"
        )
        refit_model(store_settings, store)
    assert [batch.sample_count for batch in store.samples.list_waiting_batches()] == [30]
    assert store_settings.model_path.read_bytes() == original_model


def test_status_follows_min_ham_lessons_setting(store_settings, store):
    train_model(store_settings, store, 30)

    def get_status(min_ham_count):
        quarantine = QuarantineSettings(min_ham_lessons=min_ham_count)
        return get_training_status(replace(store_settings, quarantine=quarantine), store)

    assert get_status(30).can_quarantine and "not quarantined" not in str(get_status(30).details)
    assert not get_status(40).can_quarantine and "40 ham lessons: 10 more" in str(
        get_status(40).details
    )
