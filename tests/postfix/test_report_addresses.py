"""Report addresses in all four placements, against a real Postfix."""

import email
import email.policy
from email.message import EmailMessage

import pytest

from nbmilter.config.report_addresses import ReportAddressSettings
from nbmilter.config.root import Settings
from nbmilter.filtering.report_intake import select_report_recipients
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.postfix.report_addresses import build_report_options, build_report_parameters
from tests.support.basics import find_free_port, wait_until
from tests.support.deployment import PLACEMENTS, RawSmtpClient, start_deployment
from tests.support.mail import GTUBE, get_header_values, make_ham, make_spam

SPAM, HAM = "spam@example.test", "not-spam@example.test"
ANN, BOB = "ann@example.test", "bob@example.test"
# Postfix doesn't refuse an outsider's mail to this one, as if its access line were missing.
UNGUARDED = "unguarded@example.test"
# XCLIENT sets the login, which permit_sasl_authenticated honors only if SASL is enabled.
SUBMISSION_OPTIONS = """\
  -o smtpd_authorized_xclient_hosts=127.0.0.1
  -o smtpd_sasl_auth_enable=yes
"""
MAIN_CF = f"virtual_mailbox_maps = inline:{{ {ANN}=inbox/, {BOB}=inbox/ }}\n"


@pytest.fixture(scope="module", params=PLACEMENTS)
def mx(request, tmp_path_factory):
    port = find_free_port()
    line = f"127.0.0.1:{port} inet n - n - - smtpd\n"

    def edit_config(text):
        text = text.replace(f"{{ {UNGUARDED} = nbmilter_reporters }}, ", "")
        return text.replace(line, line + SUBMISSION_OPTIONS)

    with start_deployment(
        request.param,
        tmp_path_factory.mktemp("reports"),
        main_cf=MAIN_CF,
        trained=True,
        edit=edit_config,
        config_options=[f"--submission-service=127.0.0.1:{port}"],
        submission={"listen": find_free_port()},
        domains=["example.test"],
        internal_networks=["127.0.0.1"],
        journal={"copies": "all"},
        report_addresses={"spam": [SPAM, UNGUARDED], "ham": [HAM]},
    ) as deployment:
        deployment.submission_port = port
        yield deployment


def make_forward(original=None, text=GTUBE, subject="FW: see this", **headers):
    message = EmailMessage(email.policy.SMTP)
    for name, value in {"From": ANN, "Subject": subject, **headers}.items():
        message[name.replace("_", "-")] = value
    message.set_content(text)
    if original:
        message.add_attachment(original, "application", "octet-stream", filename="original.eml")
    return message.as_bytes()


def send_report(mx, content, recipients=(SPAM,), sender=ANN, source="127.0.0.1"):
    with mx.connect(source) as client:
        return client.submit(content, [f"<{each}>" for each in recipients], f"<{sender}>")


def submit_report(mx, content, recipients, sender=ANN):
    with RawSmtpClient(mx.submission_port, "127.0.0.1") as client:
        assert client.send_command(f"XCLIENT ADDR=127.0.0.8 LOGIN={ANN}") == 220
        client.ehlo()
        return client.submit(content, [f"<{each}>" for each in recipients], f"<{sender}>")


def pop_settled_mail(mx):
    mx.wait_until_queue_empty()
    directory = mx.site.state_dir / "report-queue"
    wait_until(lambda: not any(directory.glob("*")), "an empty report queue", timeout=90)
    return mx.pop_delivered()


def pop_reply_text(mx, recipient=ANN):
    (content,) = pop_settled_mail(mx)
    reply = email.message_from_bytes(content, policy=email.policy.default)
    assert (reply["Return-Path"], reply["Delivered-To"]) == ("<>", recipient)
    assert reply["Auto-Submitted"] == "auto-replied"
    return reply.get_content()


def list_events(mx):
    events = mx.site.run_json("lessons", "list", "--source=report")
    return {event["id"]: (event["teacher"], event["label"]) for event in events}


def get_newest_event(mx):
    return max(list_events(mx).items())[1]


def test_attached_original_is_learned_and_answered(mx):
    assert send_report(mx, make_forward(make_spam(1001)), ["Spam@example.test"]) == 250
    assert "Learned as spam.\nIts score was " in pop_reply_text(mx)
    assert get_newest_event(mx) == (ANN, "spam")
    assert not mx.list_quarantined()  # The report contains GTUBE.
    wait_until(lambda: "reported" in mx.site.read_log(), "the log line")


def test_submission_port_takes_report_and_delivers_other_copy(mx):
    assert submit_report(mx, make_forward(make_ham(1002)), [HAM, BOB]) == 250
    messages = {get_header_values(each, "Delivered-To")[0]: each for each in pop_settled_mail(mx)}
    assert messages.keys() == {ANN, BOB}
    assert b"Learned as not spam." in messages[ANN]
    assert get_newest_event(mx) == (ANN, "ham")


def test_inline_forward_finds_only_the_users_own_mail(mx):
    original = (
        b'From: "Shop News" <news@shop.test>\r\nSubject: Autumn catalogue\r\n'
        b"Message-ID: <autumn@shop.test>\r\n\r\nThe meeting agenda is attached for review.\r\n"
    )
    assert mx.send(original, [f"<{ANN}>"]) == 250
    wait_until(lambda: mx.site.run("trace", "catalogue", check=False).stdout, "the journal")
    mx.pop_delivered()
    text = "From: Shop News\nSubject: Autumn catalogue\n\n> The meeting agenda is attached for\n"
    forward = make_forward(text=text, subject="WG: Autumn catalogue")
    assert send_report(mx, forward, sender=BOB) == 250
    assert "has no copy" in pop_reply_text(mx, BOB)
    assert send_report(mx, forward) == 250
    assert '"Autumn catalogue"' in pop_reply_text(mx)
    (event,) = mx.site.run_json("lessons", "list", "--message-id=<autumn@shop.test>")
    assert (event["teacher"], event["label"]) == (ANN, "spam")


def test_outsider_trains_nothing_and_gets_no_mail(mx):
    events, forward = list_events(mx), make_forward(make_spam(1003), text="Hello")
    assert send_report(mx, forward, source="127.0.0.2") == 554
    expected_code = 250 if mx.placement == "after-queue" else 550
    assert send_report(mx, forward, [UNGUARDED], source="127.0.0.2") == expected_code
    assert send_report(mx, forward, [UNGUARDED], sender="eve@outside.test") == expected_code
    assert send_report(mx, forward, [UNGUARDED, BOB], source="127.0.0.2") == 250
    assert [get_header_values(each, "Delivered-To") for each in pop_settled_mail(mx)] == [[BOB]]
    expected_count = 3 if mx.placement == "after-queue" else 1
    assert [each["recipients"] for each in mx.list_quarantined()] == [[UNGUARDED]] * expected_count
    assert list_events(mx) == events
    assert "status=bounced" not in mx.postfix.read_log()


def test_auto_reply_is_neither_learned_nor_answered(mx):
    events = list_events(mx)
    assert send_report(mx, make_forward(make_spam(1004), Auto_Submitted="auto-replied")) == 250
    assert pop_settled_mail(mx) == []
    assert list_events(mx) == events


def test_inline_forward_finds_quarantined_original(mx):
    original = f"From: a@b.test\r\nMessage-ID: <held@b.test>\r\n\r\n{GTUBE}\r\n".encode()
    assert mx.send(original, [f"<{ANN}>"]) == 250
    mx.wait_until_queue_empty()
    assert submit_report(mx, make_forward(References="<a@b.test> <held@b.test>"), [SPAM]) == 250
    assert "still in the quarantine" in pop_reply_text(mx)


def test_storage_error_defers_report(mx):
    directory = mx.site.state_dir / "report-queue"
    if directory.exists():
        directory.rmdir()
    directory.touch()
    try:
        assert submit_report(mx, make_forward(make_spam(1005)), [SPAM]) == 452
    finally:
        directory.unlink()


def test_only_reports_are_deferred_while_daemon_is_down(mx):
    mx.site.stop()
    try:
        with RawSmtpClient(mx.submission_port, "127.0.0.1") as client:
            assert client.send_command(f"XCLIENT ADDR=127.0.0.8 LOGIN={ANN}") == 220
            client.ehlo()
            assert client.send_command(f"MAIL FROM:<{ANN}>") == 250
            assert client.send_command(f"RCPT TO:<{SPAM}>") == 451
            assert client.send_command(f"RCPT TO:<{BOB}>") == 250
    finally:
        mx.site.start()
    assert submit_report(mx, make_forward(make_spam(1006)), [SPAM, HAM]) == 250
    assert pop_reply_text(mx)
    assert "closing a milter connection" not in mx.site.read_log()


def test_submission_service_with_own_restrictions_gets_the_check():
    name = "smtpd_recipient_restrictions"
    options = build_report_options("inet:127.0.0.1:1", {name: "permit_sasl_authenticated,reject"})
    assert options[name] == (
        "check_recipient_access $nbmilter_report_access, permit_sasl_authenticated,reject"
    )
    assert build_report_options("inet:127.0.0.1:1", options) == options
    assert name not in build_report_options("inet:127.0.0.1:1", {})


def test_default_settings_take_no_mail():
    address = EnvelopeAddress.parse(f"<{SPAM}>")
    assert select_report_recipients(Envelope(address, [address]), Settings()) == []


def test_parameters_keep_existing_entries_and_are_idempotent():
    settings = Settings(report_addresses=ReportAddressSettings(spam=(SPAM,)))
    parameters = build_report_parameters(settings, {"transport_maps": "hash:/etc/transport"})
    assert parameters["transport_maps"] == "$nbmilter_report_transport, hash:/etc/transport"
    assert build_report_parameters(settings, parameters) == parameters
    assert build_report_parameters(Settings(), {}) == {}
