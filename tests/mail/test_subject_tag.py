import pytest

from nbmilter.config.spamd import SubjectTag
from nbmilter.mail.header_rewriting import rewrite_headers
from nbmilter.storage.training.sample_content import TrainingSample

FORGED = b"X-Spam-Flag: NO\r\n"
BODY = b"To: a@example.test\r\n\r\nSubject: in the body\r\n"


def add_tag(content, tag="[SPAM]"):
    return b"".join(rewrite_headers(content, [], subject_tag=tag))


@pytest.mark.parametrize("before", [b"", FORGED, FORGED + b"A: b\r\n" + FORGED])
@pytest.mark.parametrize("after", [b"", FORGED + b"Subject: second\r\n"])
def test_only_the_first_subject_is_tagged(before, after):
    content = before + b"subject: \xe4\r\n b\r\n" + after + BODY
    assert add_tag(content) == content.replace(FORGED, b"").replace(b"\xe4", b"[SPAM] \xe4")


def test_missing_subject_is_added_and_tag_is_not_repeated():
    assert add_tag(add_tag(BODY)) == add_tag(BODY) == b"Subject: [SPAM]\r\n" + BODY


@pytest.mark.parametrize("tag", ["[SPAM]", "***SPAM***", "[Junk]", "{Possible spam}", "SPAM:"])
@pytest.mark.parametrize(
    "subject", [b" Offer", b"Offer", b" =?utf-8?q?K=C3=A4se?=", b"\r\n Folded", b" *** Sale", b""]
)
def test_tag_is_never_learned(tag, subject):
    content = b"Subject:%b\r\n%b" % (subject, BODY)
    original, tagged = (
        TrainingSample.from_content(each, "spam", "admin")
        for each in (content, add_tag(content, SubjectTag(tag)))
    )
    assert tagged.message.subject == original.message.subject
    assert tagged.fingerprint == original.fingerprint


@pytest.mark.parametrize("tag", ["", "[Advert]", "[SPAM] x", "[SPAM]\r\nBcc: a", "[спам]"])
def test_tag_that_training_would_keep_is_refused(tag):
    with pytest.raises(ValueError, match="training recognizes"):
        SubjectTag(tag)
