import asyncio
from contextlib import closing
from ipaddress import ip_network

import pytest
import uvloop

from nbmilter.checks.authentication_results import format_authentication_results
from nbmilter.checks.caching import MAX_CACHED_RESULTS, ResultCache
from nbmilter.checks.checker import Checker
from nbmilter.checks.header_block import MAX_HEADER_BYTES
from nbmilter.checks.resolver import Resolver
from nbmilter.checks.transport import AresTransport
from nbmilter.config.dns_lists import create_dns_list
from nbmilter.mail.check_results import CheckResults, DkimResult, DmarcResult, SpfResult
from tests.support.dns import DkimSigner, DnsServer, MemoryResolver, SilentDnsServer

PARTNER = "partner.example"
PARTNER_ADDRESS, OTHER_ADDRESS = "192.0.2.1", "198.51.100.1"
SIGNER = DkimSigner(PARTNER)
MESSAGE = b"From: user@partner.example\r\nSubject: Invoice\r\n\r\nText\r\n"
SIGNED_MESSAGE = SIGNER.sign(MESSAGE)
RECORDS = [
    SIGNER.record,
    (PARTNER, "TXT", "v=spf1 mx -all"),
    (PARTNER, "MX", "mail.partner.example"),
    ("mail.partner.example", "A", PARTNER_ADDRESS),
    ("_dmarc.partner.example", "TXT", "v=DMARC1; p=reject"),
    ("1.2.0.192.in-addr.arpa", "PTR", "mail.partner.example"),
    ("1.100.51.198.in-addr.arpa", "PTR", "mail.partner.example"),
    ("other.example", "TXT", "v=spf1 +all"),
]


async def run_transaction(checker, address, content, mail_from="user@partner.example"):
    transaction = checker.start_transaction(address)
    transaction.set_sender("mail.partner.example", mail_from)
    return await transaction.finish(content)


def check_message(checker, *arguments):
    return uvloop.run(run_transaction(checker, *arguments))


@pytest.fixture(scope="module")
def checker():
    with DnsServer(RECORDS) as server, closing(Resolver(AresTransport(server.address))) as resolver:
        yield Checker(resolver, [ip_network("10.0.0.0/8")], timeout=30)


@pytest.mark.parametrize(
    ("address", "content", "expected"),
    [
        pytest.param(PARTNER_ADDRESS, MESSAGE, ("pass", "pass", "pass"), id="spf"),
        pytest.param(OTHER_ADDRESS, SIGNED_MESSAGE, ("fail", "pass", "fail"), id="dkim"),
        pytest.param("2001:db8::1", MESSAGE, ("fail", "fail", "permerror"), id="forged"),
        pytest.param(OTHER_ADDRESS, SIGNED_MESSAGE + b"x", ("fail", "fail", "fail"), id="altered"),
    ],
)
def test_authentication_through_nsd(checker, address, content, expected):
    results = check_message(checker, address, content)
    assert (results.spf.outcome, results.dmarc.outcome, results.reverse_dns.outcome) == expected
    assert results.is_authenticated(PARTNER) == (results.dmarc.outcome == "pass")
    assert not results.has_dns_failure
    assert CheckResults.decode_json(results.encode_json()) == results


def test_unaligned_spf_authenticates_only_its_own_domain(checker):
    results = check_message(checker, OTHER_ADDRESS, MESSAGE, "user@other.example")
    assert results.authenticated_domains == {"other.example"}
    assert results.is_authenticated("other.example") and not results.is_authenticated(PARTNER)


@pytest.mark.parametrize(
    "prefix",
    [b"From: user@other.example\r\n", b"X: " + b"x" * MAX_HEADER_BYTES + b"\r\n"],
    ids=["second From", "oversized header"],
)
def test_ambiguous_author_authenticates_nothing(checker, prefix):
    results = check_message(checker, PARTNER_ADDRESS, prefix + SIGNED_MESSAGE)
    assert (results.spf.outcome, results.dmarc.outcome) == ("pass", "permerror")
    assert not results.authenticated_domains and not results.is_authenticated(PARTNER)


@pytest.mark.parametrize(("client", "expected"), [("10.0.0.1", "pass"), (OTHER_ADDRESS, "fail")])
def test_received_field_is_trusted_only_from_internal_networks(checker, client, expected):
    received = b"Received: from mail.partner.example (unknown [192.0.2.1]) by gateway\r\n"
    assert check_message(checker, client, received + MESSAGE).spf.outcome == expected


@pytest.mark.parametrize("client", ["10.0.0.1", None, "unknown"])
def test_unknown_client_is_no_dmarc_failure(checker, client):
    results = check_message(checker, client, MESSAGE)
    assert (results.spf, results.reverse_dns, results.dmarc.outcome) == (None, None, "none")
    assert check_message(checker, client, SIGNED_MESSAGE).is_authenticated(PARTNER)


def test_silent_server_gives_temperror_at_the_deadline():
    with SilentDnsServer() as server, closing(Resolver(AresTransport(server.address))) as resolver:
        checker = Checker(resolver, dns_lists=[create_dns_list("bl.example")], timeout=0.1)
        transaction = run_transaction(checker, PARTNER_ADDRESS, SIGNED_MESSAGE)
        results = uvloop.run(asyncio.wait_for(transaction, 10))
        assert server.socket.recv(512)
    checks = (results.spf, *results.dkim, results.dmarc, results.reverse_dns)
    assert [check.outcome for check in checks] == ["temperror"] * 4
    assert results.list_failures[0].status == "temperror"
    assert results.has_dns_failure and results.has_dns_failure_for(PARTNER)


def test_forgers_own_silent_dns_is_no_failure_for_the_author():
    forger = DkimSigner("other.example")
    silent_names = ["other.example", forger.key_name, "1.100.51.198.in-addr.arpa"]
    checker = Checker(MemoryResolver(RECORDS, silent_names=silent_names), timeout=0.3)
    results = check_message(checker, OTHER_ADDRESS, forger.sign(MESSAGE), "user@other.example")
    assert results.dmarc.outcome == "fail"
    assert results.has_dns_failure and not results.has_dns_failure_for(PARTNER)


def test_each_lookup_starts_with_its_input_and_cached_checks_never_suspend():
    resolver = MemoryResolver(RECORDS)
    checker = Checker(resolver)

    async def check_twice():
        transaction = checker.start_transaction(PARTNER_ADDRESS)
        assert resolver.queries == [("1.2.0.192.in-addr.arpa", "PTR")]
        transaction.set_sender("helo.example", "user@partner.example")
        assert resolver.queries[1:] == [(PARTNER, "TXT")]
        transaction.set_header(SIGNED_MESSAGE.removesuffix(b"Text\r\n"))
        assert resolver.queries[2:] == [(SIGNER.key_name, "TXT"), (f"_dmarc.{PARTNER}", "TXT")]
        results = await transaction.finish(SIGNED_MESSAGE)
        assert results.dmarc.is_dkim_aligned
        with pytest.raises(StopIteration) as stop:
            run_transaction(checker, PARTNER_ADDRESS, SIGNED_MESSAGE).send(None)
        assert stop.value.value == results

    asyncio.run(check_twice())


def test_cached_results_expire_with_their_oldest_answer():
    now = 0
    resolver = MemoryResolver(RECORDS, clock=lambda: now)
    checker = Checker(resolver)

    async def fetch_address():
        await resolver.create_session().lookup("mail.partner.example", "A")

    asyncio.run(fetch_address())
    now = 200
    for _ in range(3):
        results = check_message(checker, PARTNER_ADDRESS, MESSAGE)
    assert resolver.finished_checks.get_result(("spf", PARTNER_ADDRESS, PARTNER, False))
    resolver.queries.clear()
    now = 300
    assert not resolver.finished_checks.get_result(("spf", PARTNER_ADDRESS, PARTNER, False))
    assert check_message(checker, PARTNER_ADDRESS, MESSAGE) == results
    assert ("mail.partner.example", "A") in resolver.queries
    assert (PARTNER, "TXT") not in resolver.queries


@pytest.mark.parametrize(("macro", "name"), [("l", "ann"), ("s", "ann@m.example"), ("h", "ann")])
def test_spf_result_that_depends_on_the_sender_is_not_reused(macro, name):
    records = [
        ("m.example", "TXT", f"v=spf1 exists:%{{{macro}}}.m.example -all"),
        (f"{name}.m.example", "A", "127.0.0.2"),
    ]
    checker = Checker(MemoryResolver(records))

    async def get_outcome(user):
        transaction = checker.start_transaction(OTHER_ADDRESS)
        transaction.set_sender(user, f"{user}@m.example")
        return (await transaction.finish(MESSAGE)).spf.outcome

    outcomes = [asyncio.run(get_outcome(user)) for user in ["ann"] * 3 + ["bob"] * 3 + ["ann"]]
    assert outcomes == ["pass"] * 3 + ["fail"] * 3 + ["pass"]


def test_cached_results_are_specific_to_client_and_identity():
    cases = [
        (address, MESSAGE, sender)
        for address in (PARTNER_ADDRESS, OTHER_ADDRESS)
        for sender in (
            "user@partner.example",
            "user@other.example",
            "user@mail.partner.example",
            "",
        )
    ]
    expected = [check_message(Checker(MemoryResolver(RECORDS)), *case) for case in cases]
    checker = Checker(MemoryResolver(RECORDS))
    assert [check_message(checker, *case) for case in cases * 3] == expected * 3


def test_result_after_the_deadline_is_not_reused():
    checker = Checker(MemoryResolver(RECORDS))

    async def check_after_closed_transaction():
        transaction = checker.start_transaction(PARTNER_ADDRESS)
        transaction.close()
        transaction.set_sender("helo.example", "user@partner.example")
        assert (await transaction.finish(MESSAGE)).spf.outcome == "temperror"
        return await run_transaction(checker, PARTNER_ADDRESS, MESSAGE)

    results = asyncio.run(check_after_closed_transaction())
    assert (results.spf.outcome, results.dmarc.outcome) == ("pass", "pass")


def test_deadline_ends_a_query_that_starts_after_the_content():
    checker = Checker(MemoryResolver(RECORDS, silent_names=[f"_dmarc.{PARTNER}"]), timeout=0.1)
    transaction = run_transaction(checker, None, MESSAGE)
    assert uvloop.run(asyncio.wait_for(transaction, 10)).dmarc.outcome == "temperror"


def test_result_cache_evicts_its_oldest_entry():
    cache = ResultCache(lambda: 0)
    for key in range(MAX_CACHED_RESULTS + 1):
        cache.store_result(key, "result", expiry_time=1)
    assert (cache.get_result(0), cache.get_result(1)) == (None, "result")


def test_final_content_overrides_a_different_early_header():
    async def check():
        transaction = Checker(MemoryResolver(RECORDS)).start_transaction(OTHER_ADDRESS)
        transaction.set_header(SIGNED_MESSAGE)
        return await transaction.finish(SIGNED_MESSAGE.replace(b"Invoice", b"Payment"))

    assert asyncio.run(check()).dkim[0].outcome == "fail"


def test_close_leaves_no_task():
    async def abort_transaction():
        checker = Checker(MemoryResolver(silent_names=[PARTNER]))
        transaction = checker.start_transaction(PARTNER_ADDRESS)
        transaction.set_sender("helo.example", "user@partner.example")
        assert len(asyncio.all_tasks()) == 3
        transaction.close()
        await asyncio.sleep(0)
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(abort_transaction())


def test_authentication_results_value(checker):
    results = check_message(checker, PARTNER_ADDRESS, SIGNED_MESSAGE)
    prefix = SIGNED_MESSAGE.partition(b" b=")[2][:8].decode()
    value = format_authentication_results("mx.example.org", results)
    assert value.replace('"', "").split(";\r\n\t") == [
        "mx.example.org",
        "spf=pass smtp.mailfrom=partner.example",
        f"dkim=pass header.d=partner.example header.s=mail header.a=rsa-sha256 header.b={prefix}",
        "dmarc=pass header.from=partner.example policy.dmarc=reject",
        "iprev=pass policy.iprev=192.0.2.1",
    ]


@pytest.mark.parametrize("text", ["a; dmarc=pass", "a\r\nX: y", 'a"', "a (", "a\\", "a\n", "é"])
def test_sender_text_cannot_inject_results(text):
    dkim = DkimResult("fail", text, text, text, text, text)
    results = CheckResults(DmarcResult("fail", text), spf=SpfResult("fail", text), dkim=(dkim,))
    value = format_authentication_results("mx", results, " ")
    assert value == "mx; spf=fail; dkim=fail; dmarc=fail"
