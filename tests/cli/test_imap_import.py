"""`init` and `train` over IMAP, against a private Dovecot."""

import subprocess
from types import SimpleNamespace

import pytest
from imapclient import IMAPClient

from nbmilter.storage import open_store
from tests.support.basics import find_free_port, require_program
from tests.support.dovecot import PASSWORD, install_dovecot_files, run_dovecot
from tests.support.mail import make_ham, make_spam

USER = "sales@example.org"
CONFIG = """
ssl = yes
ssl_cert = <{home}/cert.pem
ssl_key = <{home}/key.pem
auth_failure_delay = 0
mail_location = mdbox:~/mdbox
service imap-login {{
  inet_listener imaps {{
    port = {port}
  }}
}}
passdb {{
  driver = passwd-file
  master = yes
  args = {home}/master-users
}}
"""
SEEN = [rb"\Seen"]
# Folder, flags and content. Gemt, Rusl, Poistetut and Archives have special-use flags.
MESSAGES = [
    ("INBOX", SEEN, make_ham(1)),
    ("INBOX", [], make_spam(2)),
    ("INBOX", [*SEEN, rb"\Deleted"], make_spam(3)),
    ("Gemt", [], make_ham(4)),
    ("Клиенты", SEEN, make_ham(5)),
    ("Rusl", [], make_spam(6)),
    ("Poistetut", SEEN, make_spam(7)),
    ("Archives", SEEN, make_spam(8)),
    ("Archives/Old", SEEN, make_spam(9)),
]


@pytest.fixture(scope="module")
def server():
    with install_dovecot_files("2.3") as home:
        request = "req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key.pem -out cert.pem"
        subprocess.run(
            [require_program("openssl"), *request.split(), "-addext=subjectAltName=IP:127.0.0.1"],
            cwd=home,
            check=True,
        )
        (home / "master-users").write_text("admin:{PLAIN}mäster\n")
        (home / "master-password").write_text("mäster\n")
        (home / "password").write_text(f"{PASSWORD}\n")
        port = find_free_port()
        with run_dovecot("2.3", home, CONFIG.format(home=home, port=port)) as ports:
            with IMAPClient("127.0.0.1", ports["imap"], ssl=False) as client:
                client.login(USER, PASSWORD)
                for folder in dict.fromkeys(folder for folder, _, _ in MESSAGES[3:]):
                    client.create_folder(folder)
                client.create_folder("Empty")
                for folder, flags, content in MESSAGES:
                    client.append(folder, content, flags)
            yield SimpleNamespace(
                home=home,
                port=ports["imap"],
                url=f"imaps://{USER}@127.0.0.1:{port}",
                options=["--ca-file", home / "cert.pem", "--password-file", home / "password"],
            )


def assert_samples(site, *expected_samples):
    events = open_store(site.settings).samples.list_events()
    assert len(events) == len(expected_samples)
    for label, content in expected_samples:
        assert any(e.label == label and e.message_id.encode() in content for e in events)


def test_init_uses_special_use_flags_and_modifies_nothing(site, run_command, server):
    assert USER in run_command("init", server.url, "--yes", *server.options)
    assert_samples(site, *(("ham", make_ham(index)) for index in (1, 4, 5)), ("spam", make_spam(6)))
    with IMAPClient("127.0.0.1", server.port, ssl=False) as client:
        client.login(USER, PASSWORD)
        status = client.folder_status("Rusl", ["UNSEEN", "RECENT"])
        assert status == {b"UNSEEN": 1, b"RECENT": 1}


def test_train_with_master_user_and_starttls(site, run_command, server):
    url = f"imap://{USER}@127.0.0.1:{server.port}"
    options = [*server.options[:3], server.home / "master-password", "--master-user", "admin"]
    run_command("train", "--ham", f"{url}/Клиенты", *options, "--spam", f"{url}/Rusl")
    assert_samples(site, ("ham", make_ham(5)), ("spam", make_spam(6)))


def test_invalid_imap_input_fails_without_training(site, run_command, server):
    url, options = server.url, server.options
    for arguments, expected_error in [
        ([f"{url}/Rusl", *options[2:]], "is not trusted"),
        ([f"imap://{USER}@127.0.0.1:{server.port}/Rusl", *options[2:]], "is not trusted"),
        ([f"{url}/Rusl".replace("127.0.0.1", "localhost"), *options], "mismatch"),
        ([f"{url}/Rusl", *options[:2]], "needs --password-file"),
        ([f"{url}/Missing", *options], "can't be opened"),
        ([url, *options], "needs a folder"),
        (["imaps://sales:hunter2@127.0.0.1/Rusl"], "must not contain a password"),
        ([f"{url}/Rusl", *options[:3], server.home / "master-password"], "refused the login"),
    ]:
        output = run_command("train", "--spam", *arguments, exit_code=1)
        assert expected_error in output and "hunter2" not in output
    assert_samples(site)
