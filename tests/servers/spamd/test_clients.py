"""The daemon against real spamc and Exim."""

import json

import pytest

from nbmilter.demo.sample import generate_novel_spam
from tests.support.basics import find_free_port, wait_until
from tests.support.dns import DkimSigner, DnsServer
from tests.support.mail import (
    GTUBE,
    get_header_values,
    make_gtube,
    make_ham,
    make_spam,
    strip_spam_headers,
)
from tests.support.site import Site
from tests.support.spamd import run_spamc, scan_with_exim

pytestmark = pytest.mark.slow

EXEMPT = "postmaster@example.test"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    site = Site(
        tmp_path_factory.mktemp("spamd"),
        spamd={"listen": find_free_port(), "allow_tell": True},
        domains=["example.test"],
        internal_networks=["10.0.0.0/8"],
        recipients={EXEMPT: {"spam": None, "quarantine": None}},
    )
    site.train()
    yield site.start()
    site.stop()
    assert "Traceback" not in site.read_log()


@pytest.fixture
def port(site):
    return site.values["spamd"]["listen"]


def convert_to_lf(content):
    return content.replace(b"\r\n", b"\n")


def test_spamc_and_exim_agree_with_score(site, port, public_directory, tmp_path):
    messages = [make(10_000 + n) for n in range(12) for make in (make_ham, make_spam)]
    messages += [generate_novel_spam(1), make_gtube(), make_ham() + b"padding line\r\n" * 30_000]
    paths = [tmp_path / f"{index}.eml" for index in range(len(messages))]
    for path, content in zip(paths, messages, strict=True):
        path.write_bytes(content)
    expected = [(row["verdict"] == "spam", row["score"]) for row in site.run_json("score", *paths)]
    assert {is_spam for is_spam, _ in expected} == {True, False}
    checks = [run_spamc(port, "-c", content=content) for content in messages]
    assert [(each.returncode, float(each.stdout.split(b"/")[0])) for each in checks] == expected
    assert scan_with_exim(public_directory, port, messages) == expected


def test_symbols_reports_and_ping(port):
    assert run_spamc(port, "-K").returncode == 0
    assert run_spamc(port, "-y", content=make_gtube()).stdout == b"GTUBE"
    report = b"10.0/5.0\nnbmilter: score=10.0 verdict=spam action=quarantined\ntests=GTUBE\n"
    assert run_spamc(port, "-R", content=make_gtube()).stdout == report
    assert run_spamc(port, "-r", content=make_gtube()).stdout == report
    assert b"verdict=ham" in run_spamc(port, "-R", content=make_ham()).stdout
    assert run_spamc(port, "-r", content=make_ham()).stdout == b""


@pytest.mark.parametrize("options", [[], ["--headers"]])
@pytest.mark.parametrize("convert", [bytes, convert_to_lf])
@pytest.mark.parametrize(
    "padding", [b"", b"\xff padding\r\n\r\n" * 200_000], ids=["small", "large"]
)
def test_filtering_changes_only_spam_headers(port, options, convert, padding):
    mbox_line = b"From sender@client.test Thu Jan  7 10:00:00 2027\n"
    content = convert(make_gtube() + padding)
    forged = convert(b"X-Spam-Status: No\r\n")
    process = run_spamc(port, "-E", *options, content=mbox_line + forged + content)
    assert process.returncode == 1
    assert process.stdout.startswith(mbox_line + convert(b"X-Spam-Score: 10.0\r\n"))
    output = process.stdout.removeprefix(mbox_line)
    assert get_header_values(output, "X-Spam-Level") == ["*" * 10]
    assert len(get_header_values(output, "X-Spam-Status")) == 1
    assert strip_spam_headers(output) == content


def test_recipient_gets_own_verdict(site, port, public_directory):
    assert run_spamc(port, "-c", "-u", EXEMPT, content=make_gtube()).returncode == 0
    assert scan_with_exim(public_directory, port, [make_gtube()], recipient=EXEMPT) == [
        (False, 9.9)
    ]
    site.run("deny", "add", "unwanted.test", "--recipient", "bob@example.test")
    content = b"From: a@unwanted.test\nSubject: Agenda\n\nThe meeting agenda.\n"

    def get_symbols(user):
        return run_spamc(port, "-y", "-u", user, content=content).stdout

    wait_until(lambda: get_symbols("bob@example.test") == b"DENIED")
    assert b"DENIED" not in get_symbols("alice@example.test")


def test_unix_socket_with_sender_checks_and_subject_tag(tmp_path, public_directory):
    path = public_directory / "spamd.sock"
    signer = DkimSigner("signer.test")
    records = [("client.test", "TXT", "v=spf1 ip4:192.0.2.7 -all"), signer.record]
    with DnsServer(records) as dns_server:
        site = Site(
            tmp_path,
            spamd={"listen": f"unix:{path}"},
            checks={"enabled": True, "resolver": dns_server.address},
            internal_networks=["10.0.0.0/8"],
            allow=["client.test", "signer.test"],
            subject_tag="[SPAM]",
        ).start()
        try:
            messages = [make_gtube()]
            assert scan_with_exim(public_directory, path, messages) == [(False, 0.0)]
            assert scan_with_exim(public_directory, path, messages, client="192.0.2.8")[0][0]
            signed = signer.sign(make_gtube(sender="a@signer.test"))
            assert scan_with_exim(public_directory, path, [signed], client="192.0.2.8")[0][1] == 0
            received = b"Received: from client.test (client.test [192.0.2.7]) by mx\n"
            return_path = b"Return-Path: <sender@client.test>\n"
            body = b"From: sender@client.test\nSubject: Test\n\n%b\n" % GTUBE.encode()
            output = run_spamc(path, content=return_path + received + body).stdout
            assert b"spf=pass" in output
            assert b"\r" not in output
            assert get_header_values(output, "Subject") == ["Test"]
            # Below the Received field, the sender may have written Return-Path.
            output = run_spamc(path, content=received + return_path + body).stdout
            assert get_header_values(output, "Subject") == ["[SPAM] Test"]
            assert run_spamc(path, "-L", "spam", content=body).returncode != 0
            assert "TELL needs spamd.allow_tell" in site.read_log()
            assert site.run_json("lessons", "list") == []
        finally:
            site.stop()


def test_tell_trains_and_forgets(site, port):
    content = generate_novel_spam(7)

    def tell(learn_type, user="carol@example.test"):
        return run_spamc(port, "-L", learn_type, "-u", user, content=content).stdout.strip()

    def get_log_odds():
        return json.loads(site.run("score", "--json", input=content).stdout)["log_odds"]

    def list_states():
        rows = site.run_json("lessons", "list", "--source", "spamd")
        return [(row["teacher"], row["label"], row["state"]) for row in rows]

    previous_log_odds = get_log_odds()
    assert tell("spam") == b"Message successfully un/learned"
    wait_until(lambda: get_log_odds() > previous_log_odds, "the refit", timeout=90)
    assert list_states() == [("carol@example.test", "spam", "accepted")]
    assert tell("spam") == b"Message was already un/learned"
    assert tell("forget", "dave@example.test") == b"Message was already un/learned"
    assert tell("forget") == b"Message successfully un/learned"
    assert list_states() == []
