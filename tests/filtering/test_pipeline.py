"""The pipeline, driven in-process in the way that a listener drives it."""

import asyncio
from contextlib import closing

import pytest
from msgspec.structs import replace

from nbmilter.classifier.model import Model
from nbmilter.config.policy import ThresholdOverrides
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.delivery.smtp_client import UpstreamError
from nbmilter.filtering import filter_job
from nbmilter.filtering.filter_job import ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.mail.envelope import Envelope, EnvelopeAddress
from nbmilter.protocol import smtp_replies as replies
from nbmilter.storage import open_store
from nbmilter.storage.journal.entries import JournalFilter
from tests.support.mail import make_gtube, make_ham

DEFERRED, REFUSED = replies.UPSTREAM_ERROR, replies.Reply.parse("550 5.7.1 Refused")


@pytest.fixture
def pipeline(tmp_path):
    overrides = {
        "flagged@example.test": ThresholdOverrides(quarantine=None),
        "exempt@example.test": ThresholdOverrides(spam=None, quarantine=None),
    }
    settings = Settings(state_dir=tmp_path / "state", recipients=overrides)
    with closing(open_store(settings)) as store:
        yield Pipeline(ReloadableSettings(None, settings), store)


def create_job(pipeline, *local_parts, may_refuse=True):
    recipients = [EnvelopeAddress.parse(f"<{name}@example.test>") for name in local_parts]
    envelope = Envelope(EnvelopeAddress.parse("<>"), recipients)
    return pipeline.create_job(envelope, ListenerProfile("proxy", may_refuse))


def run_job(pipeline, job, content, upstream_results=()):
    """Return the reply and the attempted deliveries, which get `upstream_results` in turn."""
    deliveries, results = [], iter(upstream_results)

    async def filter_message():
        spool = job.create_spool()
        spool.write(content)
        try:
            for delivery in await job.prepare(spool):
                deliveries.append(delivery)
                if isinstance(result := next(results), Exception):
                    raise result
                job.record_reply(delivery, result)
            return await job.commit()
        except Exception as error:
            return await job.roll_back(error)
        finally:
            await pipeline.journal_writer.flush()

    return asyncio.run(filter_message()), deliveries


def list_journal_entries(pipeline):
    return list(pipeline.store.journal.find_entries(JournalFilter(), limit=9).values())


def raise_runtime_error(*_, **__):
    raise RuntimeError("secret details")


def test_scoring_error_delivers_message_unscored(pipeline, monkeypatch):
    monkeypatch.setattr(Model, "score_features", raise_runtime_error)
    job = create_job(pipeline, "user")
    reply, (delivery,) = run_job(pipeline, job, make_gtube("Subject text"), [replies.OK])
    headers = dict(delivery.headers)
    assert (reply.code, headers["X-Spam-Score"]) == (250, "0.0")
    assert "not scored" in headers["X-Spam-Status"]
    (entry,) = list_journal_entries(pipeline)
    assert (entry.action, entry.score, entry.subject) == ("delivered", None, "Subject text")


def test_internal_error_defers_without_details(pipeline, monkeypatch):
    monkeypatch.setattr(filter_job, "decide_actions", raise_runtime_error)
    assert run_job(pipeline, create_job(pipeline, "user"), make_ham()) == (replies.LOCAL_ERROR, [])


def test_reload_does_not_affect_message_in_progress(pipeline):
    earlier_job = create_job(pipeline, "user")
    pipeline.settings.current = replace(pipeline.settings.current, mode="shadow")
    later_job = create_job(pipeline, "user")
    for job in (earlier_job, later_job):
        run_job(pipeline, job, make_gtube(), [replies.OK])
    outcomes = [(entry.action, entry.other_verdict) for entry in list_journal_entries(pipeline)]
    assert outcomes == [("delivered", "ham"), ("quarantined", "")]


@pytest.mark.parametrize(
    ("upstream_results", "may_refuse", "expected_code", "expected_quarantined"),
    [
        ([replies.OK, replies.OK], True, 250, ["user"]),
        ([DEFERRED], True, 451, []),
        ([replies.OK, DEFERRED], True, 451, []),
        ([replies.OK, UpstreamError("closed the connection")], True, 451, []),
        ([REFUSED, DEFERRED], True, 451, []),
        ([replies.OK, REFUSED], True, 250, ["exempt", "user"]),
        ([REFUSED, replies.OK], True, 250, ["flagged", "user"]),
        ([REFUSED, REFUSED], True, 550, []),
        ([REFUSED, REFUSED], False, 250, ["exempt", "flagged", "user"]),
    ],
)
def test_failure_between_deliveries_loses_nothing(
    pipeline, upstream_results, may_refuse, expected_code, expected_quarantined
):
    job = create_job(pipeline, "exempt", "user", "flagged", may_refuse=may_refuse)
    reply, deliveries = run_job(pipeline, job, make_gtube(), upstream_results)
    assert (reply.code, len(deliveries)) == (expected_code, len(upstream_results))
    quarantined = [
        address.partition("@")[0]
        for path in (job.settings.state_dir / "quarantine/new").glob("*")
        for address in pipeline.store.quarantine.get_message(path.name).recipients
    ]
    assert sorted(quarantined) == expected_quarantined
