import codecs
import gzip
import os
import threading
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbmilter.classifier.features import extract_features
from nbmilter.errors import UserError
from nbmilter.mailboxes.detection import extract_forwarded_messages, get_non_mail_reason
from nbmilter.mailboxes.reader import RawMessage, extract_messages, find_messages
from nbmilter.storage.training.sample_content import TrainingSample
from tests.support.training import build_mbox, make_maildir

FIRST = (
    "From: office@partner.example\nTo: inbox@example.org\nSubject: Café\n"
    "Content-Type: text/plain; charset=utf-8\n\nGrüße.\n\nFrom now on, at ten.\n"
).encode()
SECOND = b"From: desk@partner.example\nSubject: Second\n\nBody.\n"
BOTH = [FIRST, SECOND]


def read_contents(*paths):
    return [message.content[:] for message in find_messages(paths)]


def compute_fingerprints_and_features(messages):
    samples = [TrainingSample.from_content(message, "ham", "") for message in messages]
    return [(sample.fingerprint, extract_features(sample.message).tolist()) for sample in samples]


def convert_to_crlf(data):
    return data.replace(b"\n", b"\r\n")


def prepend_headers(headers):
    return [headers + message for message in BOTH]


MBOXES = {
    "plain": build_mbox(BOTH),
    "windows": codecs.BOM_UTF8 + convert_to_crlf(build_mbox(BOTH)),
    "utf-16": build_mbox(BOTH).decode().encode("utf-16"),
    "blank lines first": b"\n\n" + build_mbox(BOTH),
    "gzip": gzip.compress(build_mbox(BOTH)),
    "thunderbird": convert_to_crlf(
        build_mbox(prepend_headers(b"X-Mozilla-Status: 0001\n"), b"From - Thu Jan 01 00:00:00 2026")
    ),
    "thunderbird without dates": build_mbox(BOTH, b"From "),
    "gmail": convert_to_crlf(
        build_mbox(
            prepend_headers(b"X-GM-THRID: 17\nX-Gmail-Labels: Spam,Opened\n"),
            b"From 1754@xxx Thu Jan 01 00:00:00 +0000 2026",
        )
    ),
    "no-break spaces": build_mbox(
        BOTH, b"From a Thu Jan 1 00:00:00 2026".replace(b" ", b"\xc2\xa0")
    ),
    "iso dates": build_mbox(BOTH, b"From a@b.example 2026-01-01T00:00:00Z"),
    "no dates": build_mbox(BOTH, b"From a@b.example"),
    "joined with cat": b"".join(codecs.BOM_UTF8 + build_mbox([message]) for message in BOTH),
    "unquoted": build_mbox(BOTH).replace(b">From", b"From"),
    "no blank line between": build_mbox(BOTH).replace(b"\n\nFrom MAILER", b"\nFrom MAILER"),
}


@pytest.mark.parametrize("variant", MBOXES)
def test_mbox_variants_yield_equal_samples(tmp_path, variant):
    (tmp_path / "SAVED.MBOX").write_bytes(MBOXES[variant])
    assert compute_fingerprints_and_features(
        read_contents(tmp_path / "SAVED.MBOX")
    ) == compute_fingerprints_and_features(BOTH)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("A.EML", codecs.BOM_UTF8 + convert_to_crlf(FIRST)),
        ("a.eml", build_mbox([FIRST])),
        ("a.eml", FIRST.replace(b"\n", b"\r")),
        ("a.eml", FIRST.rstrip()),
        ("a.eml", unicodedata.normalize("NFD", FIRST.decode()).encode()),
        ("1.EMLX", b"%-10d\n%b<plist>flags</plist>" % (len(FIRST), FIRST)),
        ("1700000000.host:2,S", gzip.compress(FIRST)),
    ],
)
def test_message_file_variants_yield_equal_samples(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert compute_fingerprints_and_features(
        read_contents(tmp_path)
    ) == compute_fingerprints_and_features([FIRST])


def test_mbox_messages_are_unchanged_and_numbered(tmp_path):
    (tmp_path / "box").write_bytes(build_mbox(BOTH))
    assert list(find_messages([tmp_path / "box"])) == [
        (f"{tmp_path}/box#1", FIRST),
        (f"{tmp_path}/box#2", SECOND),
    ]


def test_separator_in_eml_or_content_length_body_is_ignored(tmp_path):
    body = b"Look at this:\n\n" + build_mbox([SECOND])
    from_line = b"From a@b.example Thu Jan  1 00:00:00 2026\n"
    (tmp_path / "one.eml").write_bytes(from_line + b"Subject: s\n\n" + body)
    assert len(read_contents(tmp_path / "one.eml")) == 1
    with_length = b"Subject: s\nContent-Length: %d\n\n%b" % (len(body), body)
    (tmp_path / "box").write_bytes(from_line + with_length + b"\n" + build_mbox([SECOND]))
    assert read_contents(tmp_path / "box") == [with_length, SECOND]


@given(st.lists(st.sampled_from([b"From ", b"From x\n", b"\n", b"\r", b"\0", b"To: a\n", b"\xff"])))
def test_malformed_eml_yields_one_message(fragments):
    assert len(list(extract_messages("odd.eml", b"".join(fragments)))) == 1


def test_directory_traversal_skips_metadata_and_maildir_subfolders(tmp_path):
    maildir = make_maildir(tmp_path / "b", [SECOND])
    make_maildir(maildir / ".Junk", [b"Subject: junk\n\n"])
    (maildir / "tmp" / "half").write_bytes(b"Subject: ha")
    (maildir / "dovecot-uidlist").write_bytes(b"3 V1")
    (tmp_path / "a.mbox").mkdir()
    (tmp_path / "a.mbox" / "mbox").write_bytes(build_mbox([FIRST]))
    for name in ("a.mbox/table_of_contents", "Inbox.msf", "._a.eml", "dovecot.index.log"):
        (tmp_path / name).write_bytes(b"\0\1")
    assert read_contents(tmp_path) == BOTH


def test_pipe_and_large_file_are_read_completely(tmp_path):
    large = FIRST + b"more\n" * 200_000
    (tmp_path / "large").write_bytes(large)
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[large], daemon=True).start()
    assert read_contents(tmp_path / "large", tmp_path / "pipe") == [large, large]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Outlook .msg"),
        (b"!BDN\0\0", "Outlook .pst"),
        (b"PK\x03\x04", "zip archive"),
        (gzip.compress(FIRST)[:-9], "damaged gzip"),
    ],
)
def test_unsupported_format_is_reported_and_skipped(tmp_path, data, cause):
    (tmp_path / "a").write_bytes(data)
    (tmp_path / "b").write_bytes(SECOND)
    with pytest.raises(UserError, match=cause):
        read_contents(tmp_path / "a")
    errors = []
    assert [message.content for message in find_messages([tmp_path], errors.append)] == [SECOND]
    assert len(errors) == 1


def test_symlink_loop_is_reported_and_skipped(tmp_path):
    (tmp_path / "a").symlink_to("a")
    (tmp_path / "b").write_bytes(SECOND)
    errors = []
    assert [message.content for message in find_messages([tmp_path], errors.append)] == [SECOND]
    assert "a can't be read: Too many levels" in str(*errors)


def test_missing_path_and_oversized_gzip_are_rejected():
    with pytest.raises(UserError, match="nowhere can't be read: No such file"):
        read_contents(Path("nowhere"))
    with pytest.raises(UserError, match="limit of 1 MB"):
        list(extract_messages("big.gz", gzip.compress(bytes(2 << 20)), 1 << 20))


def test_non_mail_files_are_detected():
    assert get_non_mail_reason(RawMessage("a", b"Subject: only this")) is None
    assert get_non_mail_reason(RawMessage("a", b" \n")) == "a is empty"
    assert "is not mail" in get_non_mail_reason(RawMessage("a", b"%PDF-1.7\n\nSubject: later"))


def test_only_outermost_attached_messages_are_extracted():
    def build_forward(*messages, boundary):
        part = b"--%b\nContent-Type: message/rfc822\n\n%%b\n" % boundary
        return b"Content-Type: multipart/mixed; boundary=%b\n\n--%b\n\nSee.\n%b--%b--\n" % (
            *(boundary, boundary),
            b"".join(part % message for message in messages),
            boundary,
        )

    inner = build_forward(SECOND, boundary=b"in")
    messages = extract_forwarded_messages(
        RawMessage("w", build_forward(FIRST, inner, boundary=b"out")), 1 << 20
    )
    assert [message.content for message in messages] == [FIRST, inner]
    with pytest.raises(UserError, match="no message attached"):
        extract_forwarded_messages(RawMessage("w", FIRST), 1 << 20)
