"""Lookup of quarantine files that a mail client has moved to cur/."""

import os
from unittest.mock import Mock

from nbmilter.storage.quarantine import content as content_module
from nbmilter.storage.quarantine.content import MaildirContent


def test_lookups_share_one_directory_listing(tmp_path, monkeypatch):
    (directory := tmp_path / "cur").mkdir()
    for index in range(50):
        (directory / f"{index}:2,S").write_bytes(b"%d" % index)
    monkeypatch.setattr(content_module, "_TIMESTAMP_RESOLUTION_NANOSECONDS", -1)
    monkeypatch.setattr(os, "listdir", list_directory := Mock(wraps=os.listdir))
    content = MaildirContent(tmp_path)
    actual = [content.read(str(index)) for index in range(100)]
    assert actual == [b"%d" % index for index in range(50)] + [None] * 50
    assert list_directory.call_count == 1


def test_renamed_file_is_found(tmp_path):
    (directory := tmp_path / "cur").mkdir()
    content = MaildirContent(tmp_path)
    assert content.read("1") is None
    (directory / "1:2,").write_bytes(b"mail")
    assert content.read("1") == b"mail"
    (directory / "1:2,").rename(directory / "1:2,S")
    assert content.read("1") == b"mail"
