"""Encodes and decodes the packets of milter protocol version 6, with no I/O."""

import struct
from enum import IntFlag
from functools import lru_cache

VERSION = 6
# Postfix sends at most 65,535 body bytes per packet. This also covers libmilter's largest setting.
MAX_PACKET_BYTES = 1024 * 1024

_LENGTH = struct.Struct(">I")
_LENGTH_AND_COMMAND = struct.Struct(">IB")
_OPTNEG = struct.Struct(">III")


class ProtocolError(Exception):
    """The peer sent a packet that is malformed, out of sequence or unsupported."""


class Command:
    """The SMFIC_* command codes: the first byte of a packet from the MTA."""

    ABORT, BODY, CONNECT, MACROS, END_OF_MESSAGE, HELO, RECONNECT = b"ABCDEHK"
    HEADER, MAIL, END_OF_HEADERS, OPTIONS, QUIT, RCPT, DATA, UNKNOWN = b"LMNOQRTU"


class Permission(IntFlag):
    """The SMFIF_* flags: the modifications that the MTA allows a milter to make."""

    ADD_HEADERS = 0x1
    DELETE_RECIPIENTS = 0x8
    CHANGE_HEADERS = 0x10
    SET_MACRO_LIST = 0x100


_REQUIRED_PERMISSIONS = (
    Permission.ADD_HEADERS | Permission.DELETE_RECIPIENTS | Permission.CHANGE_HEADERS
)
_SKIP_END_OF_HEADERS, _SKIP_UNKNOWN, _SKIP_DATA, _LEADING_SPACE = 0x40, 0x100, 0x200, 0x100000
_NO_REPLY_FLAGS = {
    Command.HEADER: 0x80,
    Command.CONNECT: 0x1000,
    Command.HELO: 0x2000,
    Command.MAIL: 0x4000,
    Command.RCPT: 0x8000,
    Command.DATA: 0x10000,
    Command.UNKNOWN: 0x20000,
    Command.END_OF_HEADERS: 0x40000,
    Command.BODY: 0x80000,
}
_REQUESTED_FLAGS = (
    _SKIP_END_OF_HEADERS
    | _SKIP_UNKNOWN
    | _SKIP_DATA
    | _LEADING_SPACE
    | sum(_NO_REPLY_FLAGS.values())
)
# The macros requested for stage 2 (MAIL) and stage 5 (end of message). This overrides the site's
# milter_*_macros, which might omit the SASL login or the daemon name.
_REQUESTED_MACROS = _LENGTH.pack(2) + b"{auth_authen} {daemon_name}\0" + _LENGTH.pack(5) + b"i\0"
_STAGES_WITH_MACROS = (Command.MAIL, Command.END_OF_MESSAGE)


class Decoder:
    def __init__(self) -> None:
        self._buffer: bytearray | None = None  # The start of an incomplete packet.

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """Return the command and payload of each packet that `data` completes.

        Macro packets of unrequested stages are dropped: Postfix sends one before every header.
        The SMFIC_HEADER packets between them are returned as one, with concatenated payloads.
        Raises ProtocolError on an invalid length, without waiting for the payload.
        """
        buffer = self._buffer
        if buffer:
            buffer += data
            if len(buffer) < 4 or len(buffer) - 4 < _validate_length(
                _LENGTH.unpack_from(buffer)[0]
            ):
                return []
            data = buffer.take_bytes()
        packets, start, size = [], 0, len(data)
        while start + 4 <= size:
            (length,) = _LENGTH.unpack_from(data, start)
            end = start + 4 + length
            if end > size or not 0 < length <= MAX_PACKET_BYTES:
                _validate_length(length)
                break
            command = data[start + 4]
            stage = data[start + 5] if length > 1 else None
            if command != Command.MACROS or stage in _STAGES_WITH_MACROS:
                packets.append((command, data[start + 5 : end]))
            elif stage == Command.HEADER:
                payload, end = _read_header_run(data, start, end)
                if payload:
                    packets.append((Command.HEADER, payload))
            start = end
        self._buffer = bytearray(data[start:]) if start < size else None
        return packets


def _read_header_run(data: bytes, start: int, end: int) -> tuple[bytes, int]:
    """Read the header packets that each follow a copy of the macro packet `data[start:end]`.

    Return their concatenated payloads, and the offset of the first packet that was not read.
    """
    macro_packet, payloads, size = data[start:end], [], len(data)
    unpack, header_command = _LENGTH_AND_COMMAND.unpack_from, Command.HEADER
    macro_size = end - start
    while end + 5 <= size:
        length, command = unpack(data, end)
        header_end = end + 4 + length
        if command != header_command or header_end > size or not 1 < length <= MAX_PACKET_BYTES:
            break
        payloads.append(data[end + 5 : header_end])
        end = header_end
        if not data.startswith(macro_packet, end):
            break
        end += macro_size
    return b"".join(payloads), end


def _validate_length(length: int) -> int:
    if not 0 < length <= MAX_PACKET_BYTES:
        raise ProtocolError(f"milter packet length is {length}, expected 1 to {MAX_PACKET_BYTES}")
    return length


@lru_cache(maxsize=8)
def negotiate_options(payload: bytes) -> tuple[bytes, frozenset[int]]:
    """Return the reply to an SMFIC_OPTNEG `payload`, and the commands that need a reply."""
    if len(payload) < _OPTNEG.size:
        raise ProtocolError(
            f"SMFIC_OPTNEG payload is {len(payload)} bytes, expected {_OPTNEG.size}"
        )
    version, permissions, flags = _OPTNEG.unpack_from(payload)
    if (
        version < VERSION
        or _REQUIRED_PERMISSIONS.value & ~permissions
        or not flags & _LEADING_SPACE
    ):
        raise ProtocolError(
            f"the MTA offers version {version}, actions {permissions:#x} and flags {flags:#x}, "
            "which lack required features: set milter_protocol = 6"
        )
    flags &= _REQUESTED_FLAGS
    permissions &= _REQUIRED_PERMISSIONS.value | Permission.SET_MACRO_LIST.value
    macros = _REQUESTED_MACROS if permissions & Permission.SET_MACRO_LIST.value else b""
    needs_reply = frozenset(command for command, bit in _NO_REPLY_FLAGS.items() if not flags & bit)
    return encode_packet(b"O", _OPTNEG.pack(VERSION, permissions, flags) + macros), needs_reply


def decode_strings(payload: bytes) -> list[str]:
    return payload.removesuffix(b"\0").decode(errors="surrogateescape").split("\0")


def find_macro(payload: bytes, name: bytes) -> str:
    """Return the value of macro `name` in an SMFIC_MACRO `payload`, or "" if it is absent."""
    fields = payload[1:].split(b"\0")
    names = fields[:-1:2]
    return (
        fields[2 * names.index(name) + 1].decode(errors="surrogateescape") if name in names else ""
    )


def build_header_block(payload: bytes) -> bytes:
    """Return the lines, with CRLF endings, of one or more concatenated SMFIC_HEADER payloads."""
    *names_and_values, remainder = payload.split(b"\0")
    field_count, is_odd = divmod(len(names_and_values), 2)
    if remainder or is_odd or not field_count:
        raise ProtocolError("SMFIC_HEADER payload is not a NUL-terminated name and value")
    return (b"%b:%b\n" * field_count % tuple(names_and_values)).replace(b"\n", b"\r\n")


def decode_connect(payload: bytes) -> tuple[str, int, str]:
    """Return the hostname, port and address in an SMFIC_CONNECT `payload`, "" or 0 if unknown."""
    name, _, remainder = payload.partition(b"\0")
    is_known = remainder[:1] in (b"4", b"6")
    address = decode_strings(remainder[3:])[0].lower().removeprefix("ipv6:") if is_known else ""
    has_name = not name.startswith(b"[") and name != b"unknown"
    return decode_strings(name)[0] if has_name else "", int.from_bytes(remainder[1:3]), address


def encode_packet(code: bytes, payload: bytes = b"") -> bytes:
    return _LENGTH.pack(len(payload) + 1) + code + payload


CONTINUE = encode_packet(b"c")
DISCARD = encode_packet(b"d")


def encode_smtp_reply(reply: bytes) -> bytes:
    return encode_packet(b"y", reply.replace(b"%", b"%%") + b"\0")


@lru_cache(maxsize=1024)
def encode_insert_header(index: int, name: str, value: str) -> bytes:
    return encode_packet(b"i", _LENGTH.pack(index) + f"{name}\0 {value}\0".encode())


def encode_change_header(name: bytes, occurrence: int, value: bytes) -> bytes:
    """`value` includes its leading space, and is folded with a bare LF."""
    return encode_packet(b"m", _LENGTH.pack(occurrence) + b"%b\0%b\0" % (name, value))


def encode_delete_header(name: bytes, occurrence: int) -> bytes:
    return encode_change_header(name, occurrence, b"")


def encode_delete_recipient(address: str) -> bytes:
    return encode_packet(b"-", f"<{address}>\0".encode(errors="surrogateescape"))
