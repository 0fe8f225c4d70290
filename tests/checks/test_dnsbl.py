import asyncio

import pytest

from nbmilter.checks.checker import Checker
from nbmilter.checks.dnsbl import MAX_LINK_DOMAINS
from nbmilter.config.dns_lists import PRESETS, create_dns_list
from nbmilter.mail.check_results import DnsListFailure, DnsListing
from tests.support.dns import MemoryResolver

ADDRESS_TEST = {"2.0.0.127": "127.0.0.2"}


def create_checker(dns_list, entries):
    records = [(f"{entry}.{dns_list.zone}", "A", code) for entry, code in entries.items()]
    return Checker(MemoryResolver(records), dns_lists=[dns_list])


def check_message(checker, address="192.0.2.1", link_domains=()):
    async def check():
        transaction = checker.start_transaction(address)
        transaction.set_link_domains(link_domains)
        return await transaction.finish(b"\r\n")

    return asyncio.run(check())


@pytest.mark.parametrize(
    ("address", "entry"),
    [("192.0.2.1", "1.2.0.192"), ("2001:db8::1", f"1.{'0.' * 23}8.b.d.0.1.0.0.2")],
)
def test_listed_address(address, entry):
    checker = create_checker(PRESETS["dnswl"], {**ADDRESS_TEST, entry: "127.0.5.2"})
    assert check_message(checker, address).listings == (
        DnsListing("dnswl", "allow", ("127.0.5.2",)),
    )
    assert check_message(checker, "192.0.2.2").listings == ()


@pytest.mark.parametrize("address", ["127.0.0.2", "10.0.0.1", "fe80::1"])
def test_local_address_is_not_queried(address):
    checker = create_checker(PRESETS["spamhaus-zen"], ADDRESS_TEST)
    check_message(checker, address)
    assert not [name for name, _ in checker.resolver.queries if "spamhaus" in name]


@pytest.mark.parametrize(
    ("preset", "entry", "code", "status"),
    [
        ("spamhaus-zen", "1.2.0.192", "127.255.255.254", "refused"),
        ("spamhaus-zen", "1.2.0.192", "198.51.100.1", "invalid_answer"),
        ("spamhaus-dbl", "example.net", "127.255.255.252", "refused"),
        ("dnswl", "1.2.0.192", "127.0.10.255", "refused"),
        ("surbl", "example.net", "127.0.0.1", "refused"),
        ("uribl", "example.net", "127.0.0.3", "refused"),
    ],
)
def test_refusal_is_no_listing(preset, entry, code, status):
    dns_list = PRESETS[preset]
    entries = {**ADDRESS_TEST, dns_list.test_domain: "127.0.0.2", entry: code}
    results = check_message(create_checker(dns_list, entries), link_domains=["example.net"])
    assert (results.listings, results.list_failures) == ((), (DnsListFailure(preset, status),))


@pytest.mark.parametrize(
    ("entries", "status"),
    [
        ({}, "self_test_failed"),
        ({**ADDRESS_TEST, "1.0.0.127": "127.0.0.2"}, "self_test_failed"),
        ({"2.0.0.127": "127.255.255.254"}, "refused"),
    ],
)
def test_list_that_fails_its_self_test_is_ignored_and_reported(entries, status):
    checker = create_checker(create_dns_list("bl.example"), {**entries, "1.2.0.192": "127.0.0.2"})
    results = check_message(checker)
    assert results.listings == ()
    assert results.list_failures == (DnsListFailure("bl.example", status),)
    assert asyncio.run(checker.run_list_self_tests()) == {"bl.example": status}


def test_link_domains_are_normalized_and_bounded():
    dns_list = create_dns_list("bl.example", subject="domain")
    checker = create_checker(dns_list, {"test": "127.0.0.2", "spam.example": "127.0.0.4"})
    domains = ["192.0.2.1", "a b", "SPAM.example", *(f"d{index}.example" for index in range(99))]
    results = check_message(checker, None, domains)
    assert results.listings == (DnsListing("bl.example", "block", ("127.0.0.4",), "spam.example"),)
    assert len(checker.resolver.queries) == 2 + MAX_LINK_DOMAINS


@pytest.mark.parametrize("preset_or_zone", ["spamhaus-zen", "abusix", "{key}.bl.example"])
def test_key_appears_only_in_queries(preset_or_zone):
    dns_list = create_dns_list(preset_or_zone, key="secret")
    checker = create_checker(dns_list, {**ADDRESS_TEST, "1.2.0.192": "127.0.0.2"})
    results = check_message(checker)
    assert dns_list.zone.startswith("secret.") and results.listings
    assert "secret" not in f"{results} {checker} {asyncio.run(checker.run_list_self_tests())}"


@pytest.mark.parametrize(
    ("preset_or_zone", "key"),
    [("abusix", None), ("unknown", None), ("spamcop", "secret"), ("abusix", "secret key")],
)
def test_invalid_list_is_a_value_error(preset_or_zone, key):
    with pytest.raises(ValueError, match="DNS list") as error:
        create_dns_list(preset_or_zone, key=key)
    assert "secret" not in str(error.value)
