import pytest

from tests.support.mail import make_ham, make_spam, write_sample_messages
from tests.support.training import (
    build_mbox,
    build_newsletter,
    generate_messages,
    make_maildir,
    score_content,
    submit_messages,
)


def test_status_reports_missing_samples_until_trained(run_command, tmp_path):
    assert "needs 25 more ham and 25 more spam" in run_command("status")
    assert "needs 25 more spam" in run_command(
        "train", write_sample_messages(tmp_path / "a", "ham", 30), "--ham"
    )
    (tmp_path / "b").write_bytes(build_mbox(generate_messages("spam", 40)))
    output = run_command(
        "train", "--spam", tmp_path / "b", "--ham", tmp_path / "a", "-", input=make_ham()
    )
    assert "Ham: 1 new, 30 already known.\nSpam: 40 new.\nThe filter is ready." in output
    assert "not quarantined until there are 500 ham lessons: 469 more" in output
    status = run_command("status", "--json")
    assert (status["ready"], status["lessons"]) == (True, {"ham": 31, "spam": 40})


def test_train_treats_file_as_correction_and_directory_as_import(
    site, trained_store, run_command, tmp_path
):
    (tmp_path / "mail").mkdir()
    (file := tmp_path / "mail" / "missed.eml").write_bytes(build_newsletter())
    (score_change,) = run_command("train", "--spam", file, "--json")["receipts"]
    assert score_change["score_before"] < 5 <= score_change["score_after"]
    assert score_content(site.settings, build_newsletter(copy=1)) >= 5
    assert "1 left as a person had corrected them" in run_command("train", "--ham", file.parent)
    assert "1 relabelled" in run_command("train", "--ham", file.parent, "--correction")


def test_train_continues_after_invalid_files(run_command, tmp_path):
    files = {"good": make_ham(), "empty": b"", "mail.msg": b"\xd0\xcf\x11\xe0"}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert "empty is empty" in run_command("train", "--ham", tmp_path / "empty", tmp_path / "good")
    output = run_command("train", "--spam", tmp_path / "mail.msg", tmp_path / "good", exit_code=1)
    assert "Outlook .msg" in output and "1 relabelled" in output
    assert "no mail was found" in run_command("train", "--ham", tmp_path / "empty", exit_code=1)
    assert "--ham or --spam" in run_command("train", tmp_path / "good", exit_code=2)
    assert "--spam needs a path" in run_command("train", "--spam", exit_code=2)


@pytest.mark.slow
def test_lessons_list_accept_undo_and_forget(site, trained_store, run_command, tmp_path):
    original_model = site.settings.model_path.read_bytes()
    submit_messages(
        trained_store,
        generate_messages("ham", 80),
        "spam",
        submitter="sales",
        source="dovecot",
        is_correction=True,
    )
    assert "nbmilter lessons accept --by sales --label spam" in run_command("train")
    assert run_command("lessons", "list", "--waiting").count("sales") == 50
    assert "80 lessons accepted" in run_command(
        "lessons", "accept", "--by", "sales", "--label", "spam"
    )
    assert run_command("lessons", "list", "--json")["state"] == "accepted"
    assert "Select lessons" in run_command("lessons", "undo", exit_code=2)
    assert "no lesson" in run_command(
        "lessons", "undo", "--by", "sales", "--since", "2999-01-01", exit_code=1
    )
    assert "80 lessons undone" in run_command("lessons", "undo", "--by", "sales", "--since", "1h")
    assert site.settings.model_path.read_bytes() == original_model
    (tmp_path / "private.eml").write_bytes(make_spam(3))
    run_command("lessons", "forget", "--file", tmp_path / "private.eml")
    assert run_command("lessons", "forget", 1, "--json")["lessons"] == {"ham": 149, "spam": 149}


@pytest.mark.parametrize(
    "arguments", [("train", "--ham", ""), ("init", ""), ("lessons", "forget", "--file=")]
)
def test_empty_argument_is_rejected(run_command, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(make_maildir(tmp_path / "here", [make_spam()]))
    assert "An argument is empty" in run_command(*arguments, exit_code=2)
