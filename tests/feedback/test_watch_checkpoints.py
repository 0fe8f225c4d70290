"""Mail in a watched mailbox is learned whichever way the system clock has moved."""

import threading
import time
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
from msgspec.structs import replace

from nbmilter.config.learning import LearningSettings
from nbmilter.feedback import mailbox_watcher
from nbmilter.feedback.mailbox_watcher import MailboxWatcher
from tests.support.mail import make_spam
from tests.support.training import build_mbox, make_maildir

HOUR = 3600


@contextmanager
def shift_clock(seconds):
    """Shift the time that Python reads. File change times keep following the real clock."""
    read_seconds, read_nanoseconds = time.time, time.time_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: read_seconds() + seconds)
        patch.setattr(time, "time_ns", lambda: read_nanoseconds() + seconds * 10**9)
        yield


class WatchedMailbox:
    def __init__(self, settings, store, path, is_mbox):
        self.store, self.path, self.is_mbox = store, path, is_mbox
        self.settings = replace(settings, learning=LearningSettings(watch_spam=(path,)))
        self.restart_watcher()

    def restart_watcher(self):
        self.watcher = MailboxWatcher(self.store, threading.Event())

    def add_message(self, number):
        time.sleep(0.02)  # File change times have the resolution of a kernel tick.
        if self.is_mbox:
            with self.path.open("ab") as file:
                file.write(build_mbox([make_spam(number)]))
        else:
            (make_maildir(self.path) / "new" / str(number)).write_bytes(make_spam(number))

    def scan_mailbox(self):
        return self.watcher.scan_mailboxes(self.settings)

    def count_samples(self):
        return len(self.store.samples.list_events())


@pytest.fixture(params=["maildir", "mbox"])
def mailbox(request, store_settings, store, tmp_path, monkeypatch):
    monkeypatch.setattr(mailbox_watcher, "MIN_STABLE_AGE_NANOSECONDS", 0)
    mailbox = WatchedMailbox(store_settings, store, tmp_path / "Junk", request.param == "mbox")
    mailbox.add_message(1)
    return mailbox


@pytest.mark.parametrize("is_restarted", [False, True])
def test_mail_is_learned_after_a_fast_clock_is_corrected(mailbox, is_restarted):
    with shift_clock(HOUR):
        assert mailbox.scan_mailbox()
    if is_restarted:
        mailbox.restart_watcher()
    mailbox.scan_mailbox()
    mailbox.add_message(2)
    mailbox.scan_mailbox()
    assert [sample.is_correction for sample in mailbox.store.samples.list_events()] == [True, False]
    mailbox.restart_watcher()
    assert not mailbox.scan_mailbox()


def test_mail_is_learned_if_the_clock_passed_the_checkpoint_during_downtime(mailbox):
    with shift_clock(HOUR):
        assert mailbox.scan_mailbox()
    mailbox.add_message(2)
    mailbox.restart_watcher()
    with shift_clock(2 * HOUR):
        mailbox.scan_mailbox()
        assert mailbox.scan_mailbox()
        assert mailbox.count_samples() == 2
        assert not mailbox.scan_mailbox()


def test_future_dated_mail_is_read_once(mailbox):
    with shift_clock(-HOUR):
        assert mailbox.scan_mailbox()
        assert not mailbox.scan_mailbox()
        mailbox.add_message(2)
        assert mailbox.scan_mailbox()
    assert mailbox.count_samples() == 2


@pytest.mark.parametrize("mailbox", ["mbox"], indirect=True)
def test_mbox_is_read_from_its_previous_end_unless_rewritten(mailbox, monkeypatch):
    mailbox.scan_mailbox()
    extract_messages = Mock(wraps=mailbox_watcher.extract_messages)
    monkeypatch.setattr(mailbox_watcher, "extract_messages", extract_messages)
    mailbox.restart_watcher()
    mailbox.add_message(2)
    mailbox.scan_mailbox()
    assert extract_messages.call_args.args[1] == build_mbox([make_spam(2)])
    assert mailbox.count_samples() == 2
    time.sleep(0.02)
    mailbox.path.write_bytes(build_mbox([make_spam(number) for number in (3, 4, 5)]))
    mailbox.scan_mailbox()
    assert mailbox.count_samples() == 5
