"""The section numbers in test names and identifiers are those of the DMARC specification."""

import asyncio

import pytest

from nbmilter.checks.dmarc import discover_policy, evaluate_dmarc, parse_dmarc_record, walk_tree
from nbmilter.checks.header_block import get_author_domain, parse_header_block
from nbmilter.mail.check_results import DkimResult, SpfResult
from tests.support.dns import MemoryResolver

REJECT = "p=reject"
RUA = "rua=mailto:dmarc-feedback@example.com"
SIGNING_POLICIES = {"example.com": REJECT, "signing.example.com": "p=none"}


def create_resolver(policies, records=(), **options):
    texts = [(f"_dmarc.{name}", "TXT", f"v=DMARC1; {tags}") for name, tags in policies.items()]
    return MemoryResolver([*texts, *records], **options)


def evaluate_message(resolver, author, spf=None, dkim=None, outcome="pass"):
    """`spf` and `dkim` are the domains whose checks ended in `outcome`."""

    async def evaluate():
        dns = resolver.create_session()
        spf_result = SpfResult(outcome, spf) if spf else SpfResult("none")
        dkim_results = [DkimResult(outcome, dkim)] if dkim else []
        discovery = await discover_policy(dns, author)
        return await evaluate_dmarc(dns, discovery, spf_result, dkim_results)

    return asyncio.run(evaluate())


def get_queried_domains(resolver):
    return [name.removeprefix("_dmarc.") for name, _ in resolver.queries]


@pytest.mark.parametrize(
    ("method", "identifier", "author", "relaxed", "strict"),
    [
        pytest.param("spf", "example.com", "example.com", "pass", "pass", id="B.1.1-1"),
        pytest.param("spf", "child.example.com", "example.com", "pass", "fail", id="B.1.1-2"),
        pytest.param("spf", "example.net", "child.example.com", "fail", "fail", id="B.1.1-3"),
        pytest.param("dkim", "example.com", "example.com", "pass", "pass", id="B.1.2-1"),
        pytest.param("dkim", "example.com", "child.example.com", "pass", "fail", id="B.1.2-2"),
        pytest.param("dkim", "example.net", "child.example.com", "fail", "fail", id="B.1.2-3"),
        pytest.param("dkim", "foo.example.com", "news.example.com", "pass", "fail", id="sibling"),
        pytest.param("dkim", "com", "example.com", "fail", "fail", id="top-level"),
        pytest.param("spf", "notexample.com", "example.com", "fail", "fail", id="suffix"),
        pytest.param("spf", "evil.example.com", "example.com", "pass", "fail", id="11.8-1"),
    ],
)
def test_alignment(method, identifier, author, relaxed, strict):
    for tags, expected in ((REJECT, relaxed), (f"{REJECT}; a{method}=s", strict)):
        resolver = create_resolver({"example.com": tags})
        assert evaluate_message(resolver, author, **{method: identifier}).outcome == expected


@pytest.mark.parametrize(
    ("tags", "policy", "is_testing"),
    [
        pytest.param(f"p=none; {RUA}", "none", False, id="B.2.1"),
        pytest.param(f"p=none; {RUA}; ruf=mailto:a@example.com", "none", False, id="B.2.2"),
        pytest.param(f"p=none; {RUA}; ruf=mailto:a@example.net", "none", False, id="B.2.3"),
        pytest.param(f"{RUA}; ruf=mailto:a@example.net", "none", False, id="B.2.4"),
        pytest.param(f"p=quarantine; {RUA},mailto:a@example.net; t=y", "quarantine", 1, id="B.2.5"),
        pytest.param(f"p=reject; {RUA},mailto:a@example.net", "reject", False, id="B.2.5-final"),
        ("", None, False),
        ("p=reject; sp=invalid", None, False),
        (f"p=reject; np=invalid; {RUA}", "none", False),
        ("P = Reject ; pct=0; syntax error", "reject", False),
    ],
)
def test_published_policy(tags, policy, is_testing):
    result = evaluate_message(create_resolver({"test.example.com": tags}), "test.example.com")
    assert (result.policy, result.is_testing) == (policy, is_testing)
    assert result.outcome == ("fail" if policy else "none")


def test_b_3_1_both_identifiers_align():
    resolver = create_resolver({"example.com": f"p=reject; aspf=r; {RUA}"})
    result = evaluate_message(resolver, "example.com", "mail.example.com", "example.com")
    assert (result.outcome, result.is_spf_aligned, result.is_dkim_aligned) == ("pass", True, True)


def test_b_4_1_simple_tree_walk():
    resolver = create_resolver(SIGNING_POLICIES)
    result = evaluate_message(resolver, "example.com", "example.com", "signing.example.com")
    assert (result.is_spf_aligned, result.is_dkim_aligned) == (True, True)
    assert get_queried_domains(resolver) == ["example.com", "com", "signing.example.com"]


@pytest.mark.parametrize(
    "author",
    ["a.b.c.d.e.f.g.h.i.j.k.example.com", "a.b.c.d.e.f.g.h.i.j.mail.example.com"],
    ids=["B.4.2", "4.10"],
)
def test_deep_tree_walk_makes_eight_queries(author):
    resolver = create_resolver(SIGNING_POLICIES)
    result = evaluate_message(resolver, author, "example.com", "signing.example.com")
    assert (result.is_spf_aligned, result.is_dkim_aligned) == (True, True)
    assert result.policy_domain == "example.com"
    parents = [author.split(".", index)[-1] for index in range(6, 13)]
    assert parents[0].startswith("g.")
    assert get_queried_domains(resolver) == [author, *parents, "signing.example.com"]


def test_b_4_3_public_suffix_domain():
    resolver = create_resolver({"bank.example": "p=reject; psd=y", "giant.bank.example": "p=none"})
    result = evaluate_message(
        resolver, "giant.bank.example", "mail.giant.bank.example", "mail.mega.bank.example"
    )
    assert (result.outcome, result.is_spf_aligned, result.is_dkim_aligned) == ("pass", True, False)
    assert result.policy_domain == "giant.bank.example"
    assert "example" not in get_queried_domains(resolver)
    result = evaluate_message(resolver, "mega.bank.example", "giant.bank.example")
    assert (result.outcome, result.policy_domain) == ("fail", "bank.example")


@pytest.mark.parametrize(
    ("policies", "expected"),
    [
        ({"mail.example.com": REJECT, "example.com": REJECT}, "example.com"),
        ({"mail.example.com": "p=none; psd=n", "example.com": REJECT}, "mail.example.com"),
        ({"example.com": "p=none; psd=y"}, "mail.example.com"),
        ({"com": "p=none; psd=y"}, "example.com"),
        ({}, "a.mail.example.com"),
    ],
)
def test_4_10_2_organizational_domain(policies, expected):
    walk = asyncio.run(walk_tree(create_resolver(policies).create_session(), "a.mail.example.com"))
    assert walk.organizational_domain == expected


@pytest.mark.parametrize(("psd", "expected"), [("u", "pass"), ("n", "fail")])
def test_11_8_psd_tag_separates_organizations(psd, expected):
    resolver = create_resolver({"example.com": REJECT, "mail.example.com": f"p=none; psd={psd}"})
    assert evaluate_message(resolver, "evil.example.com", "mail.example.com").outcome == expected


@pytest.mark.parametrize(
    ("author", "expected"),
    [("example.com", "none"), ("www.example.com", "quarantine"), ("no.example.com", "reject")],
)
def test_subdomain_policies(author, expected):
    policies = {"example.com": "p=none; sp=quarantine; np=reject"}
    resolver = create_resolver(policies, [("www.example.com", "TXT", "exists")])
    assert evaluate_message(resolver, author).policy == expected


def test_duplicate_and_foreign_records_are_discarded():
    resolver = create_resolver({"example.com": REJECT}, [("_dmarc.example.com", "TXT", "v=DMARC1")])
    assert evaluate_message(resolver, "example.com").outcome == "none"
    assert not any(map(parse_dmarc_record, ["v=dmarc1; p=none", "v=DMARC10", "p=none; v=DMARC1"]))


def test_only_relevant_dns_failures_are_temperror():
    resolver = create_resolver({"example.com": REJECT}, failing_names=["_dmarc.example.org"])
    assert evaluate_message(resolver, "example.org").outcome == "temperror"
    for signer, expected in (("mail.example.com", "temperror"), ("example.org", "fail")):
        result = evaluate_message(resolver, "example.com", dkim=signer, outcome="temperror")
        assert result.outcome == expected


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("From: user@Example.COM", "example.com"),
        ('From: "a@example.net, \\"b\\"" (c@example.org (d))\r\n <a@example.com>', "example.com"),
        ('From: "a@example.net"@example.com', "example.com"),
        ("From: a@example.com, b@example.com", "example.com"),
        ("From: a@bücher.example", "xn--bcher-kva.example"),
        ("From: a@example.com, b@example.net", ""),
        ("From: a@example.com <b@example.net>", ""),
        ("From: <@example.net:a@example.com>", ""),
        ('From: a@example.com "<b@example.net>', ""),
        ("From: a@example.com\r\nfrom : a@example.com", ""),
        ("From: a@example.com\r\nSubject: x\rFrom: b@example.net", ""),
        ("From: undisclosed:;", ""),
        ("Subject: x\r\n\r\nFrom: a@example.com", ""),
    ],
)
def test_author_domain(header, expected):
    assert get_author_domain(parse_header_block(f"{header}\r\n\r\n".encode())) == expected
