"""Outgoing mail makes its reply pass, in all four placements, against a real Postfix."""

import os
import re
import shutil

import pytest

from nbmilter.diagnostics.submission_checks import check_submission_ports
from nbmilter.mail.parser import parse_message
from nbmilter.mail.signed_results import restore_results
from nbmilter.storage import open_store
from nbmilter.storage.results_key import read_results_key
from tests.support.basics import find_free_port, wait_until
from tests.support.correspondents import CUSTOMER, USER, make_inbound, make_outgoing
from tests.support.deployment import PLACEMENTS, RawSmtpClient, start_deployment
from tests.support.dns import DnsServer
from tests.support.mail import GTUBE, get_header_values

SUBMISSION_OPTIONS = """\
  -o syslog_name=postfix/submission
  -o smtpd_authorized_xclient_hosts=127.0.0.1
  -o mynetworks=127.0.0.8
"""
CUSTOMER_IP = "127.0.0.2"
FORGER_IP = "127.0.0.3"
EXECUTABLE_REPLY = f"""\
From: {CUSTOMER}
In-Reply-To: <offer@example.test>
Content-Type: application/octet-stream
Content-Disposition: attachment; filename="drawings.pdf.exe"

MZ
""".replace("\n", "\r\n").encode()


@pytest.fixture(scope="module")
def dns_server():
    records = [
        ("customer.test", "TXT", f"v=spf1 ip4:{CUSTOMER_IP} -all"),
        ("_dmarc.customer.test", "TXT", "v=DMARC1; p=none"),
    ]
    with DnsServer(records) as server:
        yield server


@pytest.fixture(scope="module", params=PLACEMENTS)
def mx(request, tmp_path_factory, dns_server):
    submission_port = find_free_port()
    service_line = f"127.0.0.1:{submission_port} inet n - n - - smtpd\n"
    with start_deployment(
        request.param,
        tmp_path_factory.mktemp("correspondents"),
        trained=True,
        edit=lambda text: text.replace(service_line, service_line + SUBMISSION_OPTIONS),
        config_options=[f"--submission-service=127.0.0.1:{submission_port}"],
        submission={"listen": find_free_port()},
        domains=["example.test"],
        internal_networks=["127.0.0.1"],
        checks={"enabled": True, "resolver": dns_server.address},
    ) as deployment:
        deployment.submission_port = submission_port
        yield deployment


def submit_message(mx, content, recipients=(CUSTOMER,)):
    with RawSmtpClient(mx.submission_port, "127.0.0.1") as client:
        assert client.send_command("XCLIENT ADDR=127.0.0.8 LOGIN=ann") == 220  # Instead of SASL.
        client.ehlo()
        paths = [f"<{address}>" for address in recipients]
        assert client.submit(content, paths, f"<{USER}>") == 250, mx.postfix.read_log()


def receive_statuses(mx, content, recipients=(USER,), sender=CUSTOMER, source=CUSTOMER_IP):
    """Return the X-Spam-Status of each delivered copy, by recipient."""
    with mx.connect(source) as client:
        assert client.submit(content, [f"<{each}>" for each in recipients], f"<{sender}>") == 250
    return {
        get_header_values(message, "Delivered-To")[0]: get_header_values(message, "X-Spam-Status")[
            0
        ]
        for message in mx.pop_delivered()
    }


def receive_tests(*arguments, **options):
    """Return `tests=` of each copy that is delivered with no flag, by recipient."""
    return {
        recipient: status.partition("tests=")[2].split()[0]
        for recipient, status in receive_statuses(*arguments, **options).items()
        if status.startswith("No,")
    }


def wait_until_reply_passes(mx, message_id, author=CUSTOMER):
    reply = make_inbound(author, in_reply_to=message_id)
    wait_until(lambda: receive_tests(mx, reply, sender=author) == {USER: "REPLY"}, "the reply")


def test_reply_passes_and_forged_correspondent_does_not(mx):
    reply = make_inbound(in_reply_to="<offer@example.test>")
    assert receive_tests(mx, reply) == {}
    submit_message(mx, make_outgoing("<offer@example.test>"))
    wait_until_reply_passes(mx, "<offer@example.test>")

    assert receive_tests(mx, reply, (USER, "other@example.test")) == {USER: "REPLY"}
    assert receive_tests(mx, make_inbound()) == {USER: "CORRESPONDENT"}
    assert receive_tests(mx, make_inbound(), source=FORGER_IP) == {}
    assert receive_tests(mx, reply, source=FORGER_IP) == {}
    assert receive_tests(mx, reply + GTUBE.encode() + b"\r\n") == {}
    status = receive_statuses(mx, EXECUTABLE_REPLY)[USER]
    assert status.startswith("Yes, score=5.0 required=5.0 tests=REPLY,ATTACHMENT_")
    assert mx.site.get_metric("nbmilter_outgoing_messages_total", outcome="recorded") >= 1

    store = open_store(mx.site.settings)
    (event,) = wait_until(lambda: store.samples.list_events(source="reply"), "the sample")
    assert (event.label, event.is_subject_to_validation) == ("ham", True)
    sample = parse_message(*store.samples.content.read_messages([event.fingerprint]).values())
    restore_results(sample, read_results_key(store.key_values))
    store.close()
    assert sample.check_results.is_authenticated("customer.test")


def test_unauthenticated_reply_needs_the_message_id_and_the_address(mx):
    author, message_id = "buyer@no-records.test", "<second@example.test>"
    with mx.connect("127.0.0.1") as client:  # An internal client, on port 25.
        assert client.submit(make_outgoing(message_id), [f"<{author}>"], f"<{USER}>") == 250
    wait_until_reply_passes(mx, message_id, author)
    for content in (
        make_inbound(author),
        make_inbound(author, in_reply_to="<guess@example.test>"),
        make_inbound("stranger@no-records.test", in_reply_to=message_id),
    ):
        assert receive_tests(mx, content, sender=author) == {}


def test_doctor_accepts_the_printed_lines(mx, monkeypatch):
    monkeypatch.setenv("MAIL_CONFIG", str(mx.postfix.config_dir))
    (finding,) = check_submission_ports(mx.site.settings, can_probe=True)
    assert finding.level == "ok", finding
    # The service is now found by itself, and keeps its options.
    config_text = mx.site.run("postfix-config").stdout
    assert config_text.count("default_action=accept") == 1
    assert "  -o syslog_name=postfix/submission\n" in config_text


def test_doctor_warns_of_a_missing_or_mandatory_milter(mx, monkeypatch, tmp_path):
    shutil.copytree(mx.postfix.config_dir, tmp_path / "etc")
    monkeypatch.setenv("MAIL_CONFIG", str(tmp_path / "etc"))
    path = tmp_path / "etc/master.cf"
    original = path.read_text()
    for pattern, expected_text in (
        (r"default_action=accept, ", "while nbmilter is down"),
        (r"\{ inet:[^}]*\}", "does not see mail"),
    ):
        path.write_text(re.sub(pattern, "", original))
        os.utime(path, (0, 0))  # Postfix delays reading a recently modified file.
        (finding,) = check_submission_ports(mx.site.settings, can_probe=False)
        assert finding.level == "warning"
        assert expected_text in finding.text


def test_submitted_mail_is_unchanged_and_is_sent_in_an_outage(mx):
    content = make_outgoing("<copy@example.test>")
    for is_running in (True, False):
        if not is_running:
            mx.site.stop()
        submit_message(mx, content, [CUSTOMER, USER])
        (message,) = mx.pop_delivered()
        assert message.endswith(content.replace(b"\r\n", b"\n"))
        assert not re.search(rb"X-Spam|X-Nbmilter|Authentication-Results", message)
