"""A store that is large enough to have a boundary, which advances by STEP corrections."""

import time
from contextlib import closing

import pytest
from msgspec.structs import replace

from nbmilter.classifier.options import FitOptions
from nbmilter.config.learning import LearningSettings
from nbmilter.daemon import training_jobs
from nbmilter.daemon.training_jobs import CpuBudget
from nbmilter.storage import open_store
from nbmilter.storage.model_file import load_model
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training import batch_trial, batch_validation, dataset
from nbmilter.training.base_fit import plan_fit
from nbmilter.training.model_sync import get_model_config_hash, is_model_up_to_date
from nbmilter.training.trainer import RemainingWork, Trainer, refit_model
from tests.support.site import Site
from tests.support.training import (
    build_newsletter,
    generate_messages,
    run_training_jobs_in_thread,
    score_content,
    submit_messages,
    train_model,
)

pytestmark = pytest.mark.slow

STEP = 4


@pytest.fixture
def full_fits(store_settings, store, monkeypatch):
    """Train on 400 samples. The list gets the model file's spam count at each later full fit."""
    train_model(store_settings, store, 200)
    spam_counts, fit_model = [], dataset.fit_model

    def record_fit(*arguments):
        spam_counts.append(load_model(store_settings.model_path).spam_count)
        return fit_model(*arguments)

    monkeypatch.setattr(dataset, "fit_model", record_fit)
    return spam_counts


def submit_corrections(store, messages, label="spam", submitter="sales", source="train"):
    submit_messages(store, messages, label, submitter=submitter, source=source, is_correction=True)


def refit_and_read(settings, store):
    refit_model(settings, store)
    return settings.model_path.read_bytes()


def refit_without_cache(settings, store):
    for path in (settings.model_path, *settings.state_dir.glob("base-fit.*")):
        path.unlink(missing_ok=True)
    with store.database.begin_transaction() as connection:
        connection.exec_driver_sql("DELETE FROM models")
    return refit_and_read(settings, store)


def validate_without_fit(store, samples, model):
    trials = batch_validation.validate_pending_batches(
        store, samples, model, is_enabled=True, can_fit=False
    )
    assert list(trials) == []


def test_corrections_and_their_undo_need_no_full_fit(store_settings, store, full_fits):
    original_model = store_settings.model_path.read_bytes()
    (imported_ham,) = generate_messages("ham", 1)
    # The store is at its limit, where a correction must not cause an expiry and a full fit.
    settings = replace(store_settings, learning=LearningSettings(max_lessons=200))
    submit_corrections(store, [build_newsletter(), imported_ham])
    refit_model(settings, store)
    assert score_content(settings, build_newsletter(copy=1)) >= 5
    assert score_content(settings, imported_ham) > 3
    model = load_model(settings.model_path)
    assert (model.ham_count, model.spam_count) == (199, 202)

    store.samples.undo_events(submitter="sales")
    assert refit_and_read(settings, store) == original_model
    assert full_fits == []

    samples = dataset.Dataset(store, FitOptions())
    events = samples.select_training_events(store.validation.list_active_events())
    assert samples.fit_events(events).model.to_bytes() == original_model


def test_model_is_independent_of_cache_state(store_settings, store, full_fits):
    for number in range(2 * STEP + 1):
        submit_corrections(store, generate_messages("spam", 1, 5000 + number))
        Trainer(store_settings, store).prepare_base_fits()
        Trainer(store_settings, store).update_from_cache()
        assert load_model(store_settings.model_path).spam_count == 201 + number
    assert full_fits == [200 + STEP + STEP // 2 - 1]  # Before the boundary advanced.
    expected = store_settings.model_path.read_bytes()

    def flip_bit(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    for damage_file in (flip_bit, lambda path: path.write_bytes(b""), lambda path: path.unlink()):
        for path in store_settings.state_dir.glob("base-fit.*"):
            damage_file(path)
        with store.database.begin_transaction() as connection:
            connection.exec_driver_sql("DELETE FROM models")
        assert refit_and_read(store_settings, store) == expected
    assert len(full_fits) == 4


def test_undo_of_base_sample_refits_exactly(store_settings, store, full_fits):
    submit_corrections(store, [build_newsletter()])
    expected = refit_and_read(store_settings, store)
    submit_messages(store, generate_messages("spam", 3, 5000), "spam", submitter="importer")
    assert refit_and_read(store_settings, store) != expected
    store.samples.undo_events(submitter="importer")
    assert refit_and_read(store_settings, store) == expected
    assert len(list(store_settings.state_dir.glob("base-fit.*"))) == 1


def test_disputed_report_is_not_applied(store_settings, store, full_fits):
    original_model = store_settings.model_path.read_bytes()
    (imported_ham,) = generate_messages("ham", 1)
    submit_corrections(store, [imported_ham], "ham", "office")
    confirmed_model = refit_and_read(store_settings, store)
    report = TrainingSample.from_content(imported_ham, "spam", "sales@example.org")
    store.samples.submit_samples([report._replace(mailbox="sales@example.org")], source="dovecot")
    assert refit_and_read(store_settings, store) == confirmed_model
    assert load_model(store_settings.model_path).ham_count == 200
    store.samples.undo_events(submitter="office")
    store.samples.undo_events(submitter="sales@example.org")
    assert (refit_and_read(store_settings, store), full_fits) == (original_model, [])


def test_correction_is_published_before_trial_fits(store_settings, store, full_fits):
    for user in range(3):
        mislabeled = generate_messages("ham", 60, 5000 + 100 * user)
        submit_corrections(store, mislabeled, submitter=f"user{user}", source="dovecot")
    submit_corrections(store, [build_newsletter()], source="dovecot")
    refit_model(store_settings, store)
    assert len(store.samples.list_waiting_batches()) == 3
    assert full_fits == [201] * 4  # One baseline, and one trial for each batch.


def test_growing_batch_gets_spaced_trials(store_settings, store, full_fits, monkeypatch):
    monkeypatch.setattr(batch_validation, "MIN_SAMPLES_FOR_SPACED_TRIALS", 400)
    model, samples = load_model(store_settings.model_path), dataset.Dataset(store, FitOptions())
    batch_sizes = []
    monkeypatch.setattr(
        batch_validation, "find_regression", lambda batch, *_: batch_sizes.append(len(batch))
    )
    for message in generate_messages("ham", 25, 5000):
        submit_corrections(store, [message], source="dovecot")
        validate_without_fit(store, samples, model)
        assert not store.samples.list_events(states=["pending"])
        batch_validation.run_deferred_trials(store, samples, is_enabled=True)
    assert batch_sizes == [10, 13, 16, 20, 25]


def test_deferred_trial_limits_and_withdraws_mislabeled_batch(
    store_settings, store, full_fits, monkeypatch
):
    monkeypatch.setattr(batch_validation, "MIN_SAMPLES_FOR_SPACED_TRIALS", 400)
    original_model = store_settings.model_path.read_bytes()
    model, samples = load_model(store_settings.model_path), dataset.Dataset(store, FitOptions())
    for message in generate_messages("ham", 25):
        submit_corrections(store, [message], source="dovecot")
        validate_without_fit(store, samples, model)
    assert store.samples.count_samples()["spam"] == 219
    assert Trainer(store_settings, store).update_from_cache() is RemainingWork.URGENT

    Trainer(store_settings, store).run_deferred_trials()
    assert refit_and_read(store_settings, store) == original_model
    assert [batch.sample_count for batch in store.samples.list_waiting_batches()] == [25]
    assert Trainer(store_settings, store).update_from_cache() is RemainingWork.NONE


def test_only_batch_that_fails_on_subsample_gets_full_trial(store_settings, store, monkeypatch):
    train_model(store_settings, store, 200)
    monkeypatch.setattr(batch_trial, "MIN_EVENTS_FOR_SUBSAMPLE", 400)
    monkeypatch.setattr(batch_trial, "SUBSAMPLE_SIZE", 100)
    sizes, fit_model = [], dataset.fit_model
    monkeypatch.setattr(
        dataset,
        "fit_model",
        lambda *arguments: sizes.append(len(arguments[0])) or fit_model(*arguments),
    )

    def run_trial(submitter, messages):
        sizes.clear()
        submit_corrections(store, messages, submitter=submitter, source="dovecot")
        batch = store.samples.list_events(submitter=submitter, limit=None)
        return batch_trial.find_regression(batch, store, dataset.Dataset(store, FitOptions()))

    assert run_trial("sales", generate_messages("spam", 20, 5000)) is None
    assert sizes == [200, 220]
    assert "false positives" in run_trial("office", generate_messages("ham", 60, 5000))
    assert sizes == [200, 260, 400, 460]


@pytest.mark.parametrize("change", ["import", "reply", "expiry"])
def test_correction_applies_during_full_fit(store_settings, store, full_fits, monkeypatch, change):
    if change == "expiry":
        submit_messages(store, generate_messages("ham", 1, 5000), "ham")
        refit_model(store_settings, store)
        store.samples.expire_samples(max_count=200, min_count=0, submitted_before=0)
    else:
        source = "reply" if change == "reply" else "train"
        submit_messages(store, generate_messages("ham", 1, 5000), "ham", source=source)
    fit_model, config_hash = dataset.fit_model, get_model_config_hash(store_settings)
    interim_results = []

    def correct_during_fit(*arguments):
        submit_corrections(store, [build_newsletter()], source="dovecot")
        # This would block if the running fit held the lock "train".
        Trainer(store_settings, store).update_from_cache()
        is_flagged = score_content(store_settings, build_newsletter(copy=1)) >= 5
        interim_results.append(
            (is_flagged, is_model_up_to_date(store_settings, store, config_hash))
        )
        return fit_model(*arguments)

    monkeypatch.setattr(dataset, "fit_model", correct_during_fit)
    final_model = refit_and_read(store_settings, store)
    assert interim_results == [(True, False)]
    assert is_model_up_to_date(store_settings, store, config_hash)
    monkeypatch.setattr(dataset, "fit_model", fit_model)
    assert refit_without_cache(store_settings, store) == final_model


def test_restored_store_and_second_host_fit_the_same_model(store_settings, store, tmp_path):
    train_model(store_settings, store, 200)
    messages = [*generate_messages("ham", 3), *generate_messages("spam", 2 * STEP, 5000)]
    for number, message in enumerate([*messages, build_newsletter()]):
        submit_corrections(store, [message], submitter=f"user{number}")
        if number == STEP:
            store.samples.undo_events(submitter="user1")
            submit_messages(store, generate_messages("ham", 2, 5000), "ham")
        Trainer(store_settings, store).update_from_cache()
    expected = refit_and_read(store_settings, store)
    plan = plan_fit(store, FitOptions())
    assert 0 < len(plan.recent_ids) < len(plan.correction_ids)

    source = Site(tmp_path / "source", state_dir=str(store_settings.state_dir))
    source.configure(store=store_settings.store)
    source.run("backup", tmp_path / "backup")
    target = Site(tmp_path / "target")
    target.run("restore", tmp_path / "backup")
    hosts = [target.settings]
    if store.database.is_shared:
        hosts.append(replace(store_settings, state_dir=tmp_path / "second"))
    for settings in hosts:
        with closing(open_store(settings)) as other_store:
            assert refit_without_cache(settings, other_store) == expected


def test_late_base_fit_is_urgent_only_if_model_has_wrong_samples(store_settings, store, full_fits):
    def get_remaining_work():
        return Trainer(store_settings, store).update_from_cache()

    submit_corrections(store, generate_messages("spam", 3 * STEP, 5000))
    assert get_remaining_work() is RemainingWork.BACKGROUND
    assert (load_model(store_settings.model_path).spam_count, full_fits) == (200 + 3 * STEP, [])
    submit_messages(store, generate_messages("ham", 1, 5000), "ham", submitter="importer")
    assert get_remaining_work() is RemainingWork.URGENT
    store.samples.undo_events(submitter="importer")
    assert get_remaining_work() is RemainingWork.BACKGROUND
    refit_model(store_settings, store)
    assert get_remaining_work() is RemainingWork.NONE
    store.samples.undo_events(submitter="sales")
    assert get_remaining_work() is RemainingWork.URGENT


def test_daemon_applies_correction_without_trainer_process(
    store_settings, store, full_fits, monkeypatch
):
    started_trainers = []
    monkeypatch.setattr(training_jobs, "TrainerProcess", started_trainers.append)
    with run_training_jobs_in_thread(store_settings, store):
        submit_corrections(store, [build_newsletter()], source="dovecot")
        deadline = time.monotonic() + 60
        while score_content(store_settings, build_newsletter(copy=1)) < 5:
            assert time.monotonic() < deadline
            time.sleep(0.1)
    assert (started_trainers, full_fits) == ([], [])


def test_cpu_budget_limits_runs_to_its_fraction_after_the_burst():
    budget, now, cpu_seconds = CpuBudget(cpu_fraction=0.1, burst_seconds=60), 0, 0
    while now < 10_000:
        if budget.is_available(now):
            budget.charge_run(now, 10)
            now, cpu_seconds = now + 10, cpu_seconds + 10
        else:
            assert now >= 60
            now += 1
    assert cpu_seconds == pytest.approx(60 + 0.1 * now, abs=10)
