import pytest

from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.model import Model
from nbmilter.mail.check_results import (
    CheckResults,
    DkimResult,
    DmarcResult,
    DnsListing,
    SpfResult,
)
from nbmilter.mail.parser import parse_message

PLAIN = "From: a@shop.example\n\nHello"
HTML = 'From: a@shop.example\nContent-Type: text/html\n\n<a href="https://{}/">Sign in</a>'
LIST = "From: a@shop.example\nList-Id: <talk.lists.example>\nList-Post: <mailto:t@x>\n\nHello"
BOUNCE = "From: MAILER-DAEMON@mx.local\nContent-Type: message/report\n\nUnknown user"


def build_results(spf="none", spf_domain="shop.example", dmarc="none", policy=None, **fields):
    return CheckResults(
        DmarcResult(dmarc, "shop.example", policy), spf=spf and SpfResult(spf, spf_domain), **fields
    )


PASSED = build_results("pass")
FORWARDED = build_results("pass", "lists.example", "fail", "reject")


@pytest.mark.parametrize(
    ("content", "results", "expected_names", "expected_score"),
    [
        (PLAIN, None, "", 0),
        (PLAIN, PASSED, "", 0),
        (PLAIN, build_results(), "NO_AUTH", 0),
        (PLAIN, build_results("temperror"), "", 0),
        (PLAIN, build_results(dkim=(DkimResult("temperror", "shop.example"),)), "", 0),
        (PLAIN, build_results("pass", "bulk.example", "fail", "none"), "DMARC_FAIL UNALIGNED", 0),
        (PLAIN, FORWARDED, "DMARC_POLICY UNALIGNED", 6),
        (LIST, FORWARDED, "", 0),
        (
            PLAIN,
            build_results("fail", dmarc="fail", policy="reject"),
            "DMARC_POLICY NO_AUTH SPF_FAIL",
            7.9,
        ),
        ("From: root@host.localdomain\n\nCron output", build_results(None), "", 0),
        ("From: Bank <bank@bank>\n\nHello", build_results(), "NO_AUTH INVALID_FROM", 6),
        (BOUNCE, build_results(), "NO_AUTH", 0),
        (HTML.format("www.shop.example"), PASSED, "HTML_ONLY NO_TEXT", 0),
        (
            HTML.format("other.example"),
            build_results(),
            "NO_AUTH HTML_ONLY FOREIGN_LINKS NO_TEXT",
            6,
        ),
        (HTML.format("192.0.2.7"), PASSED, "HTML_ONLY FOREIGN_LINKS IP_LINK NO_TEXT", 5),
        (
            f"Reply-To: b@other.example\nX-Priority: 1\n{PLAIN}",
            PASSED,
            "HIGH_PRIORITY FOREIGN_REPLY_TO",
            0,
        ),
        (f"Subject: Your ассоunt pаy\n{PLAIN}", PASSED, "DISGUISED_LETTERS", 0),
        (f"Subject: Счёт за May\n{PLAIN}", PASSED, "", 0),
        (PLAIN, build_results("pass", listings=(DnsListing("zen", "block", ()),)), "DNS_LISTED", 0),
    ],
)
def test_checks_without_training(content, results, expected_names, expected_score):
    message = parse_message(content.encode())
    message.check_results = results

    names = [check.name for check in analyze_message(message).checks]

    assert " ".join(names) == expected_names
    assert Model.empty().score_message(message).score == expected_score
