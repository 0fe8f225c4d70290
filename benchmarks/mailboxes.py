"""CPU per message, memory and reload time with many mailboxes and stored list entries."""

import argparse
import asyncio
import tempfile
import time
import tracemalloc
from pathlib import Path

from msgspec.structs import replace

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.demo.sample import generate_sample_message
from nbmilter.filtering.filter_job import ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.filtering.snapshot import Snapshot, load_snapshot
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.protocol.smtp_replies import ACCEPTED
from nbmilter.storage import open_store
from nbmilter.storage.preferences import StoredEntry
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.trainer import refit_model

MESSAGE_COUNT = 200
ROUND_COUNT = 5


async def measure_messages(pipeline: Pipeline, snapshot: Snapshot, mailbox_count: int) -> float:
    """Return the CPU microseconds to filter and journal one message, without a listener."""
    pipeline.snapshot_refresher.current = snapshot
    messages = []
    for index in range(MESSAGE_COUNT):
        recipient = EnvelopeAddress.parse(f"user{index * 241 % mailbox_count}@example.org")
        envelope = Envelope(
            EnvelopeAddress.parse(f"bounce@s{index}.example"), [recipient], Client("192.0.2.7")
        )
        messages.append((envelope, generate_sample_message("ham", 1000 + index)))
    start_time = time.process_time()
    for envelope, content in messages:
        job = pipeline.create_job(envelope, ListenerProfile("milter"))
        spool = job.create_spool()
        spool.write(content)
        for delivery in await job.prepare(spool):
            job.record_reply(delivery, ACCEPTED)
        await job.commit()
    await pipeline.journal_writer.flush()
    return 1e6 * (time.process_time() - start_time) / MESSAGE_COUNT


def run_benchmark(settings: Settings, mailbox_count: int, entry_count: int) -> None:
    store = open_store(settings)
    samples = (
        TrainingSample.from_content(
            generate_sample_message(label, index), label, "root", is_correction=False
        )
        for label in ("ham", "spam")
        for index in range(100)
    )
    store.samples.submit_samples(samples, source="train")
    refit_model(settings, store)
    scopes = ["", "example.org", *(f"user{index}@example.org" for index in range(mailbox_count))]
    store.preferences.put_entries(
        StoredEntry("deny", f"sender{index}.example", scopes[index % len(scopes)])
        for index in range(entry_count)
    )
    tracemalloc.start()
    snapshot = load_snapshot(store, settings)
    print(f"snapshot: {tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB")
    tracemalloc.stop()
    store.preferences.put_entries([StoredEntry("deny", "new.example", scopes[-1])])
    start_time = time.process_time()
    snapshot = load_snapshot(store, settings, snapshot)
    print(f"reload after one new entry: {1e3 * (time.process_time() - start_time):.1f} ms")
    pipeline = Pipeline(ReloadableSettings(None, settings), store)

    async def measure_round() -> list[float]:
        return [
            await measure_messages(pipeline, each, mailbox_count) for each in (Snapshot(), snapshot)
        ]

    with asyncio.Runner() as runner:
        rounds = [runner.run(measure_round()) for _ in range(ROUND_COUNT)]
    empty, full = map(min, zip(*rounds, strict=True))
    print(f"pipeline: {empty:.0f} us with no entry, {full:.0f} us ({full / empty - 1:+.1%})")
    store.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mailboxes", type=int, default=50_000)
    parser.add_argument("--entries", type=int, default=500_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        checks = replace(Settings().checks, enabled=False)
        run_benchmark(
            Settings(state_dir=Path(directory), checks=checks),
            arguments.mailboxes,
            arguments.entries,
        )
