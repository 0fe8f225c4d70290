import time

import pytest

from nbmilter.classifier.model import Model
from nbmilter.filtering.lookalike_domains import LookalikeIndex
from nbmilter.filtering.policy import decide_actions
from nbmilter.filtering.scanner import Scanner
from nbmilter.filtering.snapshot import load_snapshot
from nbmilter.mail.correspondence import OutgoingMessage
from nbmilter.storage import open_store
from tests.support.site_mail import make_envelope, make_message, run_command

USER = "ann@northwind.example"
LIST_HEADERS = "List-Id: <dev.lists.example>", "List-Post: <mailto:dev@lists.example>"
UNKNOWN_LIST_HEADERS = "List-Id: <dev.forger.example>", "List-Post: <mailto:dev@forger.example>"
FORGER_PASS = "Authentication-Results: mx; spf=pass smtp.mailfrom=forger.example"
SRS_SENDER = "SRS0=a=b=northwind.example=ann@{}.example"
RELAY_PASS = "Authentication-Results: mx; spf=pass smtp.mailfrom=lists.example"
LOGIN_RECEIVED = "Received: from pc (pc [203.0.113.9])\n\tby mx (Postfix) with ESMTPSA id 1"
INJECTED_RECEIVED = (
    "Received: from pc (pc [203.0.113.9])\n\tby mx (Postfix) with ESMTP id 1\n"
    '\tfor <"bob+ by mx (Postfix) with ESMTPSA "@northwind.example>'
)


@pytest.fixture
def list_checks(make_settings, tmp_path):
    values = {"domains": ["northwind.example"], "internal_networks": ["192.0.2.0/24"]}
    values |= {"state_dir": str(tmp_path), "trusted_verifier": "mx"}
    store = open_store(make_settings(**values))
    recipients = "sales@millbrook.example", "ann@alumni.example", "dev@lists.example"
    store.correspondents.record_messages(
        OutgoingMessage((USER,), (), recipients, "sent@pc", name, time.time())
        for name in ("Ann Okonkwo", "John Smith", "Customer Service")
    )
    snapshot = load_snapshot(store, make_settings(**values))
    store.close()

    def scan_content(content, settings_values=frozendict(), **options):
        settings, envelope = make_settings(**values, **settings_values), make_envelope(**options)
        result = Scanner(settings, Model.empty(), snapshot).scan(envelope, content)
        assert not decide_actions(result, envelope.recipients, settings).quarantines
        names = [check.name for check in result.checks if check.points == 5.0]
        assert not names or result.score >= 5.0
        return names

    return scan_content


@pytest.mark.parametrize(
    ("headers", "outcome", "options", "is_forged"),
    [
        ((), "fail", {}, True),
        ((), "none", {}, True),
        ((), "pass", {}, False),
        ((), "temperror", {}, False),
        ((), None, {}, False),
        ((), "fail", {"client": "192.0.2.25"}, False),
        ((LOGIN_RECEIVED,), "fail", {}, False),
        ((LOGIN_RECEIVED,), "fail", {"settings_values": {"milter": {}}}, True),
        ((RELAY_PASS,), None, {}, True),
        ((RELAY_PASS, *LIST_HEADERS), None, {}, False),
        (LIST_HEADERS, "fail", {}, True),
        ((FORGER_PASS, *UNKNOWN_LIST_HEADERS), None, {}, True),
        ((FORGER_PASS, *LIST_HEADERS), None, {}, True),
        (
            (RELAY_PASS, "To: dev@lists.example"),
            None,
            {"sender": SRS_SENDER.format("lists")},
            False,
        ),
        (
            (FORGER_PASS, "To: dev@lists.example"),
            None,
            {"sender": SRS_SENDER.format("forger")},
            True,
        ),
        (
            (FORGER_PASS, "To: a@forger.example"),
            None,
            {"sender": SRS_SENDER.format("forger")},
            True,
        ),
        ((INJECTED_RECEIVED,), "fail", {}, True),
        (("To: ann@alumni.example", "Message-ID: <sent@pc>"), "fail", {}, False),
        (("To: ann@alumni.example", "Message-ID: <other@pc>"), "fail", {}, True),
    ],
)
def test_own_domain_is_forged_only_from_outside(list_checks, headers, outcome, options, is_forged):
    content = make_message(*headers, author=USER, outcome=outcome)
    assert list_checks(content, **options) == ["OWN_DOMAIN_FORGED"] * is_forged


@pytest.mark.parametrize(
    ("author", "headers", "expected"),
    [
        ("a@n0rthwind.example", (), ["LOOKALIKE_DOMAIN"]),
        ("a@rnillbrook.example", (), ["LOOKALIKE_DOMAIN"]),
        ("a@millbrook.example", (), []),
        ("Ann Okonkwo <ceo4711@gmail.com>", (), ["LOCAL_NAME_FORGED"]),
        ('"Okonkwo, Ann" <a@other.example>', (), ["LOCAL_NAME_FORGED"]),
        (f"Ann Okonkwo <{USER}>", (), []),
        ("Ann Okonkwo <ann@alumni.example>", (), []),
        ("Ann Okonkwo via Docs <a@other.example>", (), []),
        ("Ann Okonkwo <notifications@tracker.example>", (), []),
        ("Ann Okonkwo <a@lists.example>", LIST_HEADERS, []),
        ("Ann Okonkwo <notifications@tracker.example>", UNKNOWN_LIST_HEADERS, []),
        ("Ann Okonkwo <a@forger.example>", UNKNOWN_LIST_HEADERS, ["LOCAL_NAME_FORGED"]),
        ("Ann Okonkwo <ceo4711@gmail.com>", LIST_HEADERS, ["LOCAL_NAME_FORGED"]),
        ("a@n0rthwind.example", LIST_HEADERS, ["LOOKALIKE_DOMAIN"]),
        ("John Smith <a@other.example>", (), []),
        ("Customer Service <a@other.example>", (), []),
    ],
)
def test_authenticated_imitation_is_flagged(list_checks, author, headers, expected):
    assert list_checks(make_message(*headers, author=author, outcome="pass")) == expected


def test_lookalike_index_needs_a_close_and_distinctive_name():
    index = LookalikeIndex(["mail.northwind.com", "acme.org", "ibm.com", "studio24.de"])
    imitations = "nortwind.com northwnid.net north-wind.com a.northwinds.com northwind-com.net"
    for host in [*imitations.split(), "acrne.org", "\u0430cme.org", "xn--cme-5cd.org"]:
        assert index.is_lookalike(host), host
    others = "northwind.co.uk forthwind.com acne.org came.org lbm.com studio25.de northland.com"
    for host in others.split():
        assert not index.is_lookalike(host), host


def test_score_command_uses_the_configured_domains(tmp_path):
    content = make_message(author="a@nortwind.example")
    assert run_command(tmp_path, ["score"], content, domains="northwind.example")[:4] == " 5.0"
