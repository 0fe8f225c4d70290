from itertools import chain, combinations, product

import pytest
from msgspec.structs import replace

from nbmilter.config.root import Settings
from nbmilter.enums import Classification
from nbmilter.filtering.directions import Direction
from nbmilter.filtering.headers import build_spam_headers
from nbmilter.filtering.policy import decide_actions, get_size_limit
from nbmilter.filtering.scan_result import RecipientVerdict, Rule, ScanResult
from nbmilter.mail.envelope import EnvelopeAddress
from nbmilter.mail.parser import parse_message

RECIPIENTS = {
    "strict.example": {"spam": 4, "quarantine": 6, "reject": 9},
    "open@strict.example": {"quarantine": None, "reject": None},
    "postmaster@site.example": {"spam": None, "quarantine": None},
}
DEFAULT, STRICT, OPEN = "a@site.example", "a@strict.example", "Open+tag@Strict.example"
POSTMASTER = "postmaster@site.example"


def make_scan_result(score, **fields):
    return ScanResult(parse_message(b""), score, Rule.BAYES, **fields)


def get_dispositions(settings, scan_result, addresses, directions=(), **options):
    """Return each address's classification, or `quarantined`, `rejected` or `unchanged`."""
    paths = [EnvelopeAddress.parse(f"<{address}>") for address in addresses]
    scan_result = replace(scan_result, directions=dict(zip(paths, directions, strict=False)))
    decision = decide_actions(scan_result, paths, settings, **options)
    dispositions = {}
    for disposition in (*decision.quarantines, *decision.rejections):
        dispositions |= dict.fromkeys(disposition.recipients, disposition.action)
    for delivery in decision.deliveries:
        assert dispositions.keys().isdisjoint(delivery.recipients)
        assert (("X-Spam-Flag", "YES") in delivery.headers) == (delivery.action == "flagged")
        is_unchanged = not delivery.headers and not delivery.strip_headers
        outcome = "unchanged" if is_unchanged else delivery.classification
        dispositions |= dict.fromkeys(delivery.recipients, outcome)
    return [dispositions[path] for path in paths]


@pytest.mark.parametrize(
    ("score", "addresses", "expected"),
    [
        (2.9, [DEFAULT], ["ham"]),
        (3.0, [DEFAULT], ["unsure"]),
        (5.0, [DEFAULT], ["spam"]),
        (8.0, [DEFAULT], ["quarantined"]),
        (4.0, [STRICT], ["spam"]),
        (4.0, [STRICT, DEFAULT], ["spam", "unsure"]),
        (4.0, [DEFAULT, STRICT], ["unsure", "spam"]),
        (6.0, [STRICT, DEFAULT], ["quarantined", "spam"]),
        (9.0, [STRICT], ["rejected"]),
        (9.0, [STRICT, DEFAULT], ["quarantined", "quarantined"]),
        (9.0, [STRICT, OPEN], ["quarantined", "spam"]),
        (10.0, [OPEN, POSTMASTER], ["spam", "unsure"]),
    ],
)
def test_each_recipient_gets_own_disposition(make_settings, score, addresses, expected):
    settings = make_settings(recipients=RECIPIENTS)
    assert get_dispositions(settings, make_scan_result(score), addresses) == expected


def test_headers_are_independent_of_other_recipients(make_settings):
    settings = make_settings(recipients=RECIPIENTS)
    paths = [
        EnvelopeAddress.parse(f"<{a}>")
        for a in (DEFAULT, STRICT, OPEN, POSTMASTER, "b@site.example")
    ]

    def get_headers(scan_result, recipients):
        deliveries = decide_actions(scan_result, recipients, settings).deliveries
        assert len({delivery.headers for delivery in deliveries}) == len(deliveries)
        return {path: delivery.headers for delivery in deliveries for path in delivery.recipients}

    for score, size in product(range(11), range(2, 6)):
        scan_result = make_scan_result(float(score))
        for recipients in combinations(paths, size):
            alone = [get_headers(scan_result, [path]).items() for path in recipients]
            assert get_headers(scan_result, recipients) == dict(chain(*alone))


@pytest.mark.parametrize(
    ("addresses", "directions", "expected"),
    [
        ([STRICT], [Direction.OUTGOING], ["unchanged"]),
        ([DEFAULT, STRICT], [Direction.OUTGOING], ["unchanged", "quarantined"]),
        ([DEFAULT, OPEN], [Direction.OUTGOING], ["unchanged", "spam"]),
        ([STRICT], [Direction.UNKNOWN], ["spam"]),
        ([DEFAULT, STRICT], [Direction.UNKNOWN], ["spam", "quarantined"]),
    ],
)
def test_outgoing_mail_is_never_quarantined_or_rejected(
    make_settings, addresses, directions, expected
):
    settings, scan_result = make_settings(recipients=RECIPIENTS), make_scan_result(10.0)
    assert get_dispositions(settings, scan_result, addresses, directions) == expected


def test_restrictions_downgrade_reject_and_quarantine(make_settings):
    settings, scan_result = make_settings(recipients=RECIPIENTS), make_scan_result(10.0)
    assert get_dispositions(settings, scan_result, [STRICT], may_reject=False) == ["quarantined"]
    assert (
        get_dispositions(settings, scan_result, [STRICT, DEFAULT], is_quarantine_full=True)
        == ["spam"] * 2
    )
    restricted = make_scan_result(10.0, quarantine_restriction="too few samples")
    assert get_dispositions(settings, restricted, [STRICT]) == ["spam"]


def test_shadow_mode_delivers_one_copy_with_the_most_severe_label(make_settings):
    settings = make_settings(recipients=RECIPIENTS, mode="shadow")
    paths = [EnvelopeAddress.parse(f"<{address}>") for address in (POSTMASTER, STRICT)]
    (delivery,) = decide_actions(make_scan_result(10.0), paths, settings).deliveries
    assert (delivery.recipients, delivery.classification, delivery.action) == (
        paths,
        "spam",
        "delivered",
    )


def test_headers_use_spamassassin_format():
    score, status, level, flag = build_spam_headers(7.5, Rule.BAYES, Classification.SPAM, 5)
    assert level == ("X-Spam-Level", "*******")
    assert (score, flag) == (("X-Spam-Score", "7.5"), ("X-Spam-Flag", "YES"))
    assert status[1].startswith("Yes, score=7.5 required=5.0 tests=BAYES autolearn=no version=")


@pytest.mark.parametrize(
    ("mode", "may_refuse", "expected"),
    [("filter", True, 2**21), ("filter", False, None), ("shadow", True, None)],
)
def test_size_limit_applies_only_where_mail_may_be_refused(
    make_settings, mode, may_refuse, expected
):
    settings = make_settings(mode=mode, limits={"message_size": "2MB"})
    assert get_size_limit(settings, may_refuse=may_refuse) == expected


def test_recipient_verdicts_replace_the_message_verdict():
    recipients = [EnvelopeAddress.parse(f"<{name}@site.example>") for name in "abc"]
    verdicts = {
        recipients[0]: RecipientVerdict(0.0, Rule.ALLOWED, "allow entry"),
        recipients[1]: RecipientVerdict(10.0, Rule.DENIED, "deny entry"),
    }
    scan_result = make_scan_result(8.5, recipient_verdicts=verdicts)
    decision = decide_actions(scan_result, recipients, Settings())
    (delivery,) = decision.deliveries
    assert delivery.recipients == recipients[:1]
    assert "score=0.0 required=5.0 tests=ALLOWED " in dict(delivery.headers)["X-Spam-Status"]
    assert [(item.recipients, item.reason) for item in decision.quarantines] == [
        (recipients[1:2], "deny entry"),
        (recipients[2:], "reached the quarantine threshold"),
    ]
