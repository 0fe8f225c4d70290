"""The drop directories and watched mailboxes, one job run at a time."""

import asyncio
import gzip
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from nbmilter.config.learning import LearningSettings
from nbmilter.feedback import drop_directory, mailbox_watcher, stable_files
from nbmilter.feedback.drop_directory import DropDirectoryCollector, create_feedback_directories
from nbmilter.feedback.mailbox_watcher import MailboxWatcher
from nbmilter.storage import open_store
from nbmilter.storage.database import StoreError
from nbmilter.training.status import get_training_status
from nbmilter.training.trainer import refit_model
from tests.support.basics import require_program, wait_until
from tests.support.mail import make_ham, make_spam
from tests.support.training import (
    add_spam_headers,
    build_mbox,
    generate_messages,
    make_maildir,
    quarantine_content,
)


class FeedbackSite:
    def __init__(self, settings):
        self.settings, self.store = settings, open_store(settings)
        create_feedback_directories(settings)
        self.root = settings.state_dir / "feedback"
        self.feedback = DropDirectoryCollector(settings, self.store, threading.Event())
        self.restart_watcher()

    def restart_watcher(self):
        self.watcher = MailboxWatcher(self.store, threading.Event())

    def drop_file(self, name, data):
        (self.root / name).write_bytes(data)

    def run_jobs(self):
        self.feedback.collect_samples()
        return asyncio.run(self.feedback.release_due_messages(self.settings))

    def list_files(self):
        return sorted(str(p.relative_to(self.root)) for p in self.root.rglob("*") if p.is_file())

    def list_label_events(self):
        return [
            (event.label, event.submitter, event.is_correction)
            for event in self.store.samples.list_events()[::-1]
        ]


@pytest.fixture
def feedback_site(site, monkeypatch):
    for module in (stable_files, mailbox_watcher):
        monkeypatch.setattr(module, "MIN_STABLE_AGE_NANOSECONDS", 0)
    monkeypatch.setattr(drop_directory, "MIN_RETRY_DELAY_SECONDS", 0)
    return FeedbackSite(site.settings)


def test_dropped_mail_is_submitted_and_non_mail_is_set_aside(feedback_site):
    feedback_site.drop_file("spam/one.eml", gzip.compress(add_spam_headers(make_spam())))
    feedback_site.drop_file("ham/box", build_mbox(generate_messages("ham", 3)))
    feedback_site.drop_file("ham/dovecot.index", b"\1")
    feedback_site.drop_file("ham/big.eml.part", make_ham()[:50])
    reasons = {
        "a.pdf": (b"%PDF-1.7", "is not mail"),
        "b.msg": (b"\xd0\xcf\x11\xe0", "Outlook .msg"),
        "c.eml": (b"", "is empty"),
        "d.eml": (b"X-Nbmilter-Digest: 1\r\n" + make_ham(), "digests"),
        os.fsdecode(b"\xff\n" + b"x" * 150): (b"text", "is not mail"),
    }
    for name, (data, _) in reasons.items():
        feedback_site.drop_file(f"spam/{name}", data)
    feedback_site.run_jobs()
    refit_model(feedback_site.settings, feedback_site.store)
    assert feedback_site.store.samples.count_samples() == {"ham": 3, "spam": 1}
    remaining = [name for name in feedback_site.list_files() if not name.startswith("set-aside")]
    assert remaining == ["ham/big.eml.part", "ham/dovecot.index"]
    for name, (data, reason) in reasons.items():
        assert (feedback_site.root / "set-aside" / name).read_bytes() == data
        assert reason in (feedback_site.root / "set-aside" / f"{name}.reason.txt").read_text()
    assert get_training_status(feedback_site.settings, feedback_site.store).rejected_file_count == 5


def test_attachment_is_extracted_only_in_forwarded_directories(feedback_site):
    wrapper = (
        b"From: Sales@example.org\r\nContent-Type: multipart/mixed; boundary=b\r\n\r\n--b\r\n\r\n"
        b"Spam!\r\n--b\r\nContent-Type: message/rfc822\r\n\r\n%b\r\n--b--\r\n" % make_spam()
    )
    feedback_site.drop_file("forwarded-spam/1", wrapper)
    feedback_site.drop_file("forwarded-ham/inline", make_ham())
    feedback_site.drop_file("ham/1", wrapper)
    feedback_site.run_jobs()
    refit_model(feedback_site.settings, feedback_site.store)
    learned = {
        event.label: (event.submitter, content)
        for event, content in feedback_site.store.samples.iter_accepted_samples()
    }
    assert learned["spam"] == ("sales@example.org", make_spam())
    assert learned["ham"][1] == wrapper
    assert feedback_site.list_files() == ["set-aside/inline", "set-aside/inline.reason.txt"]


def test_partial_file_is_skipped_until_closed_and_stable(feedback_site, monkeypatch):
    with (feedback_site.root / "spam" / "slow.eml").open("wb", buffering=0) as file:
        file.write(make_spam()[:200])
        feedback_site.run_jobs()
        file.write(make_spam()[200:])
    monkeypatch.setattr(stable_files, "MIN_STABLE_AGE_NANOSECONDS", 10**12)
    feedback_site.run_jobs()
    assert feedback_site.list_label_events() == []
    monkeypatch.setattr(stable_files, "MIN_STABLE_AGE_NANOSECONDS", 0)
    feedback_site.run_jobs()
    refit_model(feedback_site.settings, feedback_site.store)
    assert [content for _, content in feedback_site.store.samples.iter_accepted_samples()] == [
        make_spam()
    ]


def test_open_file_of_another_user_is_skipped_without_blocking(
    feedback_site, monkeypatch, tmp_path
):
    # As for another user's file, on which the kernel grants no lease.
    monkeypatch.setattr(stable_files, "_is_open_for_writing", lambda _: False)
    feedback_site.run_jobs()
    (tmp_path / "whole").write_bytes(make_ham())
    with (feedback_site.root / "spam" / "slow.eml").open("wb", buffering=0) as file:
        feedback_site.run_jobs()
        file.write(make_spam()[:200])
        os.link(tmp_path / "whole", feedback_site.root / "ham" / "linked")
        feedback_site.run_jobs()
        assert (
            feedback_site.list_files() == ["spam/slow.eml"]
            and len(feedback_site.list_label_events()) == 1
        )
        file.write(make_spam()[200:])
    feedback_site.run_jobs()
    refit_model(feedback_site.settings, feedback_site.store)
    assert [content for _, content in feedback_site.store.samples.iter_accepted_samples()] == [
        make_ham(),
        make_spam(),
    ]


def test_file_named_after_subject_is_not_treated_as_metadata(feedback_site):
    names = "Courier delivery failed.EML", "Courier notice", "Dovecot-2.4 is out.eml"
    for number, name in enumerate((*names, "courierimapuiddb", "._Courier.eml")):
        feedback_site.drop_file(f"spam/{name}", make_spam(number))
    feedback_site.run_jobs()
    assert len(feedback_site.list_label_events()) == 3
    assert feedback_site.list_files() == ["spam/._Courier.eml", "spam/courierimapuiddb"]


def test_file_is_kept_after_store_error(feedback_site):
    feedback_site.drop_file("spam/one.eml", make_spam())
    with feedback_site.store.database.begin_transaction() as connection:
        connection.exec_driver_sql("ALTER TABLE teachings RENAME TO away")
    with pytest.raises(StoreError):
        feedback_site.run_jobs()
    assert feedback_site.list_files() == ["spam/one.eml"]


def test_unmovable_file_is_reported_without_blocking(feedback_site):
    (feedback_site.root / "set-aside").write_bytes(b"in the way")
    feedback_site.drop_file("spam/a.pdf", b"%PDF-1.7")
    feedback_site.drop_file("spam/b.eml", make_spam())
    feedback_site.run_jobs()
    assert (
        feedback_site.list_files() == ["set-aside", "spam/a.pdf"]
        and len(feedback_site.list_label_events()) == 1
    )
    assert "set-aside" in feedback_site.feedback.error
    (feedback_site.root / "set-aside").unlink()
    feedback_site.run_jobs()
    feedback_site.run_jobs()
    assert feedback_site.feedback.error is None


@pytest.mark.parametrize("mode", [0o755, 0o1777, 0o700])
def test_root_owned_directory_is_skipped_until_writable(feedback_site, mode):
    """Otherwise every retry would submit the file again, which reverses an undo."""
    require_program("chown", root=True)
    nobody = 65534

    def collect_as_nobody():
        os.seteuid(nobody)
        try:
            feedback_site.run_jobs()
        finally:
            os.seteuid(0)

    with tempfile.TemporaryDirectory(dir="/tmp") as state_dir:
        os.chown(state_dir, nobody, nobody)
        feedback_site = FeedbackSite(replace(feedback_site.settings, state_dir=Path(state_dir)))
        (batch := feedback_site.root / "spam" / "batch").mkdir()
        batch.chmod(mode)
        feedback_site.drop_file("spam/batch/a.eml", make_spam())
        feedback_site.drop_file("ham/b.eml", make_ham())
        collect_as_nobody()
        assert feedback_site.list_label_events() == [("ham", "root", True)]
        assert f"chown -R nobody {batch}" in feedback_site.feedback.error
        for path in (batch, batch / "a.eml"):
            shutil.chown(path, nobody)
        collect_as_nobody()
        assert feedback_site.list_label_events()[1:] == [("spam", "nobody", True)]
        assert feedback_site.list_files() == [] and feedback_site.feedback.error is None


def move_quarantined_file(feedback_site, message, directory_name):
    quarantine_id = quarantine_content(feedback_site.store, message)
    feedback_site.store.quarantine.content.find_path(quarantine_id).rename(
        feedback_site.root / directory_name / quarantine_id
    )
    return quarantine_id


def test_quarantined_file_moved_to_ham_is_kept_until_released_once(feedback_site, receiver):
    duplicate_id = quarantine_content(feedback_site.store, make_spam(), "other@example.org")
    quarantine_id = move_quarantined_file(feedback_site, make_spam(), "ham")
    receiver.replies["RCPT"] = "450 4.2.0 Later"
    assert "stays in the quarantine" in feedback_site.run_jobs()
    assert feedback_site.list_files() == [f"ham/{quarantine_id}"]
    receiver.replies.clear()
    assert feedback_site.run_jobs() is feedback_site.run_jobs() is None
    (delivered,) = receiver.messages
    assert delivered.content.endswith(make_spam()) and delivered.recipients == [
        "<inbox@example.org>"
    ]
    assert feedback_site.list_files() == []
    assert [entry.id for entry in feedback_site.store.quarantine.iter_messages()] == [duplicate_id]
    assert feedback_site.store.samples.count_samples() == {"ham": 1, "spam": 0}


def test_only_copy_is_kept_if_entry_expires_before_release(feedback_site):
    quarantine_id = move_quarantined_file(feedback_site, make_spam(), "ham")
    assert feedback_site.run_jobs()  # Nothing listens upstream.
    feedback_site.store.quarantine.remove_message(quarantine_id)
    feedback_site.run_jobs()
    feedback_site.run_jobs()
    assert (feedback_site.root / "set-aside" / quarantine_id).read_bytes() == make_spam()


def test_quarantined_file_moved_to_forwarded_ham_is_kept(feedback_site):
    wrapper = b"From: sales@example.org\r\nContent-Type: message/rfc822\r\n\r\n" + make_ham()
    quarantine_id = move_quarantined_file(feedback_site, wrapper, "forwarded-ham")
    feedback_site.run_jobs()
    assert len(feedback_site.list_label_events()) == 1
    assert (feedback_site.root / "set-aside" / quarantine_id).read_bytes() == wrapper


def test_quarantine_entry_is_deleted_by_move_to_spam_but_not_by_copy(feedback_site):
    move_quarantined_file(feedback_site, make_spam(1), "spam")
    copied = quarantine_content(feedback_site.store, make_spam(2))
    feedback_site.drop_file(f"spam/{copied}", make_spam(2))
    feedback_site.run_jobs()
    assert [entry.id for entry in feedback_site.store.quarantine.iter_messages()] == [copied]
    assert len(feedback_site.list_label_events()) == 2 and feedback_site.list_files() == []


def test_watcher_is_read_only_and_submits_each_message_once(feedback_site, tmp_path):
    junk = make_maildir(
        tmp_path / "example.org/sales/.Junk", [make_spam(1), add_spam_headers(make_spam(2))]
    )
    (junk / "dovecot.index").write_bytes(make_spam(3))
    (tmp_path / "private").write_bytes(make_spam(4))
    (junk / "new" / "link").symlink_to(tmp_path / "private")
    (tmp_path / "kept").write_bytes(build_mbox([make_ham()]))
    watched = LearningSettings(watch_spam=(tmp_path / "*/*/.Junk",), watch_ham=(tmp_path / "kept",))
    settings = replace(feedback_site.settings, learning=watched)
    listing = sorted(junk.rglob("*"))
    assert feedback_site.watcher.scan_mailboxes(settings)
    assert sorted(junk.rglob("*")) == listing
    assert [event[::2] for event in feedback_site.list_label_events()] == [
        ("ham", False),
        ("spam", False),
    ]

    feedback_site.restart_watcher()
    assert not feedback_site.watcher.scan_mailboxes(settings)
    feedback_site.store.samples.forget_samples(label="spam")
    for path in [*(junk / "cur").iterdir()]:
        path.rename(f"{path}F")
    (junk / "new" / "later").write_bytes(gzip.compress(make_spam(5)))
    wait_until(lambda: feedback_site.watcher.scan_mailboxes(settings))
    refit_model(settings, feedback_site.store)
    assert feedback_site.list_label_events()[2:] == [("spam", "sales@example.org", True)]
    assert feedback_site.store.samples.count_samples() == {"ham": 1, "spam": 1}
    assert feedback_site.watcher.error is None


def test_unmatched_watch_pattern_is_reported(feedback_site, tmp_path):
    watched = LearningSettings(watch_spam=(tmp_path / "*/.Jnuk",))
    feedback_site.watcher.scan_mailboxes(replace(feedback_site.settings, learning=watched))
    assert ".Jnuk" in feedback_site.watcher.error


def build_watch_settings(feedback_site, root):
    watched = LearningSettings(watch_spam=(root / "*/.Junk",), watch_ham=(root / "*/.Archive",))
    return replace(feedback_site.settings, learning=watched)


def test_reverse_move_restores_original_label(feedback_site, tmp_path):
    archive = make_maildir(tmp_path / "sales/.Archive", [make_ham()]) / "cur"
    junk = make_maildir(tmp_path / "sales/.Junk") / "cur"
    settings = build_watch_settings(feedback_site, tmp_path)

    def get_label_after(change, *arguments):
        time.sleep(0.02)  # A file's times are coarser than the clock.
        change(*arguments)
        feedback_site.watcher.scan_mailboxes(settings)
        refit_model(settings, feedback_site.store)
        (event,) = feedback_site.store.samples.list_events(states=["accepted"])
        return event.label

    (original,) = archive.iterdir()
    assert get_label_after(original.touch) == "ham"
    assert get_label_after(original.rename, junk / "2:2,S") == "spam"
    assert get_label_after((junk / "2:2,S").rename, archive / "3:2,S") == "ham"
    # Some mail programs move by copying, and then mark the original as deleted.
    assert get_label_after(os.link, archive / "3:2,S", junk / "4:2,S") == "spam"
    assert get_label_after((archive / "3:2,S").rename, archive / "3:2,ST") == "spam"
    # Reading it there must not override another submitter's label.
    (archive / "3:2,ST").unlink()
    feedback_site.store.samples.submit_correction(
        make_ham(), "ham", submitter="admin", source="train"
    )
    assert get_label_after((junk / "4:2,S").rename, junk / "4:2,FS") == "ham"


def test_error_in_one_mailbox_does_not_block_others(feedback_site, tmp_path):
    first = make_maildir(tmp_path / "desk/.Junk", [make_spam(1)])
    (first / "cur" / "0").symlink_to("0")
    make_maildir(tmp_path / "jobs/.Archive")
    (tmp_path / "jobs/.Junk").mkdir()
    (tmp_path / "jobs/.Junk/cur").symlink_to("cur")
    make_maildir(tmp_path / "sales/.Junk", [make_spam(2)])
    feedback_site.watcher.scan_mailboxes(build_watch_settings(feedback_site, tmp_path))
    assert [submitter for _, submitter, _ in feedback_site.list_label_events()] == ["desk", "sales"]
    assert "desk/.Junk/cur/0 can't be read" in feedback_site.watcher.error


def test_dropped_directory_symlink_is_set_aside(feedback_site, tmp_path):
    (feedback_site.root / "spam/junk").symlink_to(make_maildir(tmp_path / "junk", [make_spam()]))
    feedback_site.run_jobs()
    assert "Drop a copy" in (feedback_site.root / "set-aside/junk.reason.txt").read_text()
    assert feedback_site.list_label_events() == []


def test_forward_without_attachment_does_not_abort_mbox(feedback_site):
    wrapper = b"From: sales@example.org\nContent-Type: message/rfc822\n\n"
    feedback_site.drop_file(
        "forwarded-spam/box",
        build_mbox([wrapper + make_spam(1), make_ham(), wrapper + make_spam(2)]),
    )
    feedback_site.run_jobs()
    assert feedback_site.list_label_events() == [("spam", "sales@example.org", True)] * 2
    assert "box#2 has no message" in (feedback_site.root / "set-aside/box.reason.txt").read_text()


def test_oversized_file_is_set_aside_without_copying(feedback_site, monkeypatch):
    monkeypatch.setattr(stable_files, "spool_stream", lambda *_: pytest.fail("it was copied"))
    feedback_site.drop_file("ham/box", make_ham())
    os.truncate(feedback_site.root / "ham/box", stable_files.MAX_FILE_BYTES + 1)
    feedback_site.run_jobs()
    assert "limit of 2,048 MB" in (feedback_site.root / "set-aside/box.reason.txt").read_text()
    (feedback_site.root / "set-aside/box").unlink()
