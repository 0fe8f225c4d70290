import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nbmilter.protocol import milter as codec
from tests.support.splitting import cut_positions, split_into_chunks

commands = st.integers(0, 255).filter(lambda command: command != codec.Command.MACROS)
packets = st.lists(st.tuples(commands, st.binary(max_size=40)), max_size=8)


def decode_chunks(chunks):
    decoder = codec.Decoder()
    try:
        return [packet for chunk in chunks for packet in decoder.feed(chunk)]
    except codec.ProtocolError:
        return "refused"


def encode_packets(packets):
    return b"".join(codec.encode_packet(bytes([command]), payload) for command, payload in packets)


@given(packets, cut_positions)
def test_decoder_round_trips_any_chunking(packets, offsets):
    assert decode_chunks(split_into_chunks(encode_packets(packets), offsets)) == packets


@given(packets, st.binary(max_size=30), cut_positions)
def test_decoder_result_is_independent_of_chunking(packets, random_bytes, offsets):
    wire = encode_packets(packets) + random_bytes
    assert decode_chunks(split_into_chunks(wire, offsets)) == decode_chunks([wire])


@pytest.mark.parametrize("start", [b"\0\0\0\0", b"EHLO", struct.pack(">I", 2**20 + 1)])
def test_decoder_rejects_invalid_length_before_payload(start):
    assert decode_chunks([start]) == "refused"


@given(cut_positions)
def test_decoder_drops_unrequested_macros(offsets):
    macros = [(codec.Command.MACROS, payload) for payload in (b"", b"Li\0Q\0", b"M", b"Ei\0Q\0")]
    assert decode_chunks(split_into_chunks(encode_packets(macros), offsets)) == macros[2:]


HEADER_MACROS = (codec.Command.MACROS, b"Li\0Q\0")


@given(
    st.lists(
        st.one_of(
            st.sampled_from([HEADER_MACROS, (codec.Command.MACROS, b"Li\0other\0")]),
            st.tuples(
                st.sampled_from([codec.Command.HEADER, codec.Command.BODY]),
                st.sampled_from([b"A\0 b\0", encode_packets([HEADER_MACROS]) + b"\0\0\0\2Lx"]),
            ),
        ),
        max_size=20,
    ),
    cut_positions,
)
def test_merged_header_packets_keep_every_byte_in_order(sent, offsets):
    def label_bytes(packets):
        return [(command, byte) for command, payload in packets for byte in payload]

    expected = [packet for packet in sent if packet[0] != codec.Command.MACROS]
    decoded = decode_chunks(split_into_chunks(encode_packets(sent), offsets))
    assert label_bytes(decoded) == label_bytes(expected)


def test_decoder_merges_headers_between_macro_packets():
    sent = [HEADER_MACROS, (codec.Command.HEADER, b"A\0b\0")] * 3 + [HEADER_MACROS]
    assert decode_chunks([encode_packets(sent)]) == [(codec.Command.HEADER, b"A\0b\0" * 3)]


@pytest.mark.parametrize(
    ("payload", "value"),
    [(b"Ei\0Q1\0", "Q1"), (b"Ej\0i\0i\0Q2\0", "Q2"), (b"Ej\0i\0", ""), (b"Ei", ""), (b"", "")],
)
def test_find_macro_matches_names_only(payload, value):
    assert codec.find_macro(payload, b"i") == value


def test_header_block_restores_colons_and_crlf():
    payloads = b"A\0 100%s\n\tmore\0Empty\0\0"
    assert codec.build_header_block(payloads) == b"A: 100%s\r\n\tmore\r\nEmpty:\r\n"
    for malformed in (b"", b"A\0", b"A\0b", b"A\0b\0c", b"A\0b\0c\0"):
        with pytest.raises(codec.ProtocolError):
            codec.build_header_block(malformed)


def test_negotiation_disables_intermediate_replies():
    reply, needs_reply = codec.negotiate_options(struct.pack(">III", 6, 0x1FF, 0x1FFFFF))
    assert struct.unpack_from(">III", reply, 5) == (6, 0x119, 0x1FF3C0)
    assert needs_reply == set()


def test_negotiation_keeps_replies_required_by_mta():
    _, needs_reply = codec.negotiate_options(struct.pack(">III", 6, 0x1FF, 0x100080))
    assert needs_reply == set(b"CHMRTUNB")


def test_negotiation_rejects_old_version():
    with pytest.raises(codec.ProtocolError, match="milter_protocol = 6"):
        codec.negotiate_options(struct.pack(">III", 2, 0x3F, 0x7F))


@pytest.mark.parametrize(
    ("payload", "client"),
    [
        (b"[192.0.2.1]\x004\x01\x00192.0.2.1\0", ("", 256, "192.0.2.1")),
        (b"mx.example\x006\0\x19IPv6:2001:db8::1\0", ("mx.example", 25, "2001:db8::1")),
        (b"unknown\0U", ("", 0, "")),
    ],
)
def test_decode_connect(payload, client):
    assert codec.decode_connect(payload) == client
