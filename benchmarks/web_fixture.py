"""A site with 30 days of synthetic mail in its journal and quarantine."""

import random
import time
from itertools import accumulate
from pathlib import Path

from nbmilter.filtering.thresholds import find_reached_level
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.parser import ParsedMessage, parse_message
from nbmilter.storage import open_store
from nbmilter.storage.journal.entries import JournalEntry
from nbmilter.storage.journal.hourly_statistics import DAY
from nbmilter.storage.quarantine.messages import build_quarantine_rows
from nbmilter.storage.schema import held_messages, held_recipients
from nbmilter.storage.search.index import insert_many
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.trainer import refit_model
from tests.support.site import Site

# Their frequencies follow Zipf's law, so that WORDS[0] is in about half of all subjects.
WORDS = [f"{'word' if rank % 40 != 39 else 'wört'}{rank}" for rank in range(20_000)]
_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(WORDS) + 1)))


class PopulatedSite(Site):
    def __init__(self, directory: Path, store_url: str | None) -> None:
        super().__init__(directory, store=store_url, journal={"max_age": "40d"})
        self.store = open_store(self.settings)
        self._thresholds = self.settings.thresholds
        self._random = random.Random(1)
        self._start = time.time() - 30 * DAY

    def generate_words(self, count: int) -> str:
        return " ".join(self._random.choices(WORDS, cum_weights=_WEIGHTS, k=count))

    def build_message(self, text: str) -> bytes:
        headers = f"From: news@shop.example\r\nSubject: {self.generate_words(7)}\r\n\r\n"
        return f"{headers}{text}\r\n".encode() + b"".join(
            f"{self.generate_words(10)}\r\n".encode() for _ in range(30)
        )

    def build_entry(self, time_fraction: float) -> JournalEntry:
        generator = self._random
        is_spam = generator.random() < 0.2
        distance = round(min(10, generator.expovariate(1)), 1)
        score = round(10 - distance, 1) if is_spam else distance
        domain = f"shop{generator.randrange(5000)}.example"
        return JournalEntry(
            time=self._start + 30 * DAY * time_fraction,
            action=find_reached_level(score, self._thresholds).action.value,
            reason="reached the spam threshold" if score >= 5 else "scored below the thresholds",
            score=score,
            queue_id=f"{generator.getrandbits(44):011X}",
            message_id=f"<{generator.getrandbits(96):x}@mail.{domain}>",
            client=f"198.18.{generator.randrange(256)}.{generator.randrange(256)}",
            sender=f"news{generator.randrange(10)}@{domain}",
            recipients=f"desk{generator.randrange(500)}@example.org",
            subject=self.generate_words(7),
            verdict="spam" if score >= 5 else "ham",
            other_verdict="spam" if is_spam else "ham",
        )

    def populate_journal(self, rows: int) -> dict[int, float]:
        """Write `rows` entries. Return the CPU seconds per row, by batch size."""
        seconds, written_count = {200: 0.0, 1000: 0.0}, 0
        for _ in range(rows // 2000):
            for size in (1000, *[200] * 5):
                entries = [self.build_entry((written_count + n) / rows) for n in range(size)]
                start = time.process_time()
                self.store.journal.append_entries(entries)
                seconds[size] += time.process_time() - start
                if not written_count:
                    self.oldest_entry = entries[0]
                written_count += size
        return {size: total / (written_count / 2) for size, total in seconds.items()}

    def populate_quarantine(self, messages: int) -> None:
        """Add `messages` messages. Only the first has content, which list pages do not read."""
        content = self.build_message("prize")
        self.quarantine_id = self.store.quarantine.add_message(
            content,
            parse_message(content),
            _build_envelope(self.oldest_entry),
            listener="proxy",
            score=9.0,
            reason="",
            max_bytes=2**40,
        )
        for _ in range(messages // 1000):
            rows, recipients = [], []
            for entry in (self.build_entry(1) for _ in range(1000)):
                parsed = ParsedMessage(subject=entry.subject, sender_address=entry.sender)
                score = self._random.randrange(80, 101) / 10
                row, addresses = build_quarantine_rows(
                    b"", parsed, _build_envelope(entry), "proxy", score, ""
                )
                rows.append(tuple(row.values()))
                recipients += addresses
            with self.store.database.begin_transaction() as connection:
                insert_many(connection, held_messages, list(row), rows)
                connection.execute(held_recipients.insert(), recipients)

    def populate_samples(self) -> None:
        samples = (
            TrainingSample.from_content(
                self.build_message(text), label, "import", is_correction=False
            )
            for label, text in (("ham", "agenda minutes"), ("spam", "prize winner"))
            for _ in range(600)
        )
        self.store.samples.submit_samples(samples, source="train")
        refit_model(self.settings, self.store)


def _build_envelope(entry: JournalEntry) -> Envelope:
    sender, recipient = (
        EnvelopeAddress.parse(f"<{name}>") for name in (entry.sender, entry.recipients)
    )
    return Envelope(sender, [recipient], Client(entry.client), entry.queue_id)
