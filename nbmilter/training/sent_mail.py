"""Records the correspondents of samples from Sent folders."""

import time
from collections.abc import Iterable, Iterator
from email.utils import parsedate_to_datetime

from nbmilter.config.correspondents import CorrespondentSettings
from nbmilter.mail.correspondence import OutgoingMessage, is_written_by_sender, parse_addresses
from nbmilter.mail.parser import ParsedMessage
from nbmilter.storage import Store
from nbmilter.storage.training.sample_content import TrainingSample

_BATCH_SIZE = 200


def record_sent_samples(
    samples: Iterable[TrainingSample], settings: CorrespondentSettings, store: Store
) -> Iterator[TrainingSample]:
    """Yield `samples` unchanged, and record the correspondents of those with `is_sent`."""
    batch = []
    for sample in samples:
        if sample.is_sent and (outgoing := _build_outgoing_message(sample.message, settings)):
            batch.append(outgoing)
            if len(batch) == _BATCH_SIZE:
                store.correspondents.record_messages(batch)
                batch = []
        yield sample
    if batch:
        store.correspondents.record_messages(batch)


def _build_outgoing_message(
    message: ParsedMessage, settings: CorrespondentSettings
) -> OutgoingMessage | None:
    author, now = message.sender_address, time.time()
    try:
        timestamp = min(parsedate_to_datetime(message.headers["date"][0][:200]).timestamp(), now)
    except KeyError, ValueError, OverflowError:
        timestamp = now
    age = now - timestamp
    if not settings.enabled or age > settings.max_age or not is_written_by_sender(message, author):
        return None
    own_suffix = f"@{author.rpartition('@')[2].lower()}"
    recipients = (
        address
        for address in parse_addresses(message, "to", "cc", "bcc")
        if "@" in address and not address.lower().endswith(own_suffix)
    )
    outgoing = OutgoingMessage.from_message(message, author, recipients, timestamp)
    return outgoing._replace(message_id="") if age > settings.reply_max_age else outgoing
