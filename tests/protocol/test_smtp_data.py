import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmilter.mail.header_rewriting import rewrite_headers
from nbmilter.protocol.smtp_data import DataDecoder, encode_data
from tests.support.splitting import cut_positions, split_into_chunks

chunks = st.sampled_from([b"\r", b"\n", b".", b"\r\n", b"\r\n.", b"a"]) | st.binary(max_size=3)
wire_bytes = st.lists(chunks, max_size=30).map(b"".join)


def decode_chunks(chunks):
    decoder, content = DataDecoder(), b""
    for index, chunk in enumerate(chunks):
        content += decoder.feed(chunk)
        if decoder.leftover is not None:
            return content, b"".join([decoder.leftover, *chunks[index + 1 :]])
    return None


def decode_reference(wire):
    lines = wire.split(b"\r\n")
    end = lines.index(b".")
    content = b"".join(line.removeprefix(b".") + b"\r\n" for line in lines[:end])
    return re.sub(rb"(?<!\r)\n", b"\r\n", content), b"\r\n".join(lines[end + 1 :])


@settings(max_examples=1000)
@given(wire_bytes, cut_positions)
def test_decoder_matches_reference_for_any_chunking(data, offsets):
    wire = data + b"\r\n.\r\nQUIT\r\n"
    assert decode_chunks(split_into_chunks(wire, offsets)) == decode_reference(wire)


@settings(max_examples=500)
@given(wire_bytes, cut_positions)
def test_encoder_round_trips_with_one_terminator(data, offsets):
    content, _ = decode_chunks([data + b"\r\n.\r\n"])
    wire = b"".join(encode_data(split_into_chunks(content, offsets)))
    assert decode_chunks([wire]) == (content, b"")
    lenient_terminators = re.findall(rb"(?m)^\.\r*\n", wire)
    assert len(lenient_terminators) == 1


def test_encoder_terminates_content_without_final_crlf():
    assert b"".join(encode_data([b"text"])) == b"text\r\n.\r\n"


@pytest.mark.parametrize("kept_field", [b"", b"A: b\r\n"])
def test_encoder_yields_while_forged_headers_are_removed(kept_field):
    content = (b"X-Spam-A: 1\r\n" * 499 + kept_field) * 200 + b"\r\nbody\r\n"

    writes = list(encode_data(rewrite_headers(content, [])))

    assert len(writes) >= 10
    assert b"".join(writes) == kept_field * 200 + b"\r\nbody\r\n.\r\n"


def test_small_message_is_one_write():
    content = b"A: b\r\nX-Spam-A: 1\r\nC: d\r\n\r\nbody\r\n"

    assert len(list(encode_data(rewrite_headers(content, [("X-Spam-Score", "1.0")])))) == 1
