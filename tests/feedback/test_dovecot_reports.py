"""The shipped Dovecot files, under a private Dovecot 2.3 and 2.4, with real IMAP moves."""

import imaplib
import os
import pwd
import smtplib
import subprocess
from pathlib import Path

import pytest
from imapclient import IMAPClient

from nbmilter.config.learning import LearningSettings
from nbmilter.config.root import Settings
from nbmilter.dovecot.files import SUPPORTED_SERIES, build_dovecot_files
from nbmilter.errors import InvalidInputError
from nbmilter.feedback.dovecot_reports import DovecotReportCollector
from nbmilter.storage import open_store
from tests.support.dovecot import (
    MAIL_USER,
    PASSWORD,
    SERVICE_USER,
    install_dovecot_files,
    run_dovecot,
)
from tests.support.mail import make_ham, make_spam
from tests.support.training import add_spam_headers

USER = "sales@example.org"
OTHER_USER = "nobody"


@pytest.fixture(params=SUPPORTED_SERIES)
def version(request):
    return request.param


@pytest.fixture
def home(version):
    with install_dovecot_files(version) as home:
        yield home


@pytest.fixture
def ports(version, home):
    with run_dovecot(version, home) as ports:
        yield ports


def collect_label_events(home, **learning):
    settings = Settings(state_dir=home / "state", learning=LearningSettings(**learning))
    store = open_store(settings)
    DovecotReportCollector(store).collect_samples(settings)
    return store.samples.list_events()[::-1]


def run_as(user, *command, **options):
    identity = {"user": user, "group": pwd.getpwnam(user).pw_gid, "extra_groups": []}
    return subprocess.run(command, cwd="/", capture_output=True, **identity, **options).returncode


def test_imap_moves_are_reported_with_user_while_daemon_is_down(home, ports):
    with smtplib.LMTP("127.0.0.1", ports["lmtp"], "client.test") as lmtp:
        for message in (
            add_spam_headers(make_ham(1)),
            add_spam_headers(make_spam(2)),
            make_spam(3),
            make_ham(4),
        ):
            lmtp.sendmail("sender@client.test", [USER], message)
    with imaplib.IMAP4("127.0.0.1", ports["imap"]) as imap:
        imap.login(USER, PASSWORD)
        imap.create("Trash")
        imap.create("Gel&APY-schte_Elemente")
        imap.create("Papperskorg")
        imap.create("&XfJSIJZk-")  # Chinese for "deleted".

        def move_first(source, target):
            imap.select(source)
            assert imap.xatom("MOVE", "1", target)[0] == "OK"

        assert imap.select("Junk")[1] == [b"2"]
        move_first("INBOX", "Junk")  # Reports the third as spam.
        move_first("INBOX", "Trash")
        move_first("Junk", "INBOX")  # Reports the first as ham.
        move_first("Junk", "Trash")
        move_first("Junk", "Gel&APY-schte_Elemente")
        imap.append("Junk", None, None, add_spam_headers(make_spam(5)))
        imap.append("Junk", None, None, make_spam(6))
        move_first("Junk", "Papperskorg")
        move_first("Junk", "&XfJSIJZk-")

    events = collect_label_events(home)
    assert [(event.label, event.submitter) for event in events] == [
        ("spam", USER),
        ("ham", USER),
        ("spam", USER),
    ]
    for event, message in zip(events, (make_spam(3), make_ham(1), make_spam(6)), strict=True):
        assert event.message_id.encode() in message
    assert "Error" not in (home / "log").read_text()
    assert not any((home / "state-reports").iterdir())


def test_local_user_reports_only_as_self_and_cannot_read_reports(home):
    script, reports = home / "nbmilter/nbmilter-report", home / "state-reports"
    assert run_as(MAIL_USER, script, "spam", USER, input=make_spam()) == 0
    (report,) = reports.iterdir()
    assert run_as(SERVICE_USER, "cat", report) == 0
    for command in (("ls", reports), ("cat", report), ("rm", "-f", report)):
        assert run_as(OTHER_USER, *command) != 0
    assert run_as(OTHER_USER, script, "ham", USER, input=make_ham()) == 0
    assert run_as(OTHER_USER, script, "ham", USER, input=b"not mail") == 0
    (home / "private").write_bytes(b"nbmilter-report 1 ham x\n" + make_ham(2))
    (reports / "link").symlink_to(home / "private")
    os.mkfifo(reports / "pipe")
    assert [event.submitter for event in collect_label_events(home)] == [USER, OTHER_USER]
    assert run_as(MAIL_USER, "ls", home / "state") != 0


def test_move_from_junk_is_ham_only_for_inbox_and_archive(home, ports):
    ham_folders = ["INBOX", "Gemt", "Archive", "Archive/2026"]
    # Poistetut and Archives have the Trash flag, and Rusl has the Junk flag.
    ignored_folders = ["Poistetut", "Archives", "Rusl", "Slettet post", "Кошик", "INBOX/Кошик"]
    messages = {
        folder: add_spam_headers(make_ham(index))
        for index, folder in enumerate([*ignored_folders, *ham_folders])
    }
    with IMAPClient("127.0.0.1", ports["imap"], ssl=False) as client:
        client.login(USER, PASSWORD)
        client.create_folder("Junk")
        client.select_folder("Junk")
        for folder, message in messages.items():
            if folder != "INBOX":
                client.create_folder(folder)
            client.append("Junk", message)
            client.move(client.search(), folder)
    events = collect_label_events(home)
    assert {event.label for event in events} == {"ham"}
    assert [
        folder
        for folder, message in messages.items()
        if any(event.message_id.encode() in message for event in events)
    ] == ham_folders
    assert "Error" not in (home / "log").read_text()


@pytest.mark.parametrize(
    ("version_output", "config_name"),
    [("2.3.19.1 (9b53102964)\n", "95-nbmilter.conf"), ("2.4.1-4 (7d8c)", "95-nbmilter-2.4.conf")],
)
def test_config_directory_has_the_packaged_files(version_output, config_name):
    names = {"95-nbmilter.conf": config_name, "nbmilter-reports.conf": "nbmilter-reports.tmpfiles"}
    directory = Path(__file__).parents[2] / "config/dovecot"
    for path, content, _ in build_dovecot_files(version_output):
        assert (directory / names.get(path.name, path.name)).read_text() == content


@pytest.mark.parametrize("version_output", ["2.2.36", "2.30.1", "3.0.0", ""])
def test_unsupported_dovecot_version_is_rejected(version_output):
    with pytest.raises(InvalidInputError, match=r"expected 2\.3 or 2\.4"):
        build_dovecot_files(version_output)
