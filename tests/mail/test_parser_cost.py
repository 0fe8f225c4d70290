import base64
import gzip

import pytest

from nbmilter.errors import UserError
from nbmilter.mail import truncation
from nbmilter.mail.parser import parse_message
from nbmilter.mail.parser_cost import is_cheap_to_parse
from nbmilter.mailboxes.detection import extract_forwarded_messages
from nbmilter.mailboxes.reader import RawMessage

MULTIPART = b"Content-Type: multipart/mixed; boundary=b\n\n"
ENCODED_TEXT = b"Content-Type: text/plain\nContent-Transfer-Encoding: base64\n\naGk=\n"
COSTLY_FIELD = b"X-Any:" + b" =?" * 7000 + b"?=a" * 7000 + b"\n"


def test_costly_header_conceals_no_other_content():
    message = parse_message(
        COSTLY_FIELD + b"From: a@b.example\nSubject: =?utf-8?q?caf=C3=A9?=\n\npills"
    )

    assert (message.sender_address, message.subject, message.text) == (
        "a@b.example",
        "café",
        "pills",
    )


def test_folding_preserves_the_decoded_value():
    raw = b"To: %b\n\n" % b", ".join([b'"=?utf-8?q?Zo=C3=AB?=" <z@b.example>'] * 200)

    assert not is_cheap_to_parse(raw)
    assert parse_message(raw).headers["to"] == [", ".join(['"Zoë" <z@b.example>'] * 200)]


def test_encoded_attached_message_is_parsed():
    headers = b"Content-Type: message/rfc822\nContent-Transfer-Encoding: base64\n\n"

    assert parse_message(headers + base64.encodebytes(COSTLY_FIELD + b"\npills")).text == "pills"


@pytest.mark.parametrize(
    "raw",
    [
        b"To: " + b",\n ".join([b"=?utf-8?q?Zo=C3=AB?= <z@b.example>"] * 1000) + b"\n\n",
        MULTIPART + b"--b\nContent-Type: message/rfc822\n\n" + ENCODED_TEXT,
        MULTIPART.replace(b"mixed", b"digest") + (b"--b\n\n" + ENCODED_TEXT) * 200,
        MULTIPART + b"--b\n\n" + (b"-" * 72 + b"\n") * 1000,
    ],
    ids=["recipients", "bounce", "digest", "horizontal rules"],
)
def test_ordinary_mail_is_not_rebuilt(raw):
    assert is_cheap_to_parse(raw)


def test_parts_after_the_cost_limit_are_truncated(monkeypatch):
    monkeypatch.setattr(truncation, "MAX_COST", 100_000)
    padding = b"+ADw-b+AD4-" * 1000  # <b> in UTF-7.
    part = b"--b\nContent-Type: text/html; charset=utf-7\n\n%b " + padding + b"%b\n"
    raw = MULTIPART + part % (b"one", b"two") + part % (b"three", b"four")

    assert parse_message(truncation.rebuild_message(raw)).text.split()[:3] == [
        "one",
        "two",
        "three",
    ]
    assert "four" not in parse_message(truncation.rebuild_message(raw)).text


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_forwarded_message_is_extracted_unchanged(newline):
    attached = COSTLY_FIELD + b"\n>From here\n"
    raw = MULTIPART + b"--b\nContent-Type: message/rfc822\n\n%b\n--b--\n" % attached

    [message] = extract_forwarded_messages(
        RawMessage("forward", raw.replace(b"\n", newline)), 1 << 20
    )

    assert message.content == attached.replace(b"\n", newline)


def test_size_limit_applies_to_the_sum_of_decompressed_attachments():
    compressed = base64.encodebytes(gzip.compress(b"Subject: a\n\n" + b"a" * 600_000))
    part = b"--b\nContent-Type: a/b; name=a.eml\nContent-Transfer-Encoding: base64\n\n" + compressed

    assert len(extract_forwarded_messages(RawMessage("forward", MULTIPART + part), 1 << 20)) == 1
    with pytest.raises(UserError, match="larger than the limit of 1 MB"):
        extract_forwarded_messages(RawMessage("forward", MULTIPART + part * 2), 1 << 20)
