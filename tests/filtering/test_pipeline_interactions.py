"""The sender checks, reports and correspondents together, in the pipeline."""

import asyncio
from contextlib import closing

import pytest

from nbmilter.checks.factory import CheckerFactory
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.filtering.filter_job import ListenerProfile
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.protocol import smtp_replies as replies
from nbmilter.storage import open_store
from tests.support.dns import DkimSigner, MemoryResolver
from tests.support.site_mail import make_envelope, make_message

USER, GATEWAY = "ann@northwind.example", "192.0.2.25"
RECEIVED = "Received: from pc (pc [{}])\n\tby mx (Postfix) with {} id 1"
OWN_SIGNER = DkimSigner("northwind.example", key_type="ed25519")
OTHER_SIGNER = DkimSigner("forger.example", key_type="ed25519")
RECORDS = [
    OWN_SIGNER.record,
    OTHER_SIGNER.record,
    ("northwind.example", "TXT", "v=spf1 -all"),
    ("_dmarc.northwind.example", "TXT", "v=DMARC1; p=reject"),
]


@pytest.fixture
def filter_message(make_settings):
    """Return the reply and the deliveries, as a listener gets them."""

    async def run_job(pipeline, envelope, content):
        await pipeline.direction_resolver.match_own_domains([], pipeline.settings.current)
        job, deliveries = pipeline.create_job(envelope, ListenerProfile("proxy")), ()
        job.start_checks()
        spool = job.create_spool()
        spool.write(content)
        job.start_header_checks(spool)
        try:
            for delivery in (deliveries := await job.prepare(spool)):
                job.record_reply(delivery, replies.OK)
            return await job.commit(), deliveries
        except Exception as error:
            return await job.roll_back(error), deliveries

    def run_pipeline(envelope, content, **values):
        networks = ["192.0.2.0/24", "127.0.0.1"]
        values |= {"domains": ["northwind.example"], "internal_networks": networks}
        settings = make_settings(state_dir="state", **values)
        checkers = CheckerFactory(lambda _: MemoryResolver(RECORDS))
        with closing(open_store(settings)) as store:
            pipeline = Pipeline(ReloadableSettings(None, settings), store, checkers)
            return asyncio.run(run_job(pipeline, envelope, content))

    return run_pipeline


@pytest.mark.parametrize(
    ("protocol", "values", "is_flagged"),
    [("ESMTPSA", {}, False), ("ESMTPS", {}, True), ("ESMTPSA", {"milter": {}}, True)],
)
def test_login_behind_a_proxy_does_not_fail_dmarc(filter_message, protocol, values, is_flagged):
    content = make_message(RECEIVED.format("203.0.113.9", protocol), author=USER)
    _, (delivery,) = filter_message(make_envelope(sender=USER), content, **values)
    assert (("X-Spam-Flag", "YES") in delivery.headers) is is_flagged


@pytest.mark.parametrize(
    ("client", "checks", "signer", "is_checked"),
    [
        pytest.param("127.0.0.1", {}, None, False, id="local list server"),
        pytest.param(GATEWAY, {"list_servers": [GATEWAY]}, None, False, id="listed host"),
        pytest.param(GATEWAY, {}, OWN_SIGNER, False, id="own signature"),
        pytest.param(GATEWAY, {}, None, True, id="forged through a gateway"),
        pytest.param(GATEWAY, {}, OTHER_SIGNER, True, id="signed forgery through a gateway"),
        pytest.param("203.0.113.9", {}, None, True, id="forged directly"),
    ],
)
def test_only_own_list_server_skips_the_checks(filter_message, client, checks, signer, is_checked):
    headers = (
        RECEIVED.format("203.0.113.9", "ESMTP") + "\nList-Post: <mailto:talk@northwind.example>"
    )
    content = make_message(headers, author=USER).replace(b"\n", b"\r\n")
    envelope = make_envelope(client=client, sender="talk-bounces@northwind.example")
    _, (delivery,) = filter_message(
        envelope, signer.sign(content) if signer else content, checks=checks
    )
    assert (envelope.check_results is not None) is is_checked
    assert (("X-Spam-Flag", "YES") in delivery.headers) is is_checked


@pytest.mark.parametrize(
    ("origin", "protocol", "expected_code"),
    [
        ("203.0.113.9", "ESMTP", 550),
        ("203.0.113.9", "ESMTPSA", 250),
        ("10.1.2.3", "ESMTP", 250),
        ("IPv6:fe80::1", "ESMTP", 250),
    ],
)
def test_gateway_does_not_authorize_an_outside_report(
    filter_message, origin, protocol, expected_code
):
    envelope = make_envelope("ham@northwind.example", client=GATEWAY, sender=USER)
    content = make_message(RECEIVED.format(origin, protocol), author=USER)
    reply, _ = filter_message(envelope, content, report_addresses={"ham": "ham@northwind.example"})
    assert reply.code == expected_code


@pytest.mark.parametrize(
    "target",
    [
        "checks.factory.CheckerFactory.get_checker",
        "checks.checker.TransactionChecks.set_sender",
        "checks.checker.TransactionChecks.set_header",
        "filtering.filter_job.add_check_headers",
        "filtering.filter_job.build_message_copy",
        "filtering.correspondent_recorder.CorrespondentRecorder.record_filtered",
    ],
)
def test_error_in_an_optional_step_does_not_defer_mail(filter_message, monkeypatch, caplog, target):
    def raise_error(*_, **__):
        raise RuntimeError("injected error")

    monkeypatch.setattr(f"nbmilter.{target}", raise_error)
    envelope = make_envelope(login="ann" if target.endswith("record_filtered") else "")
    reply, deliveries = filter_message(envelope, make_message())
    assert (reply.code, len(deliveries)) == (250, 1)
    assert "injected error" in caplog.text
