"""Recipients who disagree, and their aliases, through real Postfix and Dovecot."""

import imaplib
import subprocess

import pytest

from nbmilter.config.aliases import AliasResolver
from nbmilter.config.root import Settings
from tests.support.basics import require_program, wait_until
from tests.support.deployment import start_deployment
from tests.support.dovecot import PASSWORD, install_dovecot_files, run_dovecot
from tests.support.mail import get_header_values, make_gtube
from tests.support.newsletters import make_newsletter

ERIN, OMAR = "erin@example.test", "omar@example.test"
ALIASES = (
    "inline:{ e.smith@example.test=erin@example.test, away@example.test=away@outside.test, "
    "{copy@example.test = copy@example.test, copy@outside.test} }"
)


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    require_program("postfix", root=True)
    with install_dovecot_files("2.3") as home, run_dovecot("2.3", home) as ports:
        main_cf = (
            f"virtual_transport = lmtp:inet:127.0.0.1:{ports['lmtp']}\n"
            f"virtual_alias_maps = {ALIASES}\nrecipient_delimiter = +\n"
        )
        with (
            start_deployment(
                "milter",
                tmp_path_factory.mktemp("site"),
                main_cf=main_cf,
                trained=True,
                edit=lambda text: f"{text}lmtp unix - - n - - lmtp\n",
                learning={"reports_dir": str(home / "state-reports")},
                http={"base_url": "https://mail.example.test"},
                digest={
                    "sender": "quarantine@example.test",
                    "domains": ["example.test"],
                    "times": [],
                },
            ) as deployment,
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setenv("MAIL_CONFIG", str(deployment.postfix.config_dir))
            yield deployment, ports["imap"]


def move_message(port, user, source, target):
    with imaplib.IMAP4("127.0.0.1", port) as imap:
        imap.login(user, PASSWORD)
        imap.create(target)
        assert imap.select(source) == ("OK", [b"1"])
        status, details = imap.xatom("MOVE", "1", target)
        assert status == "OK", details


def find_messages(port, user, folder, subject):
    with imaplib.IMAP4("127.0.0.1", port) as imap:
        imap.login(user, PASSWORD)
        imap.select(folder)
        numbers = imap.search(None, "SUBJECT", f'"{subject}"')[1][0].split()
        return [imap.fetch(number, "RFC822")[1][0][1] for number in numbers]


def test_recipients_who_disagree_each_get_the_next_issue_in_their_folder(scenario):
    deployment, port = scenario
    site = deployment.site
    site.run("deny", "add", "garden.example", "--recipient", OMAR)
    site.run("preferences", OMAR, "--tag-only")
    site.stop()  # A worker loads the stored state before it accepts mail.
    site.start()
    assert deployment.send(make_newsletter(0), [f"<{ERIN}>", f"<{OMAR}>"]) == 250
    deployment.wait_until_queue_empty()
    site.run("deny", "remove", "garden.example", "--recipient", OMAR)
    assert deployment.postfix.read_log().count("status=sent") == 2, deployment.postfix.read_log()
    move_message(port, ERIN, "INBOX", "Junk")
    move_message(port, OMAR, "Junk", "INBOX")
    wait_until(lambda: site.read_log().count(" by dovecot: ") == 2, "both corrections", timeout=60)
    site.stop()  # The log line can precede the workers' next refresh of their snapshot.
    site.start()

    assert deployment.send(make_newsletter(2), ["<e.smith@example.test>", f"<{OMAR}>"]) == 250
    deployment.wait_until_queue_empty()
    (message,) = find_messages(port, ERIN, "Junk", "Garden notes 2")
    assert "tests=PERSONAL" in get_header_values(message, "X-Spam-Status")[0]
    assert len(find_messages(port, OMAR, "INBOX", "Garden notes 2")) == 1


def test_one_digest_per_mailbox_and_none_outside(scenario):
    deployment, port = scenario
    for name in ("Erin", "erin+shop", "e.smith", "away", "copy"):
        assert deployment.send(make_gtube(name), [f"<{name}@example.test>"]) == 250
    results = deployment.site.run_json("digest")
    assert [result["recipient"] for result in results] == [ERIN]
    deployment.wait_until_queue_empty()
    assert len(find_messages(port, ERIN, "INBOX", "3 messages held")) == 1
    assert "outside.test" not in deployment.postfix.read_log()


def test_local_aliases_and_queried_tables_resolve(tmp_path):
    aliases, patterns = tmp_path / "aliases", tmp_path / "patterns"
    aliases.write_text("root: erin\nteam: erin, omar, a@outside.test\nbot: |/bin/true\n")
    subprocess.run([require_program("postalias", root=True), f"hash:{aliases}"], check=True)
    patterns.write_text("/^shop-.*@example\\.test$/ root@localhost\n")
    parameters = {
        "alias_maps": f"hash:{aliases}",
        "virtual_alias_maps": f"regexp:{patterns}",
        "mydestination": "example.test, localhost",
        "myorigin": "example.test",
    }
    resolver = AliasResolver(Settings(domains=(), internal_networks=()), parameters)
    assert resolver.query_mailbox("Shop-1@example.test") == ERIN
    assert resolver.resolve_user_name("Erin") == ERIN
    assert resolver.list_local_addresses("team@example.test") == [ERIN, OMAR]
    assert resolver.list_local_addresses("bot@example.test") == []
