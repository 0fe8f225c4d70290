import asyncio
import os
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from nbmilter.checks.names import parse_address
from nbmilter.checks.spf import SpfCheck
from tests.support.dns import MemoryResolver

DEFAULT_DIRECTORY = Path(__file__).parents[3] / "shared" / "conformance"
SUITE_PATH = Path(os.getenv("NBMILTER_CONFORMANCE_DIR", DEFAULT_DIRECTORY), "rfc7208-tests.yml")


def load_suite_cases():
    if not SUITE_PATH.exists():
        reason = "needs rfc7208-tests.yml in NBMILTER_CONFORMANCE_DIR"
        return [pytest.param(None, None, marks=pytest.mark.skip(reason=reason))]
    return [
        pytest.param(case, scenario["zonedata"], id=name)
        for scenario in yaml.safe_load_all(SUITE_PATH.read_bytes())
        for name, case in scenario["tests"].items()
    ]


def create_suite_resolver(zone_data):
    """In the suite, a record of type SPF stands for TXT too, unless the name has TXT entries."""
    records = []
    for name, entries in zone_data.items():
        pairs = [pair for entry in entries if entry != "TIMEOUT" for pair in entry.items()]
        has_txt = any(record_type == "TXT" for record_type, _ in pairs)
        for record_type, value in pairs:
            if value != "NONE":
                value = value[1] if record_type == "MX" else "".join(value)
                is_txt = record_type == "SPF" and not has_txt
                records.append((name, "TXT" if is_txt else record_type, value))
    failing_names = [name for name, entries in zone_data.items() if "TIMEOUT" in entries]
    return MemoryResolver(records, failing_names=failing_names)


@pytest.mark.parametrize(("case", "zone_data"), load_suite_cases())
def test_rfc7208_suite(case, zone_data):
    dns = create_suite_resolver(zone_data).create_session()
    check = SpfCheck(dns, parse_address(case["host"]), case["helo"], case["mailfrom"])
    expected = case["result"] if isinstance(case["result"], list) else [case["result"]]
    assert asyncio.run(check.evaluate()).outcome in expected
    if "explanation" in case:
        assert (asyncio.run(check.fetch_explanation()) or "DEFAULT") == case["explanation"]


def evaluate_terms(terms, address="192.0.2.1", mail_from="user@example.com"):
    resolver = MemoryResolver(
        [
            ("example.com", "TXT", f"v=spf1 {terms}"),
            ("example.com", "MX", "mail.example.com"),
            ("mail.example.com", "A", "192.0.2.1"),
            ("mail.example.com", "AAAA", "2001:db8::1"),
            ("1.2.0.192.in-addr.arpa", "PTR", "mail.example.com"),
            ("user.users.example.com", "A", "127.0.0.2"),
            ("other.example", "TXT", "v=spf1 ip4:192.0.2.0/24 -all"),
        ],
        failing_names=["down.example"],
    )
    check = SpfCheck(resolver.create_session(), parse_address(address), "example.com", mail_from)
    return asyncio.run(check.evaluate())


@pytest.mark.parametrize(
    ("terms", "address", "expected"),
    [
        ("ip4:192.0.2.0/25 -all", "192.0.2.127", "pass"),
        ("ip4:192.0.2.0/25 -all", "192.0.2.128", "fail"),
        ("ip4:192.0.2.1 -all", "::ffff:192.0.2.1", "pass"),
        ("ip4:0.0.0.0/0 ~all", "::1", "softfail"),
        ("mx//64 -all", "2001:db8::2", "pass"),
        ("a:mail.example.com", "192.0.2.2", "neutral"),
        ("ptr -all", "192.0.2.1", "pass"),
        ("exists:%{l}.users.%{d} -all", "192.0.2.9", "pass"),
        ("include:other.example -all", "192.0.2.9", "pass"),
        ("redirect=other.example", "198.51.100.1", "fail"),
        ("include:down.example -all", "192.0.2.1", "temperror"),
        ("include:example.com", "192.0.2.1", "permerror"),
        pytest.param("+all " * 2000, "192.0.2.1", "permerror", id="oversized"),
        ("+all unknown", "192.0.2.1", "permerror"),
        ("a:a.example a:b.example a:c.example +all", "192.0.2.1", "permerror"),
    ],
)
def test_mechanisms(terms, address, expected):
    assert evaluate_terms(terms, address).outcome == expected


def test_null_sender_uses_helo():
    result = evaluate_terms("mx -all", mail_from="")
    assert (result.outcome, result.domain, result.identity) == ("pass", "example.com", "helo")


FRAGMENTS = [" a", " mx", " exists:", " ip6:", " exp=", "%{L2r-}", "%{p}", ".com", *"%{}:/.0é\0\n"]


@given(st.lists(st.sampled_from(FRAGMENTS)), st.text())
def test_arbitrary_record_and_sender_give_a_definite_outcome(fragments, local_part):
    result = evaluate_terms("".join(fragments), mail_from=f"{local_part}@example.com")
    assert result.outcome in ("pass", "neutral", "permerror")
