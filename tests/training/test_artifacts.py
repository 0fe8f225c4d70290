"""Traits that only one label's samples have are reported."""

import pytest

from nbmilter.mail.parser import parse_message
from nbmilter.training.artifacts import find_artifacts


def build_messages(sender="a@host{0}.test", subject="{0} offer", headers="", body="{0} " * 9):
    template = f"From: {sender}\nSubject: {subject}\n{headers}\n{body}"
    return [parse_message(template.format(letter * 3).encode()) for letter in "abcdefghijklmnop"]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"subject": "[UCE] {0}"}, 'prefix "[UCE]"'),
        ({"subject": "{0} ***UCE***"}, 'suffix "***UCE***"'),
        ({"sender": "helpdesk@example.org"}, "sender helpdesk@example.org"),
        ({"body": "The gateway blocked this message. {0}"}, 'starts with "The gateway'),
        ({"body": "{0} Checked by the mail gateway"}, 'ends with "Checked by'),
        ({"body": ""}, "no body"),
        ({"headers": "Content-Type: message/rfc822\n", "body": "To: a\n\n{0}"}, "attached message"),
    ],
)
def test_artifact_of_one_label_is_reported(changes, expected):
    modified = build_messages(**changes)
    (artifact,) = find_artifacts({"ham": build_messages(), "spam": modified})
    assert artifact.label == "spam" and expected in artifact.format_warning()


@pytest.mark.parametrize(
    "changes",
    [
        {"subject": "Re: {0}"},
        {"subject": "[users] {0}", "headers": "List-Id: <users.example.org>\n"},
        {"subject": "[ticket] {0}", "sender": "tracker@example.org"},
    ],
)
def test_trait_of_arriving_mail_is_not_reported(changes):
    assert find_artifacts({"ham": build_messages(**changes), "spam": build_messages()}) == []


def test_trait_of_both_labels_is_not_reported():
    messages = build_messages(subject="[EXTERNAL] {0}")
    assert find_artifacts({"ham": messages, "spam": messages}) == []


def test_nothing_is_reported_without_samples_of_the_other_label():
    assert find_artifacts({"ham": build_messages(body=""), "spam": []}) == []
