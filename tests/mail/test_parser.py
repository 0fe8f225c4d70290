import base64
import quopri

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmilter.mail.parser import GTUBE, Attachment, parse_message
from nbmilter.mail.truncation import rebuild_message

MIXED = b"""From: =?utf-8?q?Caf=C3=A9?= <Desk@shop.example>
Subject: =?iso-8859-1?q?men=FC?=
Message-ID:  <1@shop.example>
X-Twice: one
x-twice: two
Content-Type: multipart/mixed; boundary="outer"

--outer
Content-Type: text/plain
Content-Disposition: attachment; filename*=utf-8''n%C3%B6tes.txt

attached words
--outer
Content-Type: multipart/alternative; boundary=outer2

--outer2
Content-Transfer-Encoding: quoted-printable

plain wo=
rds http://plain.example/a
--outer2
Content-Type: text/html

<p>shown <a href="http://html.example/">words</a>
--outer2--
--outer
Content-Type: message/rfc822

Subject: inner

forwarded words
--outer
Content-Type: image/png; name=logo.png
Content-Transfer-Encoding: base64

iVBORw0K
--outer--
"""


@pytest.mark.parametrize("raw", [MIXED, rebuild_message(MIXED)], ids=["as sent", "rebuilt"])
def test_nested_multipart_fields_are_parsed(raw):
    message = parse_message(raw)

    assert (message.subject, message.message_id) == ("menü", "<1@shop.example>")
    assert (message.sender_name, message.sender_address) == ("Café", "Desk@shop.example")
    assert message.headers["x-twice"] == ["one", "two"]
    assert message.headers["content-type"] == ['multipart/mixed; boundary="outer"']
    assert message.text.splitlines() == [
        "shown words",
        "plain words http://plain.example/a",
        "forwarded words",
        "attached words",
    ]
    assert message.links == [("http://html.example/", "words"), ("http://plain.example/a", "")]
    assert message.attachments == [
        Attachment("nötes.txt", "text/plain"),
        Attachment("logo.png", "image/png"),
    ]


@pytest.mark.parametrize(
    ("text", "codec", "label"),
    [
        ("Grüße", "utf-8", None),
        ("Grüße", "utf-8", "us-ascii"),
        ("“Grüße”", "cp1252", "iso-8859-1"),
        ("привет", "koi8-r", "KOI8-R"),
        ("镕基你好", "gbk", "gb2312"),
        ("發票", "big5", "big5"),
        ("こんにちは", "shift_jis", "Shift_JIS"),
        ("안녕", "euc-kr", "ks_c_5601-1987"),
        ("안녕", "cp949", "cp949"),
        ("こんにちは", "cp932", "CP932"),
    ],
)
def test_raw_text_is_decoded_in_the_body_and_the_subject(text, codec, label):
    content_type = f'Content-Type: text/plain; charset="{label}"\n' if label else ""

    message = parse_message(f"Subject: {text}\n{content_type}\n{text}\n".encode(codec))

    assert (message.subject, message.text) == (text, text)


@pytest.mark.parametrize("transform", [bytes, rebuild_message])
@pytest.mark.parametrize(
    ("head", "body", "text"),
    [
        (b"text/plain; charset=iso-2022-kr", b"cheap pills", "cheap pills"),
        (b"text/plain; charset=hz-gb-2312", b"cheap pills", "cheap pills"),
        (b"text/plain; charset=no-such-charset", b"cheap pills", "cheap pills"),
        (b"text/plain; charset=utf-7", b"caf+AOk- 1+-1", "café 1+1"),
        (b"text/plain", b"cheap caf\xe9 pills", "cheap café pills"),
        (b"text/plain; charset=utf-16", "你好".encode("utf-16"), "你好"),
        (
            b"text/plain\nContent-Transfer-Encoding: quoted-printable",
            "你好 ca= \nf=C3=A9".encode(),
            "你好 café",
        ),
    ],
)
def test_unusual_encoding_loses_no_text(head, body, text, transform):
    assert parse_message(transform(b"Content-Type: %b\n\n%b" % (head, body))).text == text


def test_undelimited_encoded_word_is_decoded():
    assert parse_message(b"Subject: caf=?latin1?q?=E9?=\n\n").subject == "café"


def test_encoded_word_in_file_name_is_decoded():
    message = parse_message(b'Content-Type: image/png; name="=?utf-8?q?caf=C3=A9?=.png"\n\n')

    assert message.attachments == [Attachment("café.png", "image/png")]


def test_uppercase_url_is_extracted():
    assert parse_message(b"\nHTTPS://A.EXAMPLE ftp://b.example").links == [
        ("https://A.EXAMPLE", "")
    ]


def test_encoded_words_beside_raw_text_are_decoded():
    assert (
        parse_message("Subject: café =?utf-8?q?cr=C3=A8me?=\n\n".encode()).subject == "café crème"
    )


@pytest.mark.parametrize(
    "raw",
    [
        b"cheap pills",
        b" Subject: starts with a space\n\ncheap pills",
        b"Content-Transfer-Encoding: base64\n\nY2hlYXAg*cGlsbHM",
        b"Content-Transfer-Encoding: base64\n\nY2hlYXAgcGlsbHM=\n-- \na list's footer",
        b"Content-Transfer-Encoding: base64\n\nY2hl YXAg *cGls bHM=",
        b"Content-Transfer-Encoding: base64\n\nY2hlYXAgcGlsbHMgCg== stray",
        b"Content-Transfer-Encoding: base64\n\n" + b"Y2hl YXAg cGls bHMg\n" * 20_000,
        b"Content-Transfer-Encoding: base64\n\nbuy cheap pills, now!",
        b"Content-Transfer-Encoding: base64 \n\nY2hlYXAgcGlsbHM=",
        b"Content-Type: multipart/mixed\n\ncheap pills",
        b"Content-Type: multipart/mixed; boundary=a\n\n--b\n\ncheap pills",
        b"Content-Type: multipart/mixed; boundary=a\n\n--a\n\ncheap pills",
        b"Content-Type: text/plain charset=us-ascii\n\ncheap pills",
        b"Content-Type: text/calendar\n\nSUMMARY:cheap pills",
        b"Content-Type: message/rfc822\n\n" * 400 + b"\ncheap pills",
        b"Subject: " + b"=?" * 40_000 + b"\n\ncheap pills",
    ],
    ids=lambda raw: raw[:60].decode(),
)
def test_malformed_message_text_is_extracted(raw):
    assert "cheap pills" in parse_message(raw).text


@pytest.mark.parametrize(
    ("header", "address"),
    [
        (b'"boss@bank.example" <x@other.example>', "x@other.example"),
        (b"=?utf-8?q?=3Cboss=40bank.example=3E?= <x@other.example>", "x@other.example"),
        (b"=?utf-8?q?Boss_=3Cboss=40bank.example=3E?=", ""),
        (b"x@other.example (boss@bank.example)", "x@other.example"),
        (b"<>", ""),
    ],
)
def test_display_name_is_not_parsed_as_address(header, address):
    assert parse_message(b"From: %b\n\nhello" % header).sender_address == address


@pytest.mark.parametrize("filler_count", [0, 5_000, 200_000])
@pytest.mark.parametrize(
    ("encoding", "encode"),
    [("7bit", bytes), ("base64", base64.encodebytes), ("quoted-printable", quopri.encodestring)],
)
def test_gtube_is_found_anywhere_in_the_body(encoding, encode, filler_count):
    body = encode(b"word " * filler_count + GTUBE.encode())

    assert parse_message(
        b"Content-Transfer-Encoding: %b\n\n%b" % (encoding.encode(), body)
    ).has_gtube


def test_gtube_in_header_is_ignored():
    assert not parse_message(f"Subject: {GTUBE}\n\nhello".encode()).has_gtube


FRAGMENTS = st.one_of(
    st.binary(max_size=8),
    st.sampled_from(MIXED.splitlines(keepends=True)),
    st.sampled_from(
        [b"\n", b"\r", b"<!--", b"<p hidden>", b"&#x", b"=?", b"charset=utf-16", b"\\"]
    ),
)


@settings(derandomize=True, max_examples=400, deadline=None, database=None)
@given(st.integers(0, len(MIXED)), st.lists(FRAGMENTS, max_size=25), st.integers(0, len(MIXED)))
def test_parser_accepts_arbitrary_bytes(head, fragments, tail):
    raw = MIXED[:head] + b"".join(fragments) + MIXED[tail:]

    for message in (parse_message(raw), parse_message(rebuild_message(raw))):
        assert len(message.text) <= 6000
        assert not any(
            "\ud800" <= character <= "\udfff" for character in message.subject + message.text
        )
