"""Milter-specific behavior: releases, SASL authentication, and the Unix socket."""

import re
import socketserver
import struct
import tempfile
import threading
from pathlib import Path

import pytest

from nbmilter.delivery.routes import RELEASE_SOURCE
from nbmilter.protocol import milter as codec
from tests.support.deployment import UNTRUSTED_CLIENT_IP, start_deployment
from tests.support.mail import RECIPIENT, get_header_values, make_gtube, make_ham
from tests.support.postfix import split_config


class SecondMilter(socketserver.BaseRequestHandler):
    """Records what a DKIM milter would receive: each message's client address and headers."""

    def handle(self):
        decoder, address = codec.Decoder(), None
        while data := self.request.recv(65536):
            for command, payload in decoder.feed(data):
                if command == codec.Command.OPTIONS:
                    self.request.sendall(codec.encode_packet(b"O", struct.pack(">III", 6, 0, 0)))
                    continue
                if command == codec.Command.CONNECT:
                    address = codec.decode_connect(payload)[2]
                elif command == codec.Command.HEADER:
                    self.server.headers.append(codec.decode_strings(payload))
                elif command == codec.Command.END_OF_MESSAGE:
                    self.server.clients.append(address)
                if command not in b"ADKQ":
                    self.request.sendall(codec.CONTINUE)


@pytest.fixture
def second_milter():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), SecondMilter) as server:
        server.daemon_threads, server.clients, server.headers = True, [], []
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_postfix_config_prints_one_main_cf_line(site):
    site.configure(proxy=None, milter={})
    main_cf, master_cf = split_config(site.run("postfix-config").stdout)
    lines = [line for line in main_cf.splitlines() if line and line[0] != "#"]
    assert lines == ["smtpd_milters = inet:127.0.0.1:8891"]
    assert "\n127.0.0.1:925 inet " in master_cf


def test_release_keeps_the_client_and_binds_the_token_to_the_envelope(tmp_path, second_milter):
    def prepend_milter(generated):
        port = second_milter.server_address[1]
        return re.sub("(smtpd_milters ?= ?)", rf"\1inet:127.0.0.1:{port},", generated)

    debian_default = "mynetworks = 127.0.0.0/8\n"
    with start_deployment("milter", tmp_path, edit=prepend_milter, main_cf=debian_default) as mx:
        content = make_gtube(sender="boss@example.test")
        assert mx.send(content) == 250
        mx.site.run("quarantine", "release", mx.list_quarantined()[0]["id"])
        (message,) = mx.pop_delivered()
        assert second_milter.clients == [UNTRUSTED_CLIENT_IP, UNTRUSTED_CLIENT_IP]

        token = dict(second_milter.headers)["X-Nbmilter-Pass"]
        assert token.encode() not in message
        replayed = f"X-Nbmilter-Pass: {token}\r\n".encode() + content
        assert mx.send(replayed, ["<other@example.test>"]) == 250
        assert mx.send(replayed, sender="<other@client.test>") == 250
        assert (len(mx.list_quarantined()), mx.pop_delivered()) == (2, [])


@pytest.mark.parametrize(
    ("mynetworks", "is_released"), [("127.0.0.1", True), ("127.0.0.0/8", False)]
)
def test_release_without_reinjection_listener_requires_an_untrusted_source(
    tmp_path, mynetworks, is_released
):
    def remove_master_cf(generated):
        return split_config(generated)[0]

    with start_deployment(
        "milter", tmp_path, edit=remove_master_cf, main_cf=f"mynetworks = {mynetworks}\n"
    ) as mx:
        mx.send(make_gtube())
        result = mx.site.run("quarantine", "release", mx.list_quarantined()[0]["id"], check=False)
        assert (len(mx.pop_delivered()), len(mx.list_quarantined())) == (
            (1, 0) if is_released else (0, 1)
        )
        assert is_released or "postfix-config" in result.stderr


def test_quarantined_recipient_is_removed_in_any_address_syntax(tmp_path):
    address_forms = [
        "<@relay.test,@other.test:a@example.test>",
        '"b c"@example.test',
        "d@example.test",
    ]
    with start_deployment("milter", tmp_path, recipients={RECIPIENT: {"quarantine": None}}) as mx:
        assert mx.send(make_gtube(), [*address_forms, f"<@relay.test:{RECIPIENT}>"]) == 250
        (message,) = mx.pop_delivered()
        assert get_header_values(message, "Delivered-To") == [RECIPIENT]
        (quarantined,) = mx.list_quarantined()
        assert quarantined["recipients"] == [
            '"b c"@example.test',
            "a@example.test",
            "d@example.test",
        ]


def test_authenticated_mail_is_not_filtered_by_default(tmp_path):
    def send_authenticated():
        with mx.connect(RELEASE_SOURCE) as client:
            assert client.send_command(f"XCLIENT ADDR={UNTRUSTED_CLIENT_IP} LOGIN=sales") == 220
            client.ehlo("client.test")
            assert client.submit(make_gtube()) == 250

    main_cf = f"smtpd_authorized_xclient_hosts = {RELEASE_SOURCE}\n"  # Instead of SASL.
    with start_deployment("milter", tmp_path, main_cf=main_cf) as mx:
        send_authenticated()
        (message,) = mx.pop_delivered()
        assert b"X-Spam" not in message
        assert mx.send(make_gtube(), sender="<a@client.test> AUTH=sales") in (250, 555)
        assert mx.pop_delivered() == []

        mx.site.reload(filter_own_users=True)
        quarantined_count = len(mx.list_quarantined())
        send_authenticated()
        assert len(mx.list_quarantined()) == quarantined_count + 1


def test_header_size_and_count_limits(tmp_path):
    with start_deployment(
        "milter", tmp_path, recipients={"lenient@example.test": {"quarantine": None}}
    ) as mx:
        # With any milter, Postfix truncates a header at 60,000 bytes. Quarantining must not
        # truncate it further.
        header = b"X-Huge: a\r\n" + (b" " + b"h" * 78 + b"\r\n") * 1000
        assert (
            mx.send(header + make_gtube(), ["<lenient@example.test>", "<inbox@example.test>"])
            == 250
        )
        (delivered,) = mx.pop_delivered()
        mx.site.run("quarantine", "release", mx.list_quarantined()[0]["id"])
        (released,) = mx.pop_delivered()
        assert released.partition(b"X-Huge")[2] == delivered.partition(b"X-Huge")[2]
        assert mx.send(b"X-Spam-Flag: NO\r\n" * 1001 + make_ham()) == 552


def test_unix_socket_milter_defers_mail_while_stopped(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        milter = {"listen": f"unix:{directory}/milter.sock"}
        with start_deployment("milter", tmp_path, milter=milter, workers=2) as mx:
            assert mx.send(make_ham()) == 250
            mx.site.stop()
            assert mx.send(make_ham()) == 451
            mx.site.start()
            assert mx.send(make_ham()) == 250
            assert [len(get_header_values(m, "X-Spam-Score")) for m in mx.pop_delivered()] == [1, 1]
