"""One suite for all four placements, against a real Postfix."""

import base64
import re

import dkim
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from nbmilter.demo.sample import generate_novel_spam
from tests.support.basics import wait_until
from tests.support.deployment import PLACEMENTS, UNTRUSTED_CLIENT_IP, start_deployment
from tests.support.mail import GTUBE, RECIPIENT, get_header_values, make_gtube, make_ham, make_spam

SIZE_LIMIT = 60_000_000
MAIN_CF = f"""\
message_size_limit = {SIZE_LIMIT}
smtpd_recipient_restrictions = check_recipient_access inline:{{nobody@example.test=REJECT}}
"""
RECIPIENTS = {
    "lenient@example.test": {"quarantine": None},
    "postmaster@example.test": {"spam": None, "quarantine": None},
    "strict@example.test": {"reject": 9},
}
TEST_STRING = GTUBE.encode() + b"\r\n"


@pytest.fixture(scope="module", params=PLACEMENTS)
def shared_deployment(request, tmp_path_factory):
    settings = {"recipients": RECIPIENTS, "deny": ["127.0.0.9"]}
    directory = tmp_path_factory.mktemp("placement")
    with start_deployment(
        request.param, directory, main_cf=MAIN_CF, trained=True, **settings
    ) as deployment:
        yield deployment


@pytest.fixture
def mx(shared_deployment):
    yield shared_deployment
    shared_deployment.pop_delivered()
    if ids := [quarantined["id"] for quarantined in shared_deployment.list_quarantined()]:
        shared_deployment.site.run("quarantine", "delete", *ids)


def convert_to_lf(content):
    return content.replace(b"\r\n", b"\n")


def release_only_message(mx):
    (quarantined,) = mx.list_quarantined()
    assert mx.pop_delivered() == []
    mx.site.run("quarantine", "release", quarantined["id"])
    assert mx.list_quarantined() == []
    return mx.pop_delivered()


def format_recipients(*names):
    return [f"<{name}@example.test>" for name in names]


def get_local_parts(messages):
    return sorted(
        get_header_values(message, "Delivered-To")[0].split("@")[0] for message in messages
    )


def test_ham_is_delivered_with_headers_and_counted(mx):
    before = mx.site.get_metric("nbmilter_messages_total", action="delivered")
    assert mx.send(make_ham()) == 250
    (message,) = mx.pop_delivered()
    assert message.endswith(convert_to_lf(make_ham()))
    (score,) = get_header_values(message, "X-Spam-Score")
    assert re.fullmatch(r"[0-2]\.\d", score)
    assert get_header_values(message, "X-Spam-Status")[0].startswith(
        f"No, score={score} required=5.0"
    )
    assert get_header_values(message, "X-Spam-Flag") == []
    assert f"[{UNTRUSTED_CLIENT_IP}]" in message.decode()
    assert mx.site.get_metric("nbmilter_messages_total", action="delivered") == before + 1


def test_release_delivers_once_and_trains(mx):
    ham_count = mx.site.run_json("status")[0]["lessons"]["ham"]
    content = make_gtube("Held and released")
    assert mx.send(content) == 250
    (quarantined,) = mx.list_quarantined()
    assert (quarantined["subject"], quarantined["recipients"]) == ("Held and released", [RECIPIENT])
    (message,) = release_only_message(mx)
    assert message.endswith(convert_to_lf(content))
    assert get_header_values(message, "X-Spam-Score") == ["0.0"]
    assert b"X-Nbmilter" not in message
    assert mx.site.run("quarantine", "release", quarantined["id"], check=False).returncode == 1
    assert mx.pop_delivered() == []
    assert mx.site.run_json("status")[0]["lessons"]["ham"] == ham_count + 1


def test_model_score_quarantines_spam(mx):
    assert mx.send(make_spam()) == 250
    assert [quarantined["reason"] for quarantined in mx.list_quarantined()] == [
        "reached the quarantine threshold"
    ]
    assert mx.site.get_metric("nbmilter_quarantine_messages") == 1


def test_feedback_changes_the_next_verdict(mx):
    mx.send(generate_novel_spam(0), format_recipients("lenient"))
    (first,) = mx.pop_delivered()
    assert get_header_values(first, "X-Spam-Flag") == []
    model = mx.site.state_dir / "model"
    feedback_path = mx.site.state_dir / "feedback/spam/reported"
    feedback_path.write_bytes(first)

    def is_flagged():
        mx.send(generate_novel_spam(1), format_recipients("lenient"))
        return get_header_values(mx.pop_delivered()[0], "X-Spam-Flag") == ["YES"]

    modified_at = model.stat().st_mtime_ns
    wait_until(
        lambda: model.stat().st_mtime_ns != modified_at and not feedback_path.exists(), "the refit"
    )
    wait_until(is_flagged, "the new verdict")


def test_quarantine_file_moved_to_feedback_is_released(mx):
    mx.send(make_gtube("Moved by hand"))
    (quarantined,) = mx.list_quarantined()
    file = mx.site.state_dir / "quarantine/new" / quarantined["id"]
    file.rename(mx.site.state_dir / "feedback/ham" / file.name)
    (message,) = mx.postfix.wait_for_mail()
    assert message.endswith(convert_to_lf(make_gtube("Moved by hand")))
    wait_until(lambda: mx.list_quarantined() == [])


HEADER_BLOCK = b"From: a@client.test\r\nSubject: odd\r\n\r\n"
UNUSUAL_MESSAGES = {
    "long lines": b"X-Long: " + b"h" * 3000 + b"\r\n" + HEADER_BLOCK + b"x" * 70_000 + b"\r\n",
    "8-bit headers": "From: Büro <a@client.test>\r\n".encode() + b"Subject: \xe9\xff\r\n\r\nhi\r\n",
    "no From": b"Subject: nobody\r\n\r\nhi\r\n",
    "dots": HEADER_BLOCK + b".\r\n..\r\n.hidden\r\nend\r\n",
    "bare CR": HEADER_BLOCK + b"one\rtwo\r.\rthree\r\n",
    "folded headers": b"Subject: a\r\n\tb\r\n  c\r\nX-Tight:d\r\nX-Empty:\r\n\r\n\r\n\r\nhi\r\n",
    "headers in the body": HEADER_BLOCK + b"X-Spam-Flag: YES\r\nFrom here on\r\n",
}


@pytest.mark.parametrize("name", UNUSUAL_MESSAGES)
def test_unusual_message_is_unchanged_by_delivery_and_release(mx, name):
    content = UNUSUAL_MESSAGES[name] + TEST_STRING
    assert mx.send(content, format_recipients("postmaster", "inbox")) == 250
    (delivered,) = mx.pop_delivered()
    (released,) = release_only_message(mx)
    for message in (delivered, released):
        # Newer releases of Postfix turn a bare CR into a space themselves.
        assert message.replace(b"\r", b" ").endswith(convert_to_lf(content).replace(b"\r", b" "))
        assert len(get_header_values(message, "X-Spam-Score")) == 1


@pytest.mark.parametrize(
    "content", [b"", b"Subject: no body\r\n", b"no headers\r\n", b" indented\r\n", b"\r\nbody\r\n"]
)
def test_mail_with_no_headers_or_no_body(mx, content):
    assert mx.send(content, format_recipients("postmaster")) == 250
    (message,) = mx.pop_delivered()
    assert content.strip() in message
    assert len(get_header_values(message, "X-Spam-Score")) == 1
    assert b"indented" not in message.partition(b"\n\n")[0]


ENVELOPES = {
    "null sender": ("<>", f"<{RECIPIENT}>", "<>", RECIPIENT),
    "quoted": (
        '<"a..b c"@client.test>',
        '<"x> y"@example.test>',
        '<"a..b c"@client.test>',
        '"x> y"@',
    ),
    "SMTPUTF8": (
        "<büro@client.test> SMTPUTF8",
        "<größe@example.test>",
        "<büro@client.test>",
        "größe@",
    ),
    "DSN": (
        "<a@client.test> RET=HDRS ENVID=Ab+2Bc BODY=8BITMIME",
        f"<{RECIPIENT}> NOTIFY=NEVER ORCPT=rfc822;First@example.test",
        "<a@client.test>",
        RECIPIENT,
    ),
}


@pytest.mark.parametrize("name", ENVELOPES)
def test_envelopes_survive_delivery_and_release(mx, name):
    sender, recipient, return_path, delivered_to = ENVELOPES[name]
    assert mx.send(make_ham(), [recipient], sender) == 250
    (delivered,) = mx.pop_delivered()
    assert mx.send(make_gtube(name), [recipient, *format_recipients("postmaster")], sender) == 250
    assert get_local_parts(mx.pop_delivered()) == ["postmaster"]
    (released,) = release_only_message(mx)
    for message in (delivered, released):
        assert get_header_values(message, "Return-Path") == [return_path]
        assert get_header_values(message, "Delivered-To")[0].startswith(delivered_to)


@pytest.mark.parametrize(
    "false_terminator", [b"\n.\n", b"\n.\r\n", b"\r\n.\n", b"\r.\r", b"\r\n.\r\r\n"]
)
def test_smtp_smuggling_does_not_bypass_the_filter(mx, false_terminator):
    smuggled = b"MAIL FROM:<boss@example.test>\r\nRCPT TO:<postmaster@example.test>\r\nDATA\r\n"
    with mx.connect() as client:
        for command in ("MAIL FROM:<a@client.test>", "RCPT TO:<postmaster@example.test>", "DATA"):
            client.send_command(command)
        client.send(
            HEADER_BLOCK
            + b"one"
            + false_terminator
            + smuggled
            + b"Subject: two\r\n\r\ntwo\r\n.\r\n"
        )
        assert client.getreply()[0] == 250
        client.send(b"QUIT\r\n")
        while client.getreply()[0] != 221:
            pass
    messages = mx.pop_delivered()
    assert all(len(get_header_values(message, "X-Spam-Score")) == 1 for message in messages)
    # In the other placements, Postfix itself detects the end of DATA.
    if mx.placement == "front":
        assert [b"boss@example.test" in message for message in messages] == [True]


def test_one_recipient_of_three_is_refused(mx):
    with mx.connect() as client:
        client.send_command("MAIL FROM:<a@client.test>")
        codes = [
            client.send_command(f"RCPT TO:{path}")
            for path in format_recipients("one", "nobody", "two")
        ]
        assert codes == [250, 554, 250]
        assert client.send_data(make_ham()) == 250
    assert get_local_parts(mx.pop_delivered()) == ["one", "two"]


def test_several_messages_and_rset_on_one_connection(mx):
    with mx.connect() as client:
        assert client.submit(make_ham(1), format_recipients("one")) == 250
        assert client.submit(make_gtube(), format_recipients("two")) == 250
        client.send_command("MAIL FROM:<a@client.test>")
        client.send_command("RCPT TO:<abandoned@example.test>")
        assert client.send_command("RSET") == 250
        assert client.submit(make_ham(2), format_recipients("three")) == 250
    assert get_local_parts(mx.pop_delivered()) == ["one", "three"]
    assert [quarantined["recipients"] for quarantined in mx.list_quarantined()] == [
        ["two@example.test"]
    ]


def test_forged_headers_are_removed(mx):
    forged = (
        b"X-Spam-Score: 0.0\r\nx-spam-flag: YES\r\nX-Kept: 1\r\nX-SPAM-SCORE : -5\r\n\tfolded\r\n"
        b"X-Spam-Level: ***\r\nX-Nbmilter-Pass: 0123456789abcdef\r\nX-Spam-Score: 1\r\n"
    )
    assert mx.send(forged + make_ham()) == 250
    (message,) = mx.pop_delivered()
    assert message.endswith(b"X-Kept: 1\n" + convert_to_lf(make_ham()))
    (score,) = get_header_values(message, "X-Spam-Score")
    expected_names = [b"X-Spam-Score", b"X-Spam-Status"] + [b"X-Spam-Level"] * (float(score) >= 1)
    assert re.findall(rb"(?im)^x-(?:spam|nbmilter)-\w+", message) == expected_names


@pytest.mark.parametrize(
    "forged_header", [b"X-Spam-Flag\r: YES", b"A: b\r\n\rc\r\nX-Spam-Flag: YES"]
)
def test_bare_cr_hides_no_forged_header(mx, forged_header):
    assert mx.send(forged_header + b"\r\n" + make_ham(), format_recipients("postmaster")) == 250
    assert get_header_values(mx.pop_delivered()[0], "X-Spam-Flag") == []


def test_recipients_with_different_thresholds(mx):
    assert mx.send(make_gtube("All flag"), format_recipients("lenient", "strict", "inbox")) == 250
    (message,) = mx.pop_delivered()
    assert get_local_parts([message]) == ["lenient"]
    assert get_header_values(message, "X-Spam-Flag") == ["YES"]
    (quarantined,) = mx.list_quarantined()
    assert quarantined["recipients"] == [RECIPIENT, "strict@example.test"]
    mx.site.run("quarantine", "release", quarantined["id"], "--recipient", "Strict@example.test")
    assert get_local_parts(mx.pop_delivered()) == ["strict"]
    assert mx.list_quarantined()[0]["recipients"] == [RECIPIENT]

    assert mx.send(make_gtube("One does not"), format_recipients("lenient", "postmaster")) == 250
    flags = {
        get_local_parts([m])[0]: get_header_values(m, "X-Spam-Flag") for m in mx.pop_delivered()
    }
    assert flags == {"lenient": ["YES"], "postmaster": []}


def test_only_flagged_copies_get_the_subject_tag(mx):
    def send_message(subject_field, *names):
        content = b"From: a@client.test\r\n%b\r\n%b" % (subject_field, TEST_STRING)
        assert mx.send(content, format_recipients(*names)) == 250
        return {get_local_parts([message])[0]: message for message in mx.pop_delivered()}

    field = b"Subject: K\xe4se\r\n\tfolded\r\n"
    message = send_message(field, "lenient")["lenient"]
    assert get_header_values(message, "X-Spam-Level") == ["*" * 10]
    assert b"\nSubject: K\xe4se\n\tfolded\n" in message
    mx.site.reload(subject_tag="[SPAM]")
    try:
        tagged_field = b"\nSubject: [SPAM] K\xe4se\n\tfolded\n"
        assert tagged_field in send_message(field, "lenient")["lenient"]
        copies = send_message(field, "lenient", "postmaster")
        assert tagged_field in copies["lenient"]
        assert b"[SPAM]" not in copies["postmaster"]
        assert get_header_values(send_message(b"", "lenient")["lenient"], "Subject") == ["[SPAM]"]
    finally:
        mx.site.reload(subject_tag=None)


def test_reject_threshold_applies_only_before_the_queue(mx):
    code = mx.send(make_gtube(), format_recipients("strict"))
    assert (code, len(mx.list_quarantined())) == (
        (250, 1) if mx.placement == "after-queue" else (550, 0)
    )
    assert mx.pop_delivered() == []
    assert "status=bounced" not in mx.postfix.read_log()


def test_denied_network_matches_the_original_client(mx):
    with mx.connect("127.0.0.9") as client:
        assert client.submit(make_ham()) == 250
    assert [quarantined["reason"] for quarantined in mx.list_quarantined()] == [
        "deny entry 127.0.0.9/32"
    ]


def test_untrusted_client_cannot_relay(mx):
    for recipient in ("<someone@elsewhere.test>", "<someone%elsewhere.test@example.test>"):
        assert mx.send(make_ham(), [recipient]) in (454, 554)


def test_large_message_is_delivered_quarantined_and_released(mx):
    content = HEADER_BLOCK + TEST_STRING + (b"." + b"z" * 997 + b"\r\n") * 50_000
    assert mx.send(content, format_recipients("postmaster", "inbox")) == 250
    for message in (*mx.pop_delivered(), *release_only_message(mx)):
        is_complete = message.endswith(convert_to_lf(content))
        assert is_complete


def test_size_parameter_over_the_limit_gets_552(mx):
    assert mx.send(make_ham(), sender=f"<a@client.test> SIZE={SIZE_LIMIT + 1}") == 552


def test_client_disconnect_at_any_stage_stores_nothing(mx):
    steps = ["MAIL FROM:<a@client.test>", f"RCPT TO:<{RECIPIENT}>", "DATA"]
    for count in range(len(steps) + 2):
        with mx.connect() as client:
            for step in steps[:count]:
                client.send_command(step)
            if count > len(steps):
                client.send(make_gtube() * 2000)
    assert mx.send(make_ham()) == 250
    assert len(mx.pop_delivered()) == 1
    assert mx.list_quarantined() == []


@pytest.fixture(scope="module")
def dkim_key():
    key = rsa.generate_private_key(65537, 2048)
    key_formats = serialization.PrivateFormat, serialization.PublicFormat
    private = key.private_bytes(
        serialization.Encoding.PEM, key_formats[0].TraditionalOpenSSL, serialization.NoEncryption()
    )
    public = key.public_key().public_bytes(
        serialization.Encoding.DER, key_formats[1].SubjectPublicKeyInfo
    )
    return private, b"v=DKIM1; p=" + base64.b64encode(public)


@pytest.mark.parametrize("canonicalization", [b"simple", b"relaxed"])
def test_dkim_signatures_survive_delivery_and_release(mx, dkim_key, canonicalization):
    private, record = dkim_key
    content = (
        b"From:  a@client.test \r\nTo: inbox\r\nSubject:tight\r\n\t and folded \r\n\r\n"
        + "Grüße  \r\n.\r\n".encode()
        + b"x" * 2000
        + b"\r\n"
        + TEST_STRING
    )
    names = [
        b"from",
        b"to",
        b"subject",
        b"date",
        b"message-id",
    ]  # Two are absent, and must stay so.
    options = {"canonicalize": (canonicalization, canonicalization), "include_headers": names}
    signed = dkim.sign(content, b"test", b"client.test", private, **options) + content
    assert mx.send(signed, format_recipients("postmaster", "inbox")) == 250
    messages = [*mx.pop_delivered(), *release_only_message(mx)]
    assert [dkim.verify(m, dnsfunc=lambda *_, **__: record) for m in messages] == [True, True]
    assert not dkim.verify(messages[0] + b"changed\n", dnsfunc=lambda *_, **__: record)
