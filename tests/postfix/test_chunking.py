"""The before-queue proxy reinjects with BDAT, which must queue the same bytes as DATA."""

import random
import re

import pytest

from tests.support.basics import wait_until
from tests.support.deployment import start_deployment
from tests.support.mail import RECIPIENT, SENDER, make_ham

FRAGMENTS = [b"\r\n", b"\r\n", b"\r", b".", b"\r\n.", b" ", b"\0", b"\xff", b"From ", b"x" * 2047]


def make_contents():
    generator = random.Random(1)
    bodies = [b"".join(generator.choices(FRAGMENTS, k=40)) for _ in range(20)]
    bodies += [b"x" * length + b"\r\n.\r\nQUIT" for length in (2046, 2047, 2048, 4096, 100_000)]
    return [b"Subject: %d\r\n\r\n%b\r\nEnd\r\n" % item for item in enumerate(bodies)]


@pytest.fixture(scope="module")
def mx(tmp_path_factory):
    main_cf = "smtpd_data_restrictions = reject_unauth_pipelining\n"
    with start_deployment("before-queue", tmp_path_factory.mktemp("bdat"), main_cf=main_cf) as mx:
        yield mx


def deliver_contents(mx):
    with mx.connect() as client:
        assert {client.submit(content) for content in make_contents()} == {250}
    return sorted(message.partition(b"\nSubject: ")[2] for message in mx.pop_delivered())


def test_bdat_delivers_the_same_bytes_as_data(mx, tmp_path):
    main_cf = "smtpd_discard_ehlo_keywords = chunking\n"
    with start_deployment("before-queue", tmp_path, main_cf=main_cf) as without_chunking:
        expected = deliver_contents(without_chunking)
    assert len(expected) == len(make_contents())
    assert deliver_contents(mx) == expected
    wait_until(lambda: "bdat=" in mx.postfix.read_log(), "BDAT in the log")


def test_reply_does_not_reveal_the_size_of_the_added_headers(mx):
    with mx.connect() as client:
        client.mail(SENDER)
        client.rcpt(RECIPIENT)
        _, text = client.data(make_ham())
    assert re.fullmatch(rb"2\.0\.0 Ok: queued as \w+", text)
    assert len(mx.pop_delivered()) == 1
