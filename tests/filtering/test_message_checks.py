"""When the pipeline queries DNS, and what it does with the results."""

import asyncio
import random
from contextlib import closing

import pytest

from nbmilter.checks.factory import CheckerFactory
from nbmilter.classifier.model import Model
from nbmilter.config.loader import SettingsError
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.filtering.filter_job import ListenerProfile
from nbmilter.filtering.headers import add_check_headers
from nbmilter.filtering.message_checks import limit_results_size
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.filtering.scan_result import Rule
from nbmilter.filtering.scanner import Scanner
from nbmilter.mail.check_results import CheckResults, DkimResult, DmarcResult, SpfResult
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.header_rewriting import (
    MAX_ADDED_HEADER_BYTES,
    find_reserved_fields,
    rewrite_headers,
)
from nbmilter.mail.parser import parse_message
from nbmilter.mail.signed_results import restore_results
from nbmilter.storage import open_store
from tests.support.dns import MemoryResolver
from tests.support.mail import make_gtube

SENDER = EnvelopeAddress.parse("<a@partner.example>")
CONTENT = make_gtube(sender=SENDER.address)
KEY = bytes(32)


@pytest.mark.parametrize(
    ("client", "recipient", "expects_queries"),
    [
        (Client("192.0.2.7"), "<b@site.example>", True),
        (Client("10.0.0.1"), "<b@elsewhere.example>", False),
        (Client("192.0.2.7", login="a"), "<b@site.example>", False),
    ],
)
def test_only_inbound_mail_is_checked_and_before_its_end(
    make_settings, client, recipient, expects_queries
):
    settings = make_settings(
        state_dir="state", domains=["site.example"], internal_networks=["10.0.0.0/8"]
    )
    resolver = MemoryResolver()

    async def filter_message(pipeline):
        await pipeline.direction_resolver.match_own_domains([], settings)
        job = pipeline.create_job(Envelope(SENDER, [], client), ListenerProfile("milter"))
        job.envelope.recipients.append(EnvelopeAddress.parse(recipient))
        job.start_checks()
        assert (("partner.example", "TXT") in resolver.queries) is expects_queries
        spool = job.create_spool()
        spool.write(CONTENT)
        job.start_header_checks(spool)
        assert (("_dmarc.partner.example", "TXT") in resolver.queries) is expects_queries
        await job.prepare(spool)
        assert bool(resolver.queries) is bool(job.envelope.check_results) is expects_queries

    with closing(open_store(settings)) as store:
        checkers = CheckerFactory(lambda _: resolver)
        asyncio.run(filter_message(Pipeline(ReloadableSettings(None, settings), store, checkers)))


@pytest.mark.parametrize("is_shadow", [False, True])
def test_largest_results_fit_the_header_margin_and_are_restored(is_shadow):
    def make_domain(seed):
        return ".".join(random.Random(seed + index).randbytes(30).hex() for index in range(4))

    own_signature = DkimResult("pass", "partner.example", "s")
    others = [DkimResult("pass", make_domain(n * 8), make_domain(n * 8 + 4)) for n in range(9)]
    results = limit_results_size(
        CheckResults(
            DmarcResult("pass", "partner.example"),
            spf=SpfResult("none", make_domain(100)),
            dkim=(*others, own_signature),
        )
    )
    assert own_signature in results.dkim
    message = parse_message(CONTENT)
    message.check_results = results
    status = (("X-Nbmilter-Status", "No"),)
    headers = add_check_headers(status, message, "mx.site.example", KEY, is_shadow=is_shadow)
    assert len(headers) == (1 if is_shadow else 3)
    delivered = b"".join(rewrite_headers(CONTENT, headers))
    assert len(delivered) - len(CONTENT) < MAX_ADDED_HEADER_BYTES - 1000
    for key, expected in ((KEY, results), (b"another key", None)):
        stored = parse_message(delivered)
        restore_results(stored, key)
        assert stored.check_results == expected


@pytest.mark.parametrize(
    ("value", "is_removed"),
    [
        (b"MX.site.example; x y z", True),
        (b"mx.site.example. 1; none", True),
        (b'"mx.site.example"; none', True),
        (b'"m\\x.site.example"; none', True),
        (b"(a;b)\r\n mx.site.example", True),
        (b"mx.site.example.other.example; none", False),
        (b"other.example; dkim=pass header.d=mx.site.example", False),
    ],
)
def test_results_headers_with_our_id_are_removed(value, is_removed):
    foreign = b"Authentication-Results: relay.example; none\r\n"
    field = b"Authentication-Results: %b\r\n" % value
    content = (foreign + field) * 2 + CONTENT
    output = b"".join(rewrite_headers(content, [], authserv_id="mx.site.example"))
    assert output == (foreign * 2 + CONTENT if is_removed else content)
    indexes = [index for _, index in find_reserved_fields(content, "mx.site.example")]
    assert indexes == ([2, 4] if is_removed else [])
    assert b"".join(rewrite_headers(content, [])) == content


@pytest.mark.parametrize(
    ("sender", "address", "expected"),
    [
        ("partner.example", "192.0.2.7", Rule.ALLOWED),
        ("partner.example", "198.51.100.7", Rule.GTUBE),
        ("other.example", "192.0.2.7", Rule.GTUBE),
    ],
)
def test_entry_with_sender_and_network_needs_both(make_settings, sender, address, expected):
    settings = make_settings(allow=[{"sender": sender, "network": "192.0.2.0/24"}])
    result = Scanner(settings, Model.empty()).scan(Envelope(SENDER, [], Client(address)), CONTENT)
    assert result.rule is expected


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ({"resolver": "dns.example:53"}, "an IP address"),
        ({"timeout": "31s"}, "at most 30s"),
        ({"dnsbl": ["spamhouse"]}, "neither a zone"),
        ({"dnsbl": ["abusix"]}, "requires a key"),
    ],
)
def test_invalid_check_settings_are_refused(make_settings, checks, expected):
    with pytest.raises(SettingsError, match=expected):
        make_settings(checks=checks)
