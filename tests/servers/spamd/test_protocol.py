"""Requests that Debian's spamc does not send, and the limits."""

import socket
import zlib

import pytest

from tests.support.attachments import build_message, build_pdf
from tests.support.basics import find_free_port
from tests.support.mail import GTUBE, get_header_values, make_gtube, make_ham
from tests.support.site import Site

pytestmark = pytest.mark.slow

MAX_BYTES = 1 << 20


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    spamd = {"listen": find_free_port(), "trusted_clients": ["127.0.0.1"], "timeout": "2s"}
    site = Site(
        tmp_path_factory.mktemp("spamd"),
        spamd=spamd | {"allow_tell": True},
        limits={"message_size": "1MB"},
        rules=[
            {"name": "BAD_LINK", "link_domain": "bad.test", "action": "flag"},
        ],
    )
    yield site.start()
    site.stop()
    assert "Traceback" not in site.read_log()


def send_data(site, data, *, source="127.0.0.1", should_shut_down=True):
    address = "127.0.0.1", site.values["spamd"]["listen"]
    with socket.create_connection(address, 30, (source, 0)) as client:
        client.sendall(data)
        if should_shut_down:
            client.shutdown(socket.SHUT_WR)
        return client.makefile("rb").read()


def build_request(verb, content, headers=b""):
    return b"%b SPAMC/1.5\r\n%bContent-length: %d\r\n\r\n%b" % (
        verb,
        headers,
        len(content),
        content,
    )


def build_compressed(data):
    return build_request(b"PROCESS", data, b"Compress: zlib\r\n")


def test_compressed_request_gets_the_same_reply(site):
    content = make_gtube() + b"padding\r\n" * 100_000
    reply = send_data(site, build_compressed(zlib.compress(content)))
    assert reply.endswith(content)
    assert reply == send_data(site, build_request(b"PROCESS", content))


def test_content_length_is_optional(site):
    expected = b"SPAMD/1.1 0 EX_OK\r\nSpam: True ; 10.0 / 5.0\r\n\r\n"
    assert send_data(site, b"CHECK SPAMC/1.2\r\n\r\n" + make_gtube()) == expected


@pytest.mark.parametrize("data", [b"", b"SKIP SPAMC/1.5\r\n"])
def test_no_request_gets_no_reply(site, data):
    assert send_data(site, data) == b""


INVALID_REQUESTS = {
    "verb": (b"GET / HTTP/1.1\r\n\r\n", 76),
    "negative length": (b"CHECK SPAMC/1.5\r\nContent-length: -1\r\n\r\n", 76),
    "no colon": (b"CHECK SPAMC/1.5\r\nUser\r\n\r\n", 76),
    "unfinished head": (b"CHECK SPAMC/1.5\r\nUser: a\r\n", 76),
    "long line": (b"C" * 200_000, 76),
    "many headers": (b"CHECK SPAMC/1.5\r\n" + b"A: b\r\n" * 2000, 76),
    "short message": (build_request(b"PROCESS", make_ham())[:-1], 76),
    "no message class": (build_request(b"TELL", make_ham(), b"Set: local\r\n"), 76),
    "declared size": (build_request(b"CHECK", bytes(MAX_BYTES + 1)), 65),
    "undeclared size": (b"CHECK SPAMC/1.5\r\n\r\n" + bytes(MAX_BYTES + 1), 65),
    "inflated size": (build_compressed(zlib.compress(bytes(MAX_BYTES + 1))), 65),
    "truncated zlib": (build_compressed(zlib.compress(make_ham())[:-2]), 65),
    "invalid zlib": (build_compressed(b"plain text"), 65),
}


@pytest.mark.parametrize("name", INVALID_REQUESTS)
def test_invalid_request_gets_one_error_line(site, name):
    data, expected_status = INVALID_REQUESTS[name]
    (line,) = send_data(site, data).splitlines()
    assert line.startswith(b"SPAMD/1.0 %d " % expected_status)


def test_stalled_request_times_out(site):
    reply = send_data(site, build_request(b"CHECK", make_ham())[:-1], should_shut_down=False)
    assert reply.startswith(b"SPAMD/1.0 79 ")


def test_untrusted_client_is_refused(site):
    reply = send_data(site, b"", source="127.0.0.2", should_shut_down=False)
    assert reply == b"SPAMD/1.0 77 127.0.0.2 is not in spamd.trusted_clients\r\n"


def test_rule_on_attachment_content_raises_the_reported_score(site):
    content = build_message(
        build_pdf("Invoice", "https://bad.test/pay"), "a.pdf", "application/pdf"
    )
    assert b"Spam: True ; 5.0 / 5.0\r\n" in send_data(site, build_request(b"CHECK", content))


def test_shadow_mode_reports_no_spam(site):
    site.reload(mode="shadow", subject_tag="[SPAM]")
    content = b"X-Spam-Flag: NO\r\nSubject: Test\r\n\r\n" + GTUBE.encode()
    try:
        head, _, output = send_data(site, build_request(b"PROCESS", content)).partition(b"\r\n\r\n")
    finally:
        site.reload(mode="filter", subject_tag=None)
    assert head.endswith(b"Spam: False ; 0.0 / 5.0")
    assert get_header_values(output, "X-Nbmilter-Status")[0].startswith("Yes, score=10.0")
    assert output.partition(b"\r\n")[2] == content
