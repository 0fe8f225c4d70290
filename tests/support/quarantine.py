"""Factories for quarantined messages and journal entries that need no daemon."""

import time

from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.storage.journal.entries import JournalEntry
from nbmilter.storage.quarantine.usage import estimate_storage_bytes
from nbmilter.storage.schema import held_messages

SALES, JOBS = "sales@example.org", "jobs@example.org"


def quarantine_message(
    store,
    subject="An offer",
    to=(SALES,),
    score=9.0,
    author="offers@shop.example",
    max_bytes=2**40,
    to_header=None,
):
    headers = f"From: {author}\r\nTo: {to_header or ', '.join(to)}\r\nSubject: {subject}\r\n"
    content = f"{headers}\r\nBuy now.\r\n".encode()
    recipients = [EnvelopeAddress.parse(f"<{address}>") for address in to]
    envelope = Envelope(
        EnvelopeAddress.parse("<bounce@shop.example>"), recipients, Client("192.0.2.7")
    )
    return store.quarantine.add_message(
        content,
        parse_message(content),
        envelope,
        listener="proxy",
        score=score,
        reason="",
        max_bytes=max_bytes,
    )


def sum_storage_bytes(store):
    """Return the expected usage, computed from each message and not from the running total."""
    with store.database.connect() as connection:
        rows = connection.execute(held_messages.select())
        return sum(estimate_storage_bytes(row.size, len(row.envelope)) for row in rows)


def make_journal_entry(**fields):
    return JournalEntry(**{"time": time.time(), "action": "delivered", "reason": "", **fields})
