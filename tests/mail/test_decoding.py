"""Charsets, encoded words and file names are read as a mail client shows them."""

import base64

import pytest

from nbmilter.mail import charsets
from nbmilter.mail.parser import parse_message
from nbmilter.mail.truncation import rebuild_message

FRENCH = "La séance de lundi est reportée à mardi, même heure."
RUSSIAN = "Счёт за январь во вложении, оплатите до пятницы"


@pytest.fixture(params=[bytes, rebuild_message], ids=["whole", "truncated"])
def parse(request):
    return lambda raw: parse_message(request.param(raw))


@pytest.mark.parametrize(
    "parameters",
    [
        "x-charset=utf-16; charset=koi8-r",
        'name="a; charset=utf-16"; charset="koi8-r"',
        'name="a\\"; charset=utf-16"; CHARSET = koi8-r',
        "(charset=utf-16) charset=koi8-r (Cyrillic)",
        "charset*0=koi; charset*1=8-r",
        "charset*=us-ascii'en'koi8%2Dr",
    ],
)
def test_charset_parameter_follows_mime_syntax(parse, parameters):
    raw = f"Content-Type: text/plain; {parameters}\n\nя".encode("koi8-r")
    assert parse(raw).text == "я"


def test_false_utf16_label_does_not_conceal_text(parse):
    assert parse(b"Content-Type: text/plain; charset=utf-16\n\nA prize").text == "A prize"


@pytest.mark.parametrize("label", ["", "; charset=us-ascii", "; charset=unknown-8bit"])
@pytest.mark.parametrize(
    ("text", "charset"),
    [
        (FRENCH, "cp1252"),
        (FRENCH, "utf-8"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8-r"),
        ("会議は金曜日に変更になりました", "cp932"),
        ("会議は金曜日に変更になりました", "euc-jp"),
        ("会議は金曜日に変更になりました", "iso-2022-jp"),
        ("会议改到星期五举行请通知大家", "gbk"),
        ("會議改到星期五舉行請通知大家", "big5"),
        ("회의는 금요일로 변경되었습니다", "euc-kr"),
    ],
)
def test_undeclared_charset_is_detected(parse, text, charset, label):
    assert parse(f"Content-Type: text/plain{label}\n\n{text}".encode(charset)).text == text


def test_utf8_with_one_invalid_byte_stays_utf8(parse):
    assert parse(b"\n" + RUSSIAN.encode() + b"\xd0").text == RUSSIAN + "\ufffd"


@pytest.mark.parametrize(
    "meta",
    ["<META CHARSET=koi8-r>", '<meta http-equiv=Content-Type content="text/html; charset=koi8-r">'],
)
def test_meta_charset_applies_without_a_header_charset(parse, meta):
    assert parse(f"Content-Type: text/html\n\n{meta}я".encode("koi8-r")).text == "я"
    raw = f"Content-Type: text/html; charset=cp1251\n\n{meta}я".encode("cp1251")
    assert parse(raw).text == "я"


def test_detections_are_limited_for_each_message(parse, monkeypatch):
    calls = []
    monkeypatch.setattr(charsets, "_detect_charset", lambda content: calls.append(1) or "cp1252")
    message = parse(b"Content-Type: multipart/mixed; boundary=b\n\n" + b"--b\n\ncaf\xe9\n" * 50)
    assert message.text.split() == ["café"] * 50
    assert len(calls) == charsets.MAX_DETECTIONS


def test_raw_subject_without_a_charset_is_detected(parse):
    assert parse(f"Subject: {RUSSIAN}\n\nbody".encode("cp1251")).subject == RUSSIAN


def encode_words(charset, *chunks):
    return "\n ".join(f"=?{charset}?B?{base64.b64encode(chunk).decode()}?=" for chunk in chunks)


@pytest.mark.parametrize(
    ("encoded", "expected"),
    [
        (encode_words("utf-8", b"caf\xc3", b"\xa9"), "café"),
        ("=?UTF-8?Q?caf=C3?= =?utf-8?b?qQ==?=", "café"),
        ("=?utf-8?B?Y2Fmw6k===?=", "café"),
        ("=?utf-8?B?Y2Fmw6k?=", "café"),
        ("=?iso-8859-1*fr-CA?Q?un_caf=E9?= noir", "un café noir"),
        (encode_words("cp932", b"\x82", b"\xa0"), "あ"),
        (encode_words("cp936", "发票".encode("gbk")), "发票"),
        (encode_words("iso-2022-jp*ja", *[c.encode("iso-2022-jp") for c in "会議"]), "会議"),
    ],
)
def test_irregular_encoded_words_are_decoded(parse, encoded, expected):
    message = parse(
        f"From: {encoded} <a@b.test>\nSubject: {encoded}\n"
        f'Content-Type: application/zip; name="{encoded}"\n\nx'.encode()
    )
    assert (message.subject, message.sender_name) == (expected, expected)
    assert message.sender_address == "a@b.test"
    assert message.attachments[0].name == expected


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (
            "Disposition: attachment; filename*0*=utf-8''%C3;\n filename*1*=%A9; filename*2=.7z",
            "é.7z",
        ),
        ("Disposition: attachment; filename*1*=%A9.7z; filename*0*=utf-8'fr'%C3", "é.7z"),
        ("Disposition: attachment; filename*=cp932''%82%A0.7z", "あ.7z"),
        ("Type: application/zip; name*0*=gbk''%B7; name*1*=%A2.7z", "发.7z"),
    ],
)
def test_file_name_sections_are_joined_before_decoding(parse, header, expected):
    raw = (
        "Content-Type: multipart/mixed; boundary=b\n\n--b\n\ntext\n"
        f"--b\nContent-Type: image/png; name=a.png\n\nx\n--b\nContent-{header}\n\nx\n--b--\n"
    )
    assert [name for name, _ in parse(raw.encode()).attachments] == ["a.png", expected]
