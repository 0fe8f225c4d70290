"""The front proxy: relay control, STARTTLS, and limits on untrusted clients."""

import re
import smtplib
import ssl
import urllib.error

import pytest

from tests.support.basics import wait_until
from tests.support.certificates import write_certificate
from tests.support.deployment import UNTRUSTED_CLIENT_IP, start_deployment
from tests.support.mail import RECIPIENT, get_header_values, make_gtube, make_ham
from tests.support.postfix import split_config

EXTERNAL_RECIPIENTS = ["<someone@elsewhere.test>"]


def create_tls_context(path):
    context = ssl.create_default_context(cafile=path)
    context.check_hostname = False
    return context


@pytest.fixture(scope="module")
def mx(tmp_path_factory):
    directory = tmp_path_factory.mktemp("front")
    write_certificate(directory / "mx.pem", 30)
    limits = {"connections_per_client": 3, "recipients": 2, "errors": 5, "idle_time": "2s"}
    with start_deployment(
        "front", directory, proxy={"tls_certificate": "mx.pem"}, limits=limits
    ) as mx:
        yield mx


def test_starttls_is_recorded_in_the_received_header(mx):
    with mx.connect() as client:
        client.starttls(context=create_tls_context(mx.site.directory / "mx.pem"))
        assert client.send_command("MAIL FROM:<a@client.test>") == 503
        client.ehlo("client.test")
        assert not client.has_extn("auth")
        assert not client.has_extn("starttls")
        assert client.submit(make_ham() + b"a long message\r\n" * 50_000) == 250
    (message,) = mx.pop_delivered()
    received_pattern = (
        rb"Received: from client.test \(\[127.0.0.2\]\)\n\tby \S+ \(nbmilter\) with ESMTPS;"
    )
    assert re.search(received_pattern, message)
    wait_until(lambda: f"client=unknown[{UNTRUSTED_CLIENT_IP}]" in mx.postfix.read_log())


def test_starttls_discards_pipelined_commands(mx):
    with mx.connect() as client:
        client.send(b"STARTTLS\r\nEHLO injected.test\r\n")
        assert client.getreply()[0] == 220
        client.sock, client.file = (
            create_tls_context(mx.site.directory / "mx.pem").wrap_socket(client.sock),
            None,
        )
        assert client.send_command("MAIL FROM:<a@client.test>") == 503


def test_failed_tls_handshake_affects_only_its_connection(mx):
    with mx.connect() as client:
        assert client.send_command("STARTTLS") == 220
        client.send(b"this is not TLS\r\n" * 10)
        with pytest.raises(smtplib.SMTPServerDisconnected):
            client.getreply()
            client.getreply()
    assert mx.send(make_ham()) == 250
    assert len(mx.pop_delivered()) == 1


def test_renewed_certificate_is_loaded_without_restart(mx):
    expiry = write_certificate(mx.site.directory / "mx.pem", 90)
    with mx.connect() as client:
        assert client.starttls(context=create_tls_context(mx.site.directory / "mx.pem"))[0] == 220
    assert mx.site.get_metric("nbmilter_certificate_expiry_timestamp_seconds") == expiry


def test_client_address_cannot_be_overridden(mx):
    with mx.connect() as client:
        assert not client.has_extn("xclient")
        assert not client.has_extn("xforward")
        assert client.send_command("XCLIENT ADDR=127.0.0.1") == 550
        assert client.send_command("XFORWARD ADDR=127.0.0.1") == 550
        assert client.send_command("PROXY TCP4 127.0.0.1 127.0.0.1 1 25") == 500
        assert client.submit(make_ham(), EXTERNAL_RECIPIENTS) == 454


def test_connection_limit_applies_per_client(mx):
    clients = [mx.connect("127.0.0.3") for _ in range(3)]
    with pytest.raises(smtplib.SMTPConnectError, match="421"):
        mx.connect("127.0.0.3")
    mx.connect("127.0.0.4").close()
    for client in clients:
        client.close()


def test_recipient_limit_defers_further_recipients(mx):
    with mx.connect() as client:
        client.send_command("MAIL FROM:<a@client.test>")
        assert [client.send_command(f"RCPT TO:<{n}@example.test>") for n in range(3)] == [
            250,
            250,
            452,
        ]


@pytest.mark.parametrize(("command", "limit"), [("RCPT TO:<a@example.test>", 5), ("NOOP", 100)])
def test_command_limit_disconnects_the_client(mx, command, limit):
    with mx.connect() as client:
        codes = []
        with pytest.raises(smtplib.SMTPServerDisconnected):
            while len(codes) < limit + 5:
                codes.append(client.send_command(command))
        assert len(codes) >= limit - 2


def test_idle_timeout_disconnects_the_client(mx):
    with mx.connect() as client:
        assert client.getreply()[0] == 421


def test_xclient_passes_the_real_client_also_on_release(tmp_path):
    with start_deployment("front", tmp_path, proxy={"pass_client_by": "xclient"}) as mx:
        assert mx.send(make_ham(), EXTERNAL_RECIPIENTS) == 454
        assert mx.send(make_gtube()) == 250
        mx.site.run("quarantine", "release", mx.list_quarantined()[0]["id"])
        (message,) = mx.pop_delivered()
        assert get_header_values(message, "Received")[0].endswith(f"[{UNTRUSTED_CLIENT_IP}])")
        assert get_header_values(message, "Delivered-To") == [RECIPIENT]


def make_option_remover(option):
    return lambda generated: re.sub(rf"  -o {option}=.*\n", "", generated)


UNSAFE_CONFIGURATIONS = {
    "PROXY is not expected": ({}, make_option_remover("smtpd_upstream_proxy_protocol"), ""),
    "XCLIENT is not allowed": (
        {"pass_client_by": "xclient"},
        make_option_remover("smtpd_authorized_xclient_hosts"),
        "",
    ),
    "Postfix relays for all": ({}, str, "mynetworks = 0.0.0.0/0\n"),
}


@pytest.mark.parametrize("case", UNSAFE_CONFIGURATIONS)
def test_open_relay_defers_mail_until_it_is_fixed(case, tmp_path):
    proxy, edit, main_cf = UNSAFE_CONFIGURATIONS[case]
    constants = {"nbmilter.delivery.relay_probe.PROBE_RETRY_SECONDS": 0.1}
    with start_deployment(
        "front", tmp_path, proxy=proxy, edit=edit, main_cf=main_cf, constants=constants
    ) as mx:
        assert mx.send(make_ham(), EXTERNAL_RECIPIENTS) == 451
        assert mx.send(make_ham()) == 451
        assert mx.site.get_metric("nbmilter_relay_unsafe") == 1
        with pytest.raises(urllib.error.HTTPError, match="503"):
            mx.site.http_get("/healthz")
        mx.postfix.configure(*split_config(mx.site.run("postfix-config").stdout))
        mx.postfix.restart()
        wait_until(lambda: mx.send(make_ham()) == 250, "mail to be accepted")
        assert mx.send(make_ham(), EXTERNAL_RECIPIENTS) == 454


def test_disabled_proxy_protocol_defers_mail_before_the_next_probe(tmp_path):
    with start_deployment("front", tmp_path) as mx:
        assert mx.send(make_ham()) == 250
        generated = make_option_remover("smtpd_upstream_proxy_protocol")(
            mx.site.run("postfix-config").stdout
        )
        mx.postfix.configure(*split_config(generated))
        mx.postfix.restart()
        assert mx.send(make_ham(), EXTERNAL_RECIPIENTS) == 451
