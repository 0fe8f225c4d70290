"""The message page in Chromium."""

import email.policy
from email.message import EmailMessage

from playwright.sync_api import expect

from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.mail.parser import parse_message
from nbmilter.storage import open_store
from tests.support.browser import sign_in
from tests.support.mail import make_spam


def open_message(site, page, content):
    sender, recipient = map(EnvelopeAddress.parse, ("<a@shop.example>", "<b@message.example>"))
    quarantine_id = open_store(site.settings).quarantine.add_message(
        content,
        parse_message(content),
        Envelope(sender, [recipient], Client("192.0.2.7")),
        listener="proxy",
        score=9.0,
        reason="",
        max_bytes=2**40,
    )
    sign_in(site, page)
    page.goto(f"/message?id={quarantine_id}")
    return quarantine_id


def test_text_is_shown_once_with_its_line_breaks(shared_site, page):
    mail = EmailMessage(email.policy.SMTP)
    mail.set_content("Dear customer,\n\nfirst line\nsecond line")
    mail.add_alternative("<p>Dear\ncustomer,</p><p>first line<br>second line</p>", subtype="html")
    open_message(shared_site, page, mail.as_bytes())
    assert page.locator(".mail-text").inner_text() == "Dear customer,\n\nfirst line\nsecond line"


def test_few_words_are_highlighted(shared_site, page):
    open_message(shared_site, page, make_spam(1_000_003))
    word_count = len(page.locator(".mail-text").inner_text().split())
    assert 0 < page.locator(".mail-text mark").count() <= word_count / 5


def test_checks_and_adjustments_equal_those_of_explain(shared_site, page):
    mail = EmailMessage(email.policy.SMTP)
    mail["From"], mail["X-Priority"] = "billing@unfamiliar.example", "1"
    mail.set_content("<a href='http://192.0.2.9/'>Your invoice</a>", subtype="html")
    mail.add_attachment(b"MZ", "application", "octet-stream", filename="invoice.pdf.exe")
    quarantine_id = open_message(shared_site, page, mail.as_bytes())
    (explanation,) = shared_site.run_json("explain", quarantine_id)
    for key, selector in (("checks", ".failed-checks"), ("adjustments", ".adjustments")):
        assert explanation[key]
        expected_names = [item["name"] for item in explanation[key]]
        expect(page.locator(f"{selector} code")).to_have_text(expected_names)
    expect(page.locator(".adjustments tr").last).to_contain_text(f"{explanation['score']:.1f}")
