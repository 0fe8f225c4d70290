"""The envelope of a message that is submitted for a scan, from what its MTA wrote on top of it."""

import re
from collections.abc import Sequence

from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.header_block import FIELD_VALUE, find_header_end
from nbmilter.mail.spool import Content

MBOX_LINE = re.compile(rb"From (?![ \t]*+:)([^\s]*+)[^\n]{0,1000}+\n")
_MAX_TRACE_BYTES = 64 << 10
_RECEIVED = re.compile(rb"^received:", re.I | re.M)
_SENDER_FIELD = re.compile(rb"^(?:return-path|x-envelope-from):(%b)" % FIELD_VALUE, re.I | re.M)
_RECIPIENT_FIELD = re.compile(
    rb"^(?:x-envelope-to|envelope-to|delivered-to):(%b)" % FIELD_VALUE, re.I | re.M
)
_UNKNOWN_SENDER = EnvelopeAddress("", "")


class InferredEnvelope(Envelope):
    """An envelope that no SMTP session supplied. Its sender and its client may be unknown."""


def has_unknown_client(envelope: Envelope) -> bool:
    return isinstance(envelope, InferredEnvelope) and not envelope.client.address


def has_unknown_sender(envelope: Envelope) -> bool:
    return envelope.sender is _UNKNOWN_SENDER


def infer_envelope(
    content: Content, recipients: Sequence[str] = (), mbox_line: bytes = b""
) -> InferredEnvelope:
    """Read the sender, and a sole recipient unless `recipients` is given. The client is not set.

    Only `mbox_line` and the fields above the first Received field count, because the sender
    may have written the others.
    """
    header = content[: find_header_end(content, 0, min(len(content), _MAX_TRACE_BYTES)).offset]
    received = _RECEIVED.search(header)
    trace = header[: received.start()] if received else b""
    sender = _UNKNOWN_SENDER
    if field := _SENDER_FIELD.search(trace):
        sender = _parse_address(field[1])
    elif line := MBOX_LINE.match(mbox_line or header):
        if line[1] == b"MAILER-DAEMON":
            sender = _parse_address(b"<>")
        elif b"@" in line[1]:
            sender = _parse_address(line[1])
    addresses = [EnvelopeAddress(address, f"<{address}>") for address in recipients]
    if not addresses and (field := _RECIPIENT_FIELD.search(trace)) and field[1].count(b"@") == 1:
        addresses = [_parse_address(field[1])]
    return InferredEnvelope(sender, addresses)


def _parse_address(value: bytes) -> EnvelopeAddress:
    return EnvelopeAddress.parse(value.strip()[:1000].decode(errors="replace"))
