"""Folders that a wildcard or recursion in `learning.watch_ham` reaches."""

import threading

import pytest

from nbmilter.config.learning import LearningSettings
from nbmilter.config.root import Settings
from nbmilter.feedback import mailbox_watcher
from nbmilter.storage import open_store
from tests.support.mail import make_ham
from tests.support.training import make_maildir

FOLDERS = ["", ".Archive", ".Archive.2026", ".Customers", ".Trash", ".Slettet post", ".Sbwriel"]


@pytest.mark.parametrize(
    ("pattern", "expected_folders"),
    [
        ("*/Maildir/.*", [".Archive", ".Archive.2026"]),
        ("*/Maildir/.Customers", [".Customers"]),
        ("*/Maildir", [""]),
        ("sales/*", [""]),
    ],
)
def test_wildcard_excludes_possible_trash(tmp_path, monkeypatch, pattern, expected_folders):
    monkeypatch.setattr(mailbox_watcher, "MIN_STABLE_AGE_NANOSECONDS", 0)
    for index, folder in enumerate(FOLDERS):
        make_maildir(tmp_path / "vmail/sales/Maildir" / folder, [make_ham(index)])
    learning = LearningSettings(watch_ham=(tmp_path / "vmail" / pattern,))
    settings = Settings(state_dir=tmp_path / "state", learning=learning)
    store = open_store(settings)
    mailbox_watcher.MailboxWatcher(store, threading.Event()).scan_mailboxes(settings)
    message_ids = [event.message_id.encode() for event in store.samples.list_events()]
    assert [
        folder
        for index, folder in enumerate(FOLDERS)
        if any(message_id in make_ham(index) for message_id in message_ids)
    ] == expected_folders
