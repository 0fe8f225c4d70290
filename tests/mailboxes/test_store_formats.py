"""Compressed, dbox and encrypted stores, deleted messages and Gmail exports."""

import bz2
import gzip
import lzma
import struct
from compression import zstd

import cramjam
import pytest

from nbmilter.errors import InvalidInputError
from nbmilter.mailboxes.discovery import find_folders, iter_trainable_messages
from nbmilter.mailboxes.message_state import get_exclusion_reason
from nbmilter.mailboxes.reader import RawMessage, extract_messages
from nbmilter.mailboxes.roles import get_path_role
from tests.support.mail import make_ham
from tests.support.training import build_mbox

BLOCK_BYTES = 64 << 10


def compress_dovecot_lz4(content):
    output = b"Dovecot-LZ4\r*\x9b\xc5" + struct.pack(">I", BLOCK_BYTES)
    for offset in range(0, len(content), BLOCK_BYTES):
        block = cramjam.lz4.compress_block(content[offset : offset + BLOCK_BYTES], store_size=False)
        output += struct.pack(">I", len(block)) + bytes(block)
    return output


COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": lambda content: bz2.compress(content, 6),
    "xz": lzma.compress,
    "zstd": zstd.compress,
    "LZ4": lambda content: bytes(cramjam.lz4.compress(content)),
    "Dovecot LZ4": compress_dovecot_lz4,
}


@pytest.mark.parametrize("format_name", COMPRESSORS)
def test_compressed_file_is_read_within_limits(format_name):
    message = make_ham() + b"A long line of text.\n" * 10_000
    compressed = COMPRESSORS[format_name](message)
    assert [content[:] for _, content in extract_messages("file", compressed)] == [message]
    with pytest.raises(InvalidInputError, match=f"damaged {format_name} file"):
        list(extract_messages("file", compressed[:-9]))
    with pytest.raises(InvalidInputError):
        list(extract_messages("file", compressed, 100_000))


@pytest.mark.parametrize("format_name", COMPRESSORS)
def test_compressed_mbox_is_discovered(tmp_path, format_name):
    (tmp_path / "Junk.gz").write_bytes(COMPRESSORS[format_name](build_mbox([make_ham()])))
    assert [folder.role for folder in find_folders(tmp_path, pytest.fail)] == ["junk"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"2 M1e C6b3fee1b\n\x01\x02N          0000000000000150\n" + make_ham(), "dbox"),
        (b"CRYPTED\x03\x07\x02\0\0", "ENCRYPTED by Dovecot's mail_crypt"),
        (b"-----BEGIN PGP MESSAGE-----\n", "encrypted"),
        (gzip.compress(bytes(257) + b"ustar\0"), "tar archive"),
    ],
)
def test_unsupported_file_is_refused_by_name(content, cause):
    with pytest.raises(InvalidInputError, match=cause):
        list(extract_messages("file", content))


def test_dbox_directory_is_refused_by_name(tmp_path):
    (tmp_path / "ann/sdbox/mailboxes/INBOX/dbox-Mails").mkdir(parents=True)
    errors = []
    assert not list(find_folders(tmp_path, errors.append))
    assert ["dbox format" in str(error) for error in errors] == [True]


@pytest.mark.parametrize(
    ("name", "header", "is_spam", "is_excluded"),
    [
        ("Inbox#1", b"X-Mozilla-Status: 0009", False, True),
        ("Inbox#1", b"X-Mozilla-Status: 0001", False, False),
        ("Inbox#1", b"X-Mozilla-Status2: 00200000", False, True),
        ("Junk#1", b"X-Status: D", True, True),
        ("saved.eml", b"X-Mozilla-Status: 0009", False, False),
        ("cur/1:2,ST", b"X-Other: 1", False, True),
        ("All.mbox#1", b"X-Gmail-Labels: Opened,\n Trash", False, True),
        ("All.mbox#1", b"X-Gmail-Labels: =?UTF-8?Q?Entw=C3=BCrfe?=", False, True),
        ("All.mbox#1", b"X-Gmail-Labels: Spam,Unread", False, True),
        ("All.mbox#1", b"X-Gmail-Labels: Spam,Unread", True, False),
        ("All.mbox#1", b"X-Gmail-Labels: Inbox", True, True),
        ("Offers.mbox#1", b"X-Gmail-Labels: Inbox,Offers", True, False),
    ],
)
def test_message_state_excludes_a_label(name, header, is_spam, is_excluded):
    message = RawMessage(name, header + b"\n" + make_ham())
    assert bool(get_exclusion_reason(message, is_spam=is_spam)) == is_excluded


def test_gmail_export_is_split_by_label(tmp_path):
    labels = [b"Inbox,Opened", b"Inbox,Unread", b"Sent", b"Archived,Work", b"Spam", b"Trash,Sent"]
    messages = [b"X-Gmail-Labels: %b\n%b" % (label, make_ham()) for label in labels]
    (directory := tmp_path / "Takeout/Mail").mkdir(parents=True)
    (directory / "All mail Including Spam and Trash.mbox").write_bytes(build_mbox(messages))
    actual = {
        folder.role: [message.name[-1] for message in iter_trainable_messages(folder, pytest.fail)]
        for folder in find_folders(tmp_path, pytest.fail)
    }
    assert actual == {"inbox": ["1"], "sent": ["3"], "archive": ["4"], "junk": ["5"]}


@pytest.mark.parametrize(
    ("name", "role"),
    [
        *((name, "filed") for name in (".Customers", ".INBOX.Invoices.2026", "Kunden")),
        *((name, "other") for name in (".Old spam", ".Poistetut", ".Кошик", ".Archive.Phishing")),
    ],
)
def test_user_defined_folder_is_ham_unless_its_name_is_uncertain(name, role):
    assert get_path_role([name]) == role
