import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbmilter.mail.envelope import EnvelopeAddress
from nbmilter.mail.header_rewriting import rewrite_headers

SCORE_HEADER = b"X-Spam-Score: 1.0\r\n"


def add_score_header(content):
    return b"".join(rewrite_headers(content, [("X-Spam-Score", "1.0")]))


kept_fields = st.sampled_from(
    [
        b"A: b\r\n",
        b"X-Spammy: 1\r\n",
        b"S : x\r\n X-Spam-Flag: YES\r\n",
        b"E:\r\n",
        b"N: \xff\0\r\n",
    ]
)
forged_fields = st.sampled_from(
    [b"X-Spam-Flag: YES\r\n", b"x-sPAM-score\t: 1\r\n\t2\r\n 3\r\n", b"X-Nbmilter-Pass:\r\n"]
)


@given(st.lists(st.tuples(kept_fields, st.just(True)) | st.tuples(forged_fields, st.just(False))))
def test_only_forged_fields_are_removed(fields):
    body = b"\r\nX-Spam-Flag: in the body\r\n"
    kept = b"".join(field for field, is_kept in fields if is_kept)
    assert (
        add_score_header(b"".join(field for field, _ in fields) + body)
        == SCORE_HEADER + kept + body
    )


def test_forged_field_is_removed_from_large_header_block():
    other_fields = b"A: b\r\n" * 100_000
    assert (
        add_score_header(other_fields + b"X-Spam-A: 1\r\n" + b" 2\r\n" * 5000 + other_fields)
        == SCORE_HEADER + other_fields * 2
    )


@pytest.mark.parametrize(
    ("content", "separator"),
    [
        (b"", b""),
        (b"\r\nbody\r\n", b""),
        (b" would continue our header\r\n", b"\r\n"),
        (b"plain words\r\nX-Spam-Flag: body\r\n", b"\r\n"),
        (b"From a@b Mon Jan  1 00:00:00 2024\r\nA: b\r\n", b"X-Mailbox-Line: "),
    ],
)
def test_non_header_first_line_keeps_its_meaning(content, separator):
    assert add_score_header(content) == SCORE_HEADER + separator + content


@pytest.mark.parametrize(
    ("argument", "address", "without_size"),
    [
        ("<> SIZE=5", "", "<>"),
        (" <a@b> size=5 AUTH=<> RET=HDRS", "a@b", " <a@b> AUTH=<> RET=HDRS"),
        ('<"x> SIZE=1 \\""@b> SIZE=5', '"x> SIZE=1 \\""@b', '<"x> SIZE=1 \\""@b>'),
        ("a@b SIZE=5", "a@b", "a@b"),
    ],
)
def test_envelope_address_preserves_original_text(argument, address, without_size):
    parsed = EnvelopeAddress.parse(argument)
    assert (parsed.address, parsed.as_sent, parsed.get_parameter("SIZE")) == (
        address,
        argument,
        "5",
    )
    assert parsed.remove_parameters("SIZE").as_sent == without_size
