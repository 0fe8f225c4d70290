"""Attachment parsing in the pipeline."""

import asyncio
import threading
from contextlib import closing

import pytest

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.filtering import attachment_reader
from nbmilter.filtering.filter_job import ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.storage import open_store
from tests.support.attachments import build_message, build_zip
from tests.support.mail import make_ham

ARCHIVE = build_zip({"setup.exe": b""})


@pytest.fixture
def pipeline(tmp_path):
    settings = Settings(state_dir=tmp_path / "state")
    with closing(open_store(settings)) as store:
        yield Pipeline(ReloadableSettings(None, settings), store)


@pytest.fixture
def parser_gate(monkeypatch):
    """Extraction blocks until this event is set."""
    gate, extract_content = threading.Event(), attachment_reader.extract_content
    monkeypatch.setattr(
        attachment_reader, "extract_content", lambda item: gate.wait(30) and extract_content(item)
    )
    yield gate
    gate.set()


async def scan_message(pipeline, content):
    envelope = Envelope(EnvelopeAddress.parse("<>"), [EnvelopeAddress.parse("<a@example.test>")])
    job = pipeline.create_job(envelope, ListenerProfile("proxy", True))
    spool = job.create_spool()
    spool.write(content)
    assert len(await job.prepare(spool)) == 1
    return [check.name for check in job._scan_result.checks]


@pytest.mark.parametrize("padding_bytes", [0, 300_000])
def test_slow_parser_does_not_delay_other_mail(pipeline, parser_gate, padding_bytes):
    async def run_scenario():
        raw = build_message(ARCHIVE, "a.zip", padding_bytes=padding_bytes)
        task = asyncio.create_task(scan_message(pipeline, raw))
        await asyncio.sleep(0)
        await scan_message(pipeline, make_ham())
        await scan_message(pipeline, build_message(bytes(300_000), "photo.png"))
        assert not task.done()
        parser_gate.set()
        return await task

    assert asyncio.run(run_scenario()) == ["ATTACHMENT_EXECUTABLE"]


def test_rest_is_scored_after_the_timeout(pipeline, parser_gate, monkeypatch):
    monkeypatch.setattr(attachment_reader, "TIMEOUT_SECONDS", 0.01)
    checks = asyncio.run(scan_message(pipeline, build_message(ARCHIVE, "a.pdf.exe")))
    assert checks == ["ATTACHMENT_DOUBLE_EXTENSION"]


def test_untrained_daemon_flags_an_executable_in_a_zip(site, receiver):
    site.start()
    for padding_bytes in (0, 300_000):
        raw = build_message(ARCHIVE, "a.zip", padding_bytes=padding_bytes)
        site.send(raw.replace(b"\n", b"\r\n"))
    for message in receiver.wait_for_messages(2):
        assert b"X-Spam-Flag: YES" in message.content
        assert b"ATTACHMENT_EXECUTABLE" in message.content
