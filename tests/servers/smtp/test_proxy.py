"""The proxy against a mock SMTP server, which records exact bytes and injects failures."""

import re
import smtplib

import pytest

from tests.support.basics import wait_until
from tests.support.deployment import RawSmtpClient
from tests.support.mail import (
    RECIPIENT,
    get_header_values,
    make_gtube,
    make_ham,
    make_spam,
    strip_spam_headers,
)
from tests.support.receiver import DISCONNECT, STALL, Receiver
from tests.support.site import Site

LENIENT = "<lenient@example.test>"


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    site = Site(
        tmp_path_factory.mktemp("proxy"),
        proxy={"upstream_timeout": "2s", "trusted_clients": ["127.0.0.1", "127.0.0.2"]},
        limits={"message_size": "2MB"},
        recipients={"lenient@example.test": {"quarantine": None}},
    )
    yield site.start()
    site.stop()
    assert "Traceback" not in site.read_log(), site.read_log()


@pytest.fixture
def proxy(shared_site):
    receiver = Receiver(shared_site.upstream_port)
    with RawSmtpClient(shared_site.port) as client:
        yield client, receiver
    receiver.stop()


@pytest.mark.parametrize(
    "content",
    [
        make_ham(),
        b"A: \xff\0\r\n\r\n.\r\n..\r\nbare\rCR\r.\r" + b"x" * 100_000 + b"\r\n",
        b"Content-Type: multipart/mixed\r\nContent-Transfer-Encoding: base64\r\n\r\n=\r\n",
        make_ham() + b".dot\r\n" * 200_000,
        b"",
    ],
    ids=["plain", "control bytes", "broken MIME", "spooled", "empty"],
)
def test_content_is_unchanged_except_for_spam_headers(proxy, content):
    client, receiver = proxy
    assert client.submit(content) == 250
    (message,) = receiver.messages
    assert strip_spam_headers(message.content) == content
    assert get_header_values(message.content, "X-Spam-Score") == ["0.0"]
    assert "not scored" in get_header_values(message.content, "X-Spam-Status")[0]


def test_envelope_and_xforward_are_forwarded_verbatim(proxy):
    client, receiver = proxy
    sender = '<"a..b"@=?utf-8?q?x?=.test> RET=hdrs ENVID=aB+2b AUTH=<> SMTPUTF8'
    recipients = ["<größe@example.test> NOTIFY=NEVER ORCPT=rfc822;Up@example.test", "<postmaster>"]
    assert client.send_command("XFORWARD NAME=[UNAVAILABLE] ADDR=IPV6:2001:db8::1") == 250
    assert client.send_command("XFORWARD HELO=a+20b SOURCE=REMOTE") == 250
    assert client.submit(make_ham(), recipients, sender) == 250
    assert client.submit(make_ham()) == 250
    first, second = receiver.messages
    assert (first.sender, first.recipients) == (sender, recipients)
    assert first.xforward == ["NAME=[UNAVAILABLE]", "ADDR=IPV6:2001:db8::1", "HELO=a+20b"]
    assert second.xforward == []
    assert len(receiver.connections) == 1


def test_bare_line_feeds_do_not_allow_smuggling(proxy):
    client, receiver = proxy
    assert client.submit(b"A: b\n\none\n.\nMAIL FROM:<x@y>\nRCPT TO:<z@y>\nDATA\ntwo\r\n") == 250
    (message,) = receiver.messages
    assert message.content.endswith(
        b"one\r\n.\r\nMAIL FROM:<x@y>\r\nRCPT TO:<z@y>\r\nDATA\r\ntwo\r\n"
    )


def test_pipelined_commands_after_data_are_processed(proxy):
    client, receiver = proxy
    envelope = b"MAIL FROM:<>\r\nRCPT TO:<a@b>\r\nDATA\r\n"
    client.send((envelope + make_ham() + b".\r\n") * 2 + b"QUIT\r\n")
    assert [client.getreply()[0] for _ in range(9)] == [250, 250, 354, 250] * 2 + [221]
    assert len(receiver.messages) == 2


@pytest.mark.parametrize("stage", ["MAIL", "RCPT", "DATA", "."])
@pytest.mark.parametrize("refusal", ["450 4.7.1 Later", "554-5.7.1 No\r\n554 5.7.1 Never"])
def test_upstream_error_replies_are_forwarded_verbatim(proxy, stage, refusal):
    client, receiver = proxy
    receiver.replies[stage] = refusal
    with pytest.raises(smtplib.SMTPException) as error_info:
        client.sendmail("a@client.test", [RECIPIENT], make_ham())
    assert f"{refusal[:3]}, b'{refusal[4:12]}" in str(error_info.value)
    assert receiver.messages == []


UPSTREAM_FAILURES = [
    *((stage, DISCONNECT) for stage in ("connect", "EHLO", "MAIL", "RCPT", "DATA", ".")),
    ("connect", "554 5.3.2 No service"),
    ("connect", "* OK this is IMAP"),
    ("EHLO", "502 5.5.1 No"),
    ("RCPT", "421 4.3.0 Closing"),
    ("DATA", "250 2.0.0 Unexpected"),
    (".", "354 Unexpected"),
    (".", STALL),
]


@pytest.mark.parametrize(("stage", "failure"), UPSTREAM_FAILURES)
def test_upstream_failure_defers_until_recovery(proxy, shared_site, stage, failure):
    client, receiver = proxy
    error_count = shared_site.get_metric("nbmilter_errors_total", kind="upstream")
    receiver.replies[stage] = failure
    assert client.submit(make_ham()) == 451
    assert shared_site.get_metric("nbmilter_errors_total", kind="upstream") == error_count + 1
    receiver.replies.clear()
    client.rset()
    assert client.submit(make_ham()) == 250


def test_unreachable_upstream_defers_pipelined_commands(shared_site):
    with RawSmtpClient(shared_site.port) as client:
        assert client.submit(make_ham()) == 451
        client.rset()
        client.send(b"MAIL FROM:<>\r\nRCPT TO:<a@b>\r\nDATA\r\n")
        assert [client.getreply()[0] for _ in range(3)] == [250, 451, 451]


@pytest.mark.parametrize(("refusal", "data_code"), [("450 4.7.1 Later", 451), ("550 No", 554)])
def test_refused_sender_is_the_reply_to_every_recipient(proxy, refusal, data_code):
    client, receiver = proxy
    receiver.replies["MAIL"] = refusal
    commands = ["MAIL FROM:<>", "RCPT TO:<a@b>", "RCPT TO:<c@d>", "DATA"]
    code = int(refusal[:3])
    assert [client.send_command(command) for command in commands] == [250, code, code, data_code]
    assert receiver.messages == []


def test_refused_first_recipient_does_not_affect_the_second(proxy):
    client, receiver = proxy
    receiver.replies["RCPT TO:<a@b>"] = "550 No"
    commands = ["MAIL FROM:<s@t>", "RCPT TO:<a@b>", "RCPT TO:<c@d>"]
    assert [client.send_command(command) for command in commands] == [250, 550, 250]
    assert client.send_data(make_ham()) == 250
    assert (receiver.messages[0].sender, receiver.messages[0].recipients) == ("<s@t>", ["<c@d>"])


def test_proxy_reconnects_after_upstream_idle_timeout(proxy):
    client, receiver = proxy
    for command in ("MAIL FROM:<>", "RCPT TO:<a@b>", "DATA"):
        client.send_command(command)
    receiver.disconnect_clients()
    client.send(make_ham() + b".\r\n")
    assert client.getreply()[0] == 250
    assert receiver.messages[0].recipients == ["<a@b>"]


@pytest.mark.parametrize(
    ("stage", "failure", "code"),
    [
        ("DATA", DISCONNECT, 250),
        ("DATA", "421 4.4.2 Timeout exceeded", 250),
        ("DATA", STALL, 451),  # The proxy's client would time out during a retry.
        (".", DISCONNECT, 451),  # Postfix may have the message.
    ],
)
def test_proxy_retries_only_if_upstream_disconnects_before_content(proxy, stage, failure, code):
    client, receiver = proxy
    receiver.one_shot_replies[stage] = failure
    assert client.submit(make_ham()) == code
    assert len(receiver.messages) == (0 if failure == STALL else 1)


def test_quarantine_is_rolled_back_when_delivery_fails(proxy, shared_site):
    client, receiver = proxy
    receiver.replies["."] = DISCONNECT
    assert client.submit(make_gtube(), [LENIENT, f"<{RECIPIENT}>"]) == 451
    assert shared_site.list_quarantined() == []
    assert list((shared_site.state_dir / "quarantine/new").iterdir()) == []


def test_oversized_message_gets_552_and_keeps_connection(proxy):
    client, receiver = proxy
    assert client.submit(make_ham() + b"x\r\n" * 2**20) == 552
    assert client.submit(make_ham(), sender="<> SIZE=99999999") == 552
    assert client.submit(make_ham()) == 250
    assert len(receiver.messages) == 1


def test_out_of_sequence_commands_are_refused(proxy):
    client, _ = proxy
    commands = [
        "DATA",
        "RCPT TO:<a@b>",
        "MAIL <>",
        "MAIL FROM:<>",
        "MAIL FROM:<>",
        "DATA",
        "AUTH X",
    ]
    assert [client.send_command(command) for command in commands] == [
        503,
        503,
        501,
        250,
        503,
        554,
        500,
    ]


def test_untrusted_client_is_refused(shared_site):
    with pytest.raises(smtplib.SMTPConnectError, match="421"):
        RawSmtpClient(shared_site.port, "127.0.0.3")


def test_log_line_is_sanitized_and_omits_body(proxy, shared_site):
    client, _ = proxy
    content = b"Message-ID: <=?utf-8?q?=1B[2J=0AINFO_forged?=@log>\r\n\r\nsecret words\r\n"
    assert client.submit(content, sender='<"\x1b[31m"@log.test>') == 250
    (line,) = wait_until(lambda: re.findall(r".*log\.test.*", shared_site.read_log()))
    assert line.isprintable()
    assert "action=delivered" in line
    assert "queue_id=Q1" in line
    assert "secret" not in shared_site.read_log()


def test_batched_log_lines_have_timestamp_and_level(proxy, shared_site):
    client, _ = proxy
    for _ in range(25):
        assert client.submit(make_ham(), sender="<a@batch.test>") == 250
    wait_until(lambda: shared_site.read_log().count("a@batch.test") == 25)
    line = r"(?m)^[\d-]{10} [\d:,]{12} INFO action=delivered .*a@batch\.test"
    assert len(re.findall(line, shared_site.read_log())) == 25


def test_model_below_min_ham_count_flags_instead_of_quarantining(site, receiver):
    site.train(ham_count=300, spam_count=200)
    site.start().send(make_spam())
    assert get_header_values(receiver.messages[0].content, "X-Spam-Flag") == ["YES"]
    site.send(make_gtube())
    assert [message["subject"] for message in site.list_quarantined()] == ["A test"]


def test_full_quarantine_flags_new_spam(site, receiver):
    site.configure(quarantine={"max_size": "6KB"})
    site.start().send(make_gtube("First"))
    site.send(make_gtube("Second"))
    assert [message["subject"] for message in site.list_quarantined()] == ["First"]
    assert get_header_values(receiver.messages[0].content, "X-Spam-Flag") == ["YES"]
    assert site.get_metric("nbmilter_not_held_total", reason="quarantine_full") == 1
