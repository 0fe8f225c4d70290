"""The headers that tell who writes to whom, and whether a person wrote the message."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from fast_mail_parser import ParseError, parse_email

from nbmilter.mail.parser import ParsedMessage

MAX_REFERENCES = 10
MAX_ADDRESS_HEADER_CHARACTERS = 50_000
_MAX_REFERENCE_CHARACTERS = 4_000

_MESSAGE_ID = re.compile(r"<([^<>\s]{1,900})>")
_AUTOMATIC_HEADERS = frozenset({"x-autoreply", "x-autorespond", "x-failed-recipients"})
_FORWARDING_HEADERS = frozenset(
    {
        "delivered-to",
        "list-id",
        "list-unsubscribe",
        "resent-from",
        "resent-to",
        "x-forwarded-for",
        "x-forwarded-to",
        "x-loop",
        "x-ms-exchange-forwardingloop",
        "x-ms-exchange-inbox-rules-loop",
        "x-sieve-redirected-from",
    }
)
_AUTOMATIC_PRECEDENCE = re.compile(r"\s*(?:auto.?reply|bulk|junk|list)", re.IGNORECASE)
_AUTOMATIC_SUBJECT = re.compile(
    r"(?:auto(?:matic)?[ -]?(?:reply|response)|auto|out of (?:the )?office(?: autoreply)?):",
    re.IGNORECASE,
)
_REWRITTEN_SENDER = re.compile(r"srs[01][=+-]", re.IGNORECASE)


class OutgoingMessage(NamedTuple):
    """What is recorded of a message that a user wrote."""

    user_addresses: tuple[str, ...]  # The From address and the envelope sender.
    reply_addresses: tuple[str, ...]  # Reply-To.
    recipients: tuple[str, ...]
    message_id: str  # Without angle brackets.
    display_name: str
    timestamp: float

    @classmethod
    def from_message(
        cls, message: ParsedMessage, sender: str, recipients: Iterable[str], timestamp: float
    ) -> OutgoingMessage:
        """`sender` and `recipients` are those of the envelope."""
        match = _MESSAGE_ID.search(message.message_id)
        return cls(
            (message.sender_address, sender),
            tuple(parse_addresses(message, "reply-to")[:2]),
            tuple(recipients),
            match[1] if match else message.message_id,
            message.sender_name,
            timestamp,
        )


def is_automatic(message: ParsedMessage, sender: str) -> bool:
    """Return whether `message`, with the envelope sender `sender`, is an auto-reply or a report."""
    headers = message.headers
    return bool(
        not sender
        or message.sender_address.lower().startswith("mailer-daemon@")
        or not _AUTOMATIC_HEADERS.isdisjoint(headers)
        or not headers.get("auto-submitted", ["no"])[0].strip().lower().startswith("no")
        or _AUTOMATIC_PRECEDENCE.match(headers.get("precedence", [""])[0])
        or headers.get("content-type", [""])[0].lstrip().lower().startswith("multipart/report")
        or _AUTOMATIC_SUBJECT.match(message.subject)
    )


def is_written_by_sender(message: ParsedMessage, sender: str) -> bool:
    """Return False for automatic mail, and for mail that a rule or a mailing list passes on."""
    return (
        "@" in message.sender_address
        and not is_automatic(message, sender)
        and _FORWARDING_HEADERS.isdisjoint(message.headers)
        and not is_rewritten_sender(sender)
    )


def is_rewritten_sender(sender: str) -> bool:
    """Return whether `sender` is an SRS address, which stands for an outside sender."""
    return bool(_REWRITTEN_SENDER.match(sender))


def parse_references(message: ParsedMessage) -> list[str]:
    """Return up to MAX_REFERENCES Message-IDs that `message` answers, without angle brackets."""
    references = message.headers.get("references", [""])[0][-_MAX_REFERENCE_CHARACTERS:]
    parent = message.headers.get("in-reply-to", [""])[0][:_MAX_REFERENCE_CHARACTERS]
    return _MESSAGE_ID.findall(f"{references} {parent}")[-MAX_REFERENCES:]


def parse_addresses(message: ParsedMessage, *header_names: str) -> list[str]:
    """Return the addresses in the headers `header_names`. An invalid header has none."""
    addresses = []
    for name in header_names:
        for value in message.get_undecoded_headers(name)[:1]:
            line = f"To:{value[:MAX_ADDRESS_HEADER_CHARACTERS].rstrip()}\n\n".encode()
            with suppress(ParseError):
                addresses += [each.address for each in parse_email(line, mode="metadata").to]
    return addresses
