import json

import pytest

from nbmilter.classifier.model import Model
from nbmilter.filtering.policy import decide_actions
from nbmilter.filtering.scanner import Scanner
from tests.support.site_mail import make_envelope, make_message, run_command

VIRUS_RULE = {"name": "virus", "header": "X-Virus-Status", "pattern": "^infected"}
VIRUS_MAIL = make_message("X-Virus-Status: Clean", "X-Virus-Status: Infected (Eicar)")


@pytest.fixture
def scan(make_settings):
    def scan_content(content, *rules, **values):
        settings = make_settings(rules=rules, trusted_verifier="mx", **values)
        envelope = make_envelope()
        result = Scanner(settings, Model.empty()).scan(envelope, content)
        assert round(sum(each.points for each in result.adjustments), 1) == result.score
        return result, decide_actions(result, envelope.recipients, settings)

    return scan_content


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ({"header": "subject", "pattern": "grüße$"}, True),
        ({"header": "Subject", "pattern": "^grüße"}, False),
        ({"header": "X-Mailer"}, False),
        ({"sender": ["other.example", "shop.example"]}, True),
        ({"sender": "hop.example"}, False),
        ({"sender": "bounces@relay.example"}, True),
        ({"link_domain": "bücher.example"}, True),
        ({"link_domain": "bank.example"}, False),
        ({"attachment": "*.exe"}, True),
        ({"attachment": "*.pdf"}, False),
        ({"check": "dkim=pass"}, True),
        ({"check": "spf=fail"}, False),
        ({"check": "dkim=pass", "attachment": "*.pdf"}, False),
    ],
)
def test_condition_matches(scan, condition, expected):
    content = make_message(
        "Subject: =?utf-8?q?Viele_Gr=C3=BC=C3=9Fe?=",
        "Content-Type: multipart/mixed; boundary=b",
        body="--b\n\nhttps://bank.example@www.xn--bcher-kva.example/\n--b\n"
        "Content-Type: application/octet-stream; name=Plan.pdf.EXE\n\nMZ\n--b--",
        outcome="pass",
    )
    result, _ = scan(content, {"name": "MATCH", "score": 1.5} | condition)
    assert ("MATCH" in result.tests) is expected


def test_points_add_up_and_quarantine_without_training(scan):
    rules = VIRUS_RULE | {"score": 9}, {"name": "SHOP", "sender": "shop.example", "score": 2.5}
    result, decision = scan(VIRUS_MAIL, *rules)
    assert (result.score, result.tests) == (10.0, ("RULE", "VIRUS", "SHOP", "SCORE_LIMIT"))
    assert decision.quarantines


@pytest.mark.parametrize("action", ["deliver", "flag", "quarantine", "reject"])
def test_action_does_not_depend_on_thresholds(scan, action):
    thresholds = dict.fromkeys(("spam", "quarantine"))
    _, decision = scan(VIRUS_MAIL, VIRUS_RULE | {"action": action}, thresholds=thresholds)
    (disposition,) = (*decision.deliveries, *decision.quarantines, *decision.rejections)
    assert (disposition.action.name.lower(), disposition.reason) == (action, "rule VIRUS")


def test_quarantine_outranks_allow_entries_and_deliver_rules(scan):
    rules = VIRUS_RULE | {"name": "A", "action": "deliver"}, VIRUS_RULE | {"action": "quarantine"}
    assert scan(VIRUS_MAIL, *rules, allow=["203.0.113.0/24"])[1].quarantines
    assert not scan(VIRUS_MAIL, *rules, mode="shadow")[1].quarantines


@pytest.mark.parametrize("effect", [{"score": -2}, {"action": "deliver"}])
@pytest.mark.parametrize(
    ("outcome", "unauthenticated", "expected"),
    [("pass", False, True), ("fail", False, False), (None, False, False), ("fail", True, True)],
)
def test_sender_rule_that_lowers_the_score_needs_authentication(
    scan, effect, outcome, unauthenticated, expected
):
    rule = {"name": "SHOP", "sender": "shop.example", "unauthenticated": unauthenticated} | effect
    assert ("SHOP" in scan(make_message(outcome=outcome), rule)[0].tests) is expected


def test_nested_quantifier_does_not_backtrack(scan):
    rule = {"name": "NESTED", "header": "Subject", "pattern": "^(a+)+$", "score": 1}
    assert "NESTED" not in scan(make_message(f"Subject: {'a' * 900}!"), rule)[0].tests


def test_explain_shows_rules_and_site_checks(tmp_path):
    output = run_command(
        tmp_path,
        ["explain", "--json"],
        make_message(author="ann@northwind.example", outcome="fail"),
        domains=["northwind.example"],
        rules=[{"name": "FORGERY", "check": "OWN_DOMAIN_FORGED", "score": 0.5}],
    )
    explanation = json.loads(output)
    assert "OWN_DOMAIN_FORGED" in [check["name"] for check in explanation["checks"]]
    points = {each["name"]: each["points"] for each in explanation["adjustments"]}
    assert (points, explanation["score"]) == ({"CHECKS": 7.9, "FORGERY": 0.5}, 8.4)
