import base64
import mmap
import quopri
import tracemalloc

import pytest

from nbmilter.mail.parser import parse_message
from nbmilter.mail.truncation import MAX_ATTACHMENTS, MAX_MESSAGE_BYTES, truncate_message

PLAIN = b"Subject: offer\n\n"
HTML = b"Subject: offer\nContent-Type: text/html\n\n"
MIXED = b"Subject: offer\nContent-Type: multipart/mixed; boundary=b\n\n"
PDF = b"--b\nContent-Type: application/pdf; name=a.pdf\nContent-Transfer-Encoding: base64\n\n"
TEXT_PART = b"\n--b\n\n"

# Name -> the prefix, the repeated padding, and the suffix that precedes the text.
PADDINGS = {
    "spaces": (PLAIN, b" ", b""),
    "blank lines": (PLAIN, b"\r\n", b""),
    "zero-width": (PLAIN, "\u200b".encode(), b""),
    "entities": (HTML, b"&nbsp;&zwnj; ", b""),
    "one comment": (HTML + b"<!--", b"a <b> ", b"-->"),
    "many comments": (HTML, b"<!-- padding -->", b""),
    "style": (HTML + b"<style>", b"p {color: red}\n", b"</style>"),
    "hidden text": (HTML + b'<div style="display:none">', b"meeting notes ", b"</div>"),
    "nested tags": (HTML, b"<div class=padding>", b""),
    "inline image": (HTML + b'<img src="data:', b"A", b'">'),
    "attachment": (MIXED + PDF, b"QUJD" * 19 + b"\n", TEXT_PART),
    "attachments": (MIXED, PDF + b"QUJD" * 50 + b"\n", TEXT_PART),
    "attached text": (
        MIXED + b"--b\nContent-Disposition: attachment\n\n",
        b"log line\n",
        TEXT_PART,
    ),
    "attached message": (
        MIXED + b"--b\nContent-Type: message/rfc822\nContent-Disposition: attachment\n\n" + HTML,
        b"meeting notes\n",
        TEXT_PART,
    ),
    "preamble": (MIXED, b"no one reads this\n", TEXT_PART),
    "headers": (b"", b"X-Padding: more\n", PLAIN),
    "one header": (b"X-Padding:", b" more\n", HTML),
}


def build_padded_message(name, size):
    start, padding, end = PADDINGS[name]
    return start + padding * (size // len(padding)) + end + b"cheap pills\n"


def test_small_message_is_unchanged():
    assert truncate_message(build_padded_message("style", 1000)) == build_padded_message(
        "style", 1000
    )


@pytest.mark.parametrize("size", [100_000, 1_000_000])
@pytest.mark.parametrize("name", PADDINGS)
def test_text_after_padding_is_retained(name, size):
    raw = build_padded_message(name, size)

    message, truncated = parse_message(raw), truncate_message(raw)

    assert (message.subject, message.text.splitlines()[0]) == ("offer", "cheap pills")
    assert len(truncated) <= MAX_MESSAGE_BYTES
    assert parse_message(truncated) == message


@pytest.mark.parametrize(
    ("encoding", "encode"),
    [("base64", base64.encodebytes), ("quoted-printable", quopri.encodestring)],
)
@pytest.mark.parametrize("charset", ["utf-8", "gbk"])
def test_large_encoded_text_is_decoded(encoding, encode, charset):
    head = f"Content-Type: text/plain; charset={charset}\nContent-Transfer-Encoding: {encoding}\n\n"

    message = parse_message(head.encode() + encode((" " * 700_001 + "免费领取").encode(charset)))

    assert message.text == "免费领取"


def test_output_is_bounded_when_every_limit_is_reached():
    headers = b"X-Long: " + b"h" * 20_000 + b"\n"
    parts = [
        b"--b\nContent-Type: %b; name=%b\nContent-Disposition: %b; filename=%b\n\n%b\n"
        % (media_type, b"n" * 2000, disposition, b"f" * 2000, "😀".encode() * 7000)
        for media_type in (b"image/png", b"text/plain", b"text/html", b"text/other")
        for disposition in (b"inline", b"attachment")
    ]
    late_fields = b"".join(
        b"%b: %b\n" % (name, b"x" * 3000) for name in (b"To", b"Cc", b"From", b"Date")
    )
    raw = headers * 10 + late_fields + MIXED + b"".join(part * 25 for part in parts)

    assert len(truncate_message(raw)) <= MAX_MESSAGE_BYTES
    assert len(parse_message(raw).attachments) == MAX_ATTACHMENTS


@pytest.mark.parametrize("name", ["attachment", "spaces", "style", "one header"])
def test_memory_mapped_message_is_not_copied(name, tmp_path):
    (tmp_path / "spool").write_bytes(build_padded_message(name, 30_000_000))
    with (tmp_path / "spool").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    tracemalloc.start()
    message = parse_message(mapped)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert message.text == "cheap pills"
    assert peak_bytes < 15_000_000
    mapped.close()  # Raises BufferError if a view of the map still exists.
