"""A sample that another filter has wrapped or tagged equals its original."""

import base64

import pytest

from nbmilter.mail.former_filters import restore_original_message
from nbmilter.storage.training.sample_content import TrainingSample


def build_message(subject=b"Cheap watches", headers=b""):
    return b"%bFrom: a@spam.test\nSubject: %b\nTo: b@example.org\n\nBuy now.\n" % (headers, subject)


def wrap_message(original, media_type=b"message/rfc822", status=b"Yes, version=4.0.1"):
    boundary = b"----------=_%d" % len(original)
    return (
        b"From: a@spam.test\nSubject: *****SPAM***** Cheap watches\nX-Spam-Status: %b\n"
        b'Content-Type: multipart/mixed; boundary="%b"\n\n--%b\nContent-Type: text/plain\n\n'
        b"Content analysis details: 9.1 points\n\n--%b\n"
        b"Content-Type: %b; x-spam-type=original\nContent-Disposition: inline\n\n%b\n--%b--\n"
    ) % (status, boundary, boundary, boundary, media_type, original, boundary)


def get_fingerprint(content):
    return TrainingSample.from_content(content, "spam", "ann").fingerprint


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
@pytest.mark.parametrize("media_type", [b"message/rfc822", b"text/plain"])
def test_wrapper_is_removed(media_type, line_end):
    wrapped = wrap_message(wrap_message(build_message(), media_type)).replace(b"\n", line_end)
    assert restore_original_message(wrapped) == build_message().replace(b"\n", line_end)
    assert get_fingerprint(wrapped) == get_fingerprint(build_message())


def test_wrapper_that_nbmilter_scanned_is_preserved():
    wrapped = wrap_message(build_message(), status=b"No, version=nbmilter")
    assert b"Content analysis" in restore_original_message(wrapped)


def test_forwarded_message_is_preserved():
    forwarded = wrap_message(build_message()).replace(b"; x-spam-type=original", b"")
    assert b"Content analysis" in restore_original_message(forwarded)


@pytest.mark.parametrize(
    "tag",
    [
        *("*****SPAM*****", "*** SPAM ***", "***SPAM(7.1)***", "[SPAM]", "[Spam 7.1/5.0]"),
        *("{Spam?}", "[Possible Spam]", "SPAM:", "[JUNK]", "[SPAM] ***SPAM***", "[***SPAM***]"),
        *("+++SPAM+++", "[SPAM score=12]", "[СПАМ]", "***SPAM*** (7.1)"),
    ],
)
@pytest.mark.parametrize("subject", ["Cheap watches", "*** 50% für Sie"])
def test_subject_tag_is_removed(tag, subject):
    def encode_word(text):
        return b"=?UTF-8?B?%b?=" % base64.b64encode(text.encode())

    expected = get_fingerprint(build_message(subject.encode()))
    for tagged in (
        f"{tag} {subject}".encode(),
        encode_word(f"{tag} {subject}"),
        b"%b\n %b" % (tag.encode(), encode_word(subject)),
    ):
        assert get_fingerprint(build_message(tagged)) == expected


def test_saved_subject_replaces_a_custom_tag():
    tagged = build_message(b"<unwanted> Cheap watches", b"X-Spam-Prev-Subject: Cheap watches\n")
    assert get_fingerprint(tagged) == get_fingerprint(build_message())


@pytest.mark.parametrize(
    "subject", [b"Spam report", b"Re: [SPAM] hello", b"[spamassassin-users] hi", b"Bulk: prices"]
)
def test_author_subject_is_preserved(subject):
    assert restore_original_message(build_message(subject)) == build_message(subject)
