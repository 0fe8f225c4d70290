"""Outgoing mail, and recipients with different verdicts, in every placement."""

import os
import subprocess

import pytest

from tests.support.basics import wait_until
from tests.support.deployment import PLACEMENTS, UNTRUSTED_CLIENT_IP, start_deployment
from tests.support.mail import RECIPIENT, get_header_values, make_gtube, make_ham

INTERNAL_CLIENT = "127.0.0.5"
CUSTOMER = "customer@elsewhere.test"
LENIENT, EXEMPT = "lenient@example.test", "postmaster@example.test"
THRESHOLDS = {LENIENT: {"quarantine": None}, EXEMPT: {"spam": None, "quarantine": None}}
# Outgoing mail is delivered to the Maildir too.
MAIN_CF = """\
default_transport = virtual
relay_transport = virtual
mynetworks = 127.0.0.1/32 $application_hosts
application_hosts = 127.0.0.4/30
relay_domains = inline:{ listed.test=ok } regexp:{ {/^queried[0-9]\\.test$$/ ok} }
"""


@pytest.fixture(scope="module", params=PLACEMENTS)
def shared_deployment(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("verdicts")
    with start_deployment(
        request.param, directory, main_cf=MAIN_CF, recipients=THRESHOLDS
    ) as deployment:
        deployment.site.stop()
        deployment.site.start(env=os.environ | {"MAIL_CONFIG": str(deployment.postfix.config_dir)})
        yield deployment


@pytest.fixture
def mx(shared_deployment):
    yield shared_deployment
    assert "status=bounced" not in shared_deployment.postfix.read_log()


def send_message(mx, content, recipients, source=UNTRUSTED_CLIENT_IP):
    with mx.connect(source) as client:
        return client.submit(content, [f"<{address}>" for address in recipients])


def collect_messages(mx):
    """Map each recipient to the one message delivered to it."""
    messages = mx.pop_delivered()
    by_recipient = {get_header_values(message, "Delivered-To")[0]: message for message in messages}
    assert len(by_recipient) == len(messages)
    return by_recipient


def get_quarantined_recipients(mx, subject):
    quarantined = mx.list_quarantined()
    return sorted(
        r for entry in quarantined if entry["subject"] == subject for r in entry["recipients"]
    )


def assert_unchanged(message, content):
    assert message.endswith(content.replace(b"\r\n", b"\n"))
    assert message.count(b"X-Spam-") == content.count(b"X-Spam-")


def test_outgoing_mail_passes_unchanged(mx):
    content = b"X-Spam-Status: No, set by the sender\r\n" + make_gtube("Outgoing")
    assert send_message(mx, content, [CUSTOMER], INTERNAL_CLIENT) == 250
    messages = collect_messages(mx)
    assert messages.keys() == {CUSTOMER}
    assert_unchanged(messages[CUSTOMER], content)


def test_internal_client_is_filtered_only_for_own_domains(mx):
    content = make_gtube("Mixed directions")
    own_recipients = ["a@listed.test", "b@sub.listed.test", "c@queried1.test", RECIPIENT]
    assert send_message(mx, content, [*own_recipients, CUSTOMER, LENIENT], INTERNAL_CLIENT) == 250
    messages = collect_messages(mx)
    assert messages.keys() == {CUSTOMER, LENIENT}
    assert_unchanged(messages[CUSTOMER], content)
    assert get_header_values(messages[LENIENT], "X-Spam-Flag") == ["YES"]
    assert get_quarantined_recipients(mx, "Mixed directions") == own_recipients


def test_exemption_applies_only_to_its_recipient(mx):
    content = b"X-Spam-Flag: NO\r\n" + make_gtube("Three verdicts")
    with mx.connect() as client:
        paths = [f"<{EXEMPT}> NOTIFY=NEVER", f"<{LENIENT}> NOTIFY=NEVER", f"<{RECIPIENT}>"]
        assert client.submit(content, paths, f"<a@client.test> SIZE={len(content)}") == 250
    messages = collect_messages(mx)
    statuses = {
        r: get_header_values(m, "X-Spam-Status")[0].split()[:2] for r, m in messages.items()
    }
    assert statuses == {LENIENT: ["Yes,", "score=10.0"], EXEMPT: ["No,", "score=10.0"]}
    assert get_header_values(messages[LENIENT], "X-Spam-Flag") == ["YES"]
    assert get_header_values(messages[EXEMPT], "X-Spam-Flag") == []
    for message in messages.values():
        assert message.endswith(make_gtube("Three verdicts").replace(b"\r\n", b"\n"))
        assert get_header_values(message, "Return-Path") == ["<a@client.test>"]
        assert b"X-Nbmilter" not in message
    assert get_quarantined_recipients(mx, "Three verdicts") == [RECIPIENT]


def test_deny_entry_exempts_own_relay(mx):
    mx.site.reload(deny=[{"sender": "client.test", "except_networks": [INTERNAL_CLIENT]}])
    try:
        # The workers reload just after the supervisor, so the first attempts may be delivered.
        wait_until(
            lambda: send_message(mx, make_ham(), [RECIPIENT]) == 250 and not mx.pop_delivered()
        )
        assert send_message(mx, make_ham(), [RECIPIENT], INTERNAL_CLIENT) == 250
        assert get_header_values(collect_messages(mx)[RECIPIENT], "X-Spam-Score") == ["0.0"]
        assert send_message(mx, make_ham(), [RECIPIENT], "127.0.0.6") == 250
        assert mx.pop_delivered() == []
    finally:
        mx.site.reload(deny=[])


@pytest.mark.parametrize("placement", ["before-queue", "milter"])
def test_copy_refused_by_postfix_is_quarantined(placement, tmp_path):
    main_cf = "header_checks = regexp:{ {/^X-Spam-Flag: YES/ REJECT} }\n"
    with start_deployment(placement, tmp_path, main_cf=main_cf, recipients=THRESHOLDS) as mx:
        assert send_message(mx, make_gtube("Refused"), [LENIENT, EXEMPT]) == 250
        assert collect_messages(mx).keys() == {EXEMPT}
        assert get_quarantined_recipients(mx, "Refused") == [LENIENT]


def test_sendmail_submission_is_outgoing_after_the_queue(tmp_path):
    with start_deployment("after-queue", tmp_path, main_cf=MAIN_CF, domains=["example.test"]) as mx:
        mx.postfix.run("postconf", "-e", f"content_filter=nbmilter:[127.0.0.1]:{mx.site.port}")
        os.utime(mx.postfix.config_dir / "main.cf", (0, 0))
        mx.postfix.restart()
        command = ["/usr/sbin/sendmail", "-C", mx.postfix.config_dir, CUSTOMER, RECIPIENT]
        subprocess.run(command, input=make_gtube("Local"), check=True)
        assert get_header_values(collect_messages(mx)[CUSTOMER], "X-Spam-Status") == []
        assert get_quarantined_recipients(mx, "Local") == [RECIPIENT]
