"""Submits training samples without the CLI, and runs the daemon's training jobs in-process."""

import asyncio
import threading
from contextlib import contextmanager, suppress

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.daemon.scheduler import JOBS, run_scheduler
from nbmilter.daemon.training_jobs import prepare_training
from nbmilter.demo.sample import compose_message, generate_sample_message
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.storage.model_file import load_model
from nbmilter.storage.training.sample_content import TrainingSample
from nbmilter.training.trainer import refit_model


def submit_messages(
    store, messages, label, *, submitter="admin", source="train", is_correction=False
):
    samples = (
        TrainingSample.from_content(message, label, submitter, is_correction=is_correction)
        for message in messages
    )
    return store.samples.submit_samples(samples, source=source)


def generate_messages(label, count, start=0):
    return [generate_sample_message(label, number) for number in range(start, start + count)]


def train_model(settings, store, count=150):
    for label in ("ham", "spam"):
        submit_messages(store, generate_messages(label, count), label)
    refit_model(settings, store)


def score_content(settings, message):
    return load_model(settings.model_path).score_message(parse_message(message)).score


def build_newsletter(copy=0):
    """Return spam unlike the generated mail. Each `copy` has other headers and greeting."""
    text = (
        f"Hello reader{copy},\nPlease find the agenda for our webinar on synergy attached. Our "
        "quarterly thought leadership roundup covers pipeline velocity, funnel hygiene and "
        "omnichannel cadence. Let me know if the meeting suits you.\nThanks, the growth desk"
    )
    received_header = f"Received: from relay{copy}.growth.example\r\n".encode()
    return received_header + compose_message(
        "desk@growth.example", "Agenda for the meeting", text, f"n{copy}"
    )


def add_spam_headers(message, version="nbmilter-0.1.0"):
    status = f"Yes, score=7.0 required=5.0 tests=BAYES autolearn=no version={version}"
    return f"X-Spam-Flag: YES\r\nX-Spam-Status: {status}\r\n".encode() + message


def quarantine_content(store, message, recipient="inbox@example.org"):
    envelope = Envelope(
        EnvelopeAddress.parse("<sender@client.test>"), [EnvelopeAddress.parse(f"<{recipient}>")]
    )
    return store.quarantine.add_message(
        message,
        parse_message(message),
        envelope,
        listener="proxy",
        score=9,
        reason="",
        max_bytes=2**30,
    )


def make_maildir(directory, messages=(), flags="S"):
    for name in ("cur", "new", "tmp"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    for number, message in enumerate(messages):
        (directory / "cur" / f"{1700000000 + number}.{flags}.host:2,{flags}").write_bytes(message)
    return directory


def build_mbox(messages, from_line=b"From MAILER-DAEMON Thu Jan  1 00:00:00 2026"):
    return b"".join(
        from_line + b"\n" + message.replace(b"\r\n", b"\n").replace(b"\nFrom ", b"\n>From ") + b"\n"
        for message in messages
    )


@contextmanager
def run_training_jobs_in_thread(settings, store):
    """Run the training jobs in a thread, and yield their ReloadableSettings."""
    prepare_training(settings, store)
    reloadable_settings, loop = ReloadableSettings(None, settings), asyncio.new_event_loop()
    jobs = [job for job in JOBS if job.group == "training"]
    task = loop.create_task(run_scheduler(reloadable_settings, store, jobs))

    def run_loop():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)
        loop.run_until_complete(loop.shutdown_default_executor())

    thread = threading.Thread(target=run_loop)
    thread.start()
    try:
        yield reloadable_settings
    finally:
        loop.call_soon_threadsafe(task.cancel)
        thread.join()
        loop.close()
