import asyncio

import pytest

from nbmilter.checks.resolver import (
    FAILURE,
    FAILURE_TTL,
    NEGATIVE_TTL,
    NO_DATA,
    NXDOMAIN,
    Answer,
    Deadline,
    DnsSession,
    Resolver,
)
from nbmilter.checks.transport import AresTransport
from tests.support.basics import wait_until
from tests.support.dns import DnsServer, MemoryResolver

LONG_TEXT = "0123456789" * 600  # Too long for UDP.
RECORDS = [
    ("example.com", "A", "192.0.2.1"),
    ("example.com", "AAAA", "2001:db8::1"),
    ("example.com", "MX", "mail.example.com"),
    ("example.com", "TXT", "é"),
    ("alias.example.com", "CNAME", "example.com"),
    ("long.example.com", "TXT", LONG_TEXT),
    ("1.2.0.192.in-addr.arpa", "PTR", "example.com"),
]


def resolve_name(resolver, name, record_type="A"):
    return asyncio.run(DnsSession(resolver, Deadline(), 1).lookup(name, record_type))


@pytest.fixture(scope="module")
def nsd_resolver():
    with DnsServer(RECORDS) as server:
        resolver = Resolver(AresTransport(server.address))
        yield resolver
        resolver.close()


@pytest.mark.parametrize(
    ("name", "record_type", "expected"),
    [
        ("Example.COM.", "A", Answer("ok", ("192.0.2.1",))),
        ("example.com", "AAAA", Answer("ok", ("2001:db8::1",))),
        ("example.com", "MX", Answer("ok", ("mail.example.com",))),
        ("example.com", "TXT", Answer("ok", ("\xc3\xa9",))),
        ("alias.example.com", "A", Answer("ok", ("192.0.2.1",))),
        ("long.example.com", "TXT", Answer("ok", (LONG_TEXT,))),
        ("1.2.0.192.in-addr.arpa", "PTR", Answer("ok", ("example.com",))),
        ("long.example.com", "A", NO_DATA),
        ("alias.example.com", "PTR", NO_DATA),
        ("missing.example.com", "A", NXDOMAIN),
        ("a+b=c d.example.com", "A", NXDOMAIN),
        ("hidden.onion", "A", NXDOMAIN),
        ("a..example.com", "A", NXDOMAIN),
        ("example.com\0.example.net", "A", NXDOMAIN),
        ("", "A", NXDOMAIN),
    ],
)
def test_answers_from_nsd(nsd_resolver, name, record_type, expected):
    assert resolve_name(nsd_resolver, name, record_type) == expected


def test_stopped_server_fails_once_the_c_ares_cache_is_flushed():
    with DnsServer(RECORDS) as server:
        resolver = Resolver(AresTransport(server.address, flush_interval=3), max_cache_bytes=0)
        assert resolve_name(resolver, "example.com").records
    assert resolve_name(resolver, "example.com").records
    assert resolve_name(resolver, "alias.example.com") == FAILURE
    wait_until(lambda: resolve_name(resolver, "example.com") == FAILURE, "the flush")
    resolver.close()
    assert resolve_name(resolver, "example.com") == FAILURE


def test_invalid_server_is_a_value_error():
    with pytest.raises(ValueError, match="expected an IP address"):
        AresTransport("127.0.0.1:port")


@pytest.mark.parametrize(
    ("name", "ttl"),
    [("example.com", 300), ("missing.example", NEGATIVE_TTL), ("down.example", FAILURE_TTL)],
)
def test_answer_is_cached_until_its_ttl(name, ttl):
    times = [0]
    resolver = MemoryResolver(RECORDS, failing_names=["down.example"], clock=lambda: times[-1])
    for current_time, query_count in ((0, 1), (ttl - 1, 1), (ttl, 2)):
        times.append(current_time)
        resolve_name(resolver, name)
        assert len(resolver.queries) == query_count


def test_cache_evicts_the_least_recently_used_answer():
    resolver = MemoryResolver(max_cache_bytes=1000)
    for name in "abacab":
        resolve_name(resolver, name)
    assert [name for name, _ in resolver.queries] == list("abcb")


def test_coalesced_query_survives_the_deadline_of_another_message():
    resolver, deadline = MemoryResolver(RECORDS), Deadline()

    async def resolve_twice():
        first = DnsSession(resolver, deadline, 1).start_lookup("example.com", "A")
        second = resolver.create_session().start_lookup("example.com", "A")
        deadline.expire()
        return await first, await second

    assert asyncio.run(resolve_twice()) == (FAILURE, Answer("ok", ("192.0.2.1",)))
    assert len(resolver.queries) == 1


def test_budget_counts_only_cache_misses():
    resolver = MemoryResolver(RECORDS)
    resolve_name(resolver, "cached")
    dns = resolver.create_session(max_queries=2)
    answers = [asyncio.run(dns.lookup(name, "A")) for name in ("a", "b", "c", "cached")]
    assert answers == [NXDOMAIN, NXDOMAIN, FAILURE, NXDOMAIN]
