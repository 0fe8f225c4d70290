"""Copies of delivered mail: which are kept, and that they parse like the original."""

import pytest

from nbmilter.config.web import JournalSettings
from nbmilter.enums import Action, Classification
from nbmilter.filtering.directions import Direction
from nbmilter.filtering.journal_entries import build_message_copy
from nbmilter.filtering.policy import Disposition
from nbmilter.filtering.scan_result import Rule, ScanResult
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.mail.truncation import MAX_MESSAGE_BYTES
from nbmilter.storage.training.sample_content import TrainingSample
from tests.support.mail import make_spam

LOCAL, REMOTE = map(EnvelopeAddress.parse, ("<a@example.org>", "<b@remote.example>"))


def build_copy(
    copies="all", score=5.0, action=Action.FLAG, login="", direction=None, content=None, helo=""
):
    content = content or make_spam()
    envelope = Envelope(REMOTE, [LOCAL, REMOTE], Client(login=login, helo=helo))
    directions = {REMOTE: direction} if direction else {}
    result = ScanResult(parse_message(content), score, Rule.BAYES, directions=directions)
    disposition = Disposition([LOCAL], action, Classification.SPAM, "")
    settings = JournalSettings(copies=copies)
    return build_message_copy(settings, envelope, content, result, disposition)


@pytest.mark.parametrize(
    ("copies", "expected_scores"),
    [("borderline", [3.0, 8.0]), ("all", [2.9, 3.0, 8.0, 8.1]), ("none", [])],
)
def test_setting_selects_the_copied_scores(copies, expected_scores):
    scores = [score for score in (2.9, 3.0, 8.0, 8.1) if build_copy(copies, score)]
    assert scores == expected_scores


@pytest.mark.parametrize(
    "arguments",
    [
        {"login": "erin"},
        {"direction": Direction.OUTGOING},
        {"direction": Direction.UNKNOWN},
        {"action": Action.QUARANTINE},
        {"action": Action.DEFER},
    ],
)
def test_outgoing_and_undelivered_mail_has_no_copy(arguments):
    assert build_copy(**arguments) is None


def test_copy_of_a_large_message_is_truncated_and_has_the_same_fingerprint():
    content = make_spam() + b"padding words\r\n" * 100_000
    copy = build_copy(content=content, helo="bad\udcff")
    assert len(copy.content) <= MAX_MESSAGE_BYTES
    assert "bad?" in copy.envelope
    samples = [TrainingSample.from_content(data, "spam", "") for data in (content, copy.content)]
    assert samples[0].fingerprint == samples[1].fingerprint
