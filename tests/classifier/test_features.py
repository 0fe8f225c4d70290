import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.features import extract_feature_names, extract_features
from nbmilter.classifier.tokens import normalize_text, tokenize
from nbmilter.mail.fingerprint import compute_fingerprint
from nbmilter.mail.parser import ParsedMessage, parse_message

INBOUND_MESSAGE = (
    b"From: Shop <news@shop.example>\nTo: user@example.org\nSubject: A long\n subject\n"
    b"Date: Mon, 1 Mar 2021 10:00:00 +0100\nMessage-ID: <1@shop.example>\n\n"
    + b"Hello,\nFrom today on we open late.\n>From the desk\n"
    * 200
)
ADDED_BY_DELIVERY = (
    b"Return-Path: <bounce@shop.example>\nDelivered-To: user@example.org\nX-Original-To: user\n"
    b"Received: from localhost by mx.example.org; Mon, 1 Mar 2021 10:00:02 +0100\n"
    b"Received: from shop.example by mx.example.org; Mon, 1 Mar 2021 10:00:01 +0100\n"
    b"Authentication-Results: mx.example.org; dkim=pass header.d=shop.example\n"
    b"Received-SPF: pass\nX-Virus-Scanned: yes\nX-Rspamd-Score: 9\nX-Some-New-Scanner: spam\n"
    b"X-Spam-Flag: YES\nX-Spam-Score: 9.0\nX-Nbmilter-Status: Yes\nX-Gmail-Labels: Spam\n"
)
ADDED_BY_MAILBOXES = (
    b"\nStatus: RO\nX-UID: 7\nX-Keywords: Junk\nX-Mozilla-Status: 0001\nContent-Length: 9\n"
    b"Bcc: other@example.org\n\n"
)


def extract_names(raw, verifier=None):
    return {
        (kind, text)
        for kind, text, _ in extract_feature_names(parse_message(raw), verifier).values()
    }


def build_html_message(body):
    return b"Content-Type: text/html\n\n" + body.encode()


@pytest.mark.parametrize(
    "saved",
    [
        ADDED_BY_DELIVERY + INBOUND_MESSAGE,
        INBOUND_MESSAGE.replace(b"\n\n", ADDED_BY_MAILBOXES, 1),
        INBOUND_MESSAGE.replace(b"\n", b"\r\n"),
        INBOUND_MESSAGE + b"\n\n\n",
        b"\xef\xbb\xbf" + INBOUND_MESSAGE,
        b"From news@shop.example Mon Mar  1 10:00:02 2021\n" + INBOUND_MESSAGE,
        INBOUND_MESSAGE.replace(b"\nFrom ", b"\n>From "),
        re.sub(rb"\n(>*From )", rb"\n>\1", INBOUND_MESSAGE),
    ],
    ids=["delivered", "mailbox", "crlf", "blank", "bom", "separator", "mboxo", "mboxrd"],
)
def test_stored_copy_has_same_features_and_fingerprint(saved):
    first, second = parse_message(INBOUND_MESSAGE), parse_message(saved)

    assert extract_features(second).tolist() == extract_features(first).tolist()
    assert compute_fingerprint(second) == compute_fingerprint(first)


@pytest.mark.parametrize(("old", "new"), [(b"late", b"early"), (b"<1@", b"<2@"), (b"long", b"new")])
def test_different_message_has_different_fingerprint(old, new):
    other = parse_message(INBOUND_MESSAGE.replace(old, new))

    assert compute_fingerprint(other) != compute_fingerprint(parse_message(INBOUND_MESSAGE))


def test_year_of_a_message_is_not_a_feature():
    later = INBOUND_MESSAGE.replace(b"Mon, 1 Mar 2021 10:00", b"Thu, 8 Jul 2027 23:41")

    assert extract_names(later) == extract_names(INBOUND_MESSAGE)


@pytest.mark.parametrize("disguised", ["FREE Straße", "𝐅𝐫𝐞𝐞 strasse", "ｆｒｅｅ STRAS\u00adSE"])
def test_case_styled_letters_and_invisible_characters_are_folded(disguised):
    assert extract_names(f"\n{disguised}".encode()) == extract_names(b"\nfr\xe2\x80\x8bee strasse")


def test_invisible_characters_do_not_split_a_word_in_a_header():
    assert ("subject", "free") in extract_names("Subject: fr\u200bee\n\n".encode())


@pytest.mark.parametrize("text", ["免费领取", "こんにちは", "안녕하세요", "ประชม"])
def test_scripts_without_spaces_give_character_pairs(text):
    assert ("pair", f"{text[1]} {text[2]}") in extract_names(f"\n{text}".encode())


@pytest.mark.parametrize(
    ("link_text", "is_disguised"),
    [
        ("https://www.bank.example/login", True),
        ("Go to bank.example.", True),
        ("ｂａｎｋ.example", True),
        ("www.other.example", False),
        ("Log in.", False),
    ],
)
def test_link_gives_its_host_and_whether_its_text_names_another(link_text, is_disguised):
    results = extract_names(
        build_html_message(f'<a href="https://bank.example@a.other.example/x">{link_text}</a>')
    )

    assert ("link host", "other") in results
    assert ("link host", "bank") not in results
    assert (("link text", "another host") in results) == is_disguised


@pytest.mark.parametrize(
    ("sender", "expected"),
    [
        ("Bank Support <help@bank.example>", "matches domain"),
        ("Bank Support <bank@free.example>", "matches mailbox"),
        ("Bank Support <x1@free.example>", "unrelated"),
        ('"help@bank.example" <x1@free.example>', "another domain"),
        ('"bank.co.uk" <x1@free.co.uk>', "another domain"),
        ('"𝐁𝐚𝐧𝐤 Support" <help@bank.example>', "matches domain"),
        ('"ann.lee" <ann.lee@free.example>', "matches mailbox"),
        ("x1@free.example", "absent"),
    ],
)
def test_sender_name_is_compared_to_domain(sender, expected):
    assert ("sender name", expected) in extract_names(f"From: {sender}\n\nhello".encode())


def test_mail_with_no_text_is_scored_on_its_attachment():
    results = extract_names(b'Content-Type: application/zip; name="Invoice.pdf.zip"\n\nPK')

    assert {("attachment", "invoice"), ("attachment", "zip")} <= results


def test_authentication_counts_only_from_the_trusted_verifier():
    raw = ADDED_BY_DELIVERY + INBOUND_MESSAGE

    trusted = extract_names(raw, "mx.example.org")
    assert {
        ("authentication", "dkim pass aligned"),
        ("authenticated sender", "shop.example"),
    } <= trusted
    assert extract_names(raw, "other.example.org") == extract_names(INBOUND_MESSAGE)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text(), st.text(), st.text())
def test_every_feature_has_a_name(subject, sender, text):
    mail = ParsedMessage(
        {"from": [sender]}, subject, text=text, sender_name=sender, sender_address=sender
    )

    assert sorted(extract_feature_names(mail)) == analyze_message(mail).features.tolist()


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.text("ab1 .!é"))
def test_token_hashes_are_position_independent(text):
    folded = b" %b " % normalize_text(text)
    expected = re.findall(rb"[a-z0-9\x80-\xff]+|\S", folded)

    hashes = tokenize(folded).hashes

    assert hashes.tolist() == [tokenize(b" %b " % token).hashes.item() for token in expected]
    assert len(np.unique(hashes)) == len(set(expected))
