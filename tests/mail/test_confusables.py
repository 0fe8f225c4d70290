"""Look-alike letters are folded in mixed-script words only."""

import pytest

from nbmilter.classifier.fields import extract_fields
from nbmilter.classifier.tokens import normalize_text
from nbmilter.mail.confusables import compute_skeleton
from nbmilter.mail.parser import parse_message


def get_mixing_features(subject, body):
    fields = extract_fields(parse_message(f"Subject: {subject}\n\n{body}".encode()))
    return [text for name, text in fields if name == "mixed scripts"]


@pytest.mark.parametrize(
    ("disguised", "expected"),
    [
        ("Fr\u0435\u0435 m\u043ene\u0443 now", "free money now"),
        ("\u0406NV\u039fI\u0421E", "invoice"),
        ("\u0440\u0430\u0443\u0440\u0430l", "paypal"),
        ("ban\u043a acc\u0585unt", "bank account"),
        ("\u13aapple", "apple"),
        ("pr\u2c9fmo", "promo"),
        ("\ua730\u0280\u1d07\u1d07 \u1d04\u1d00s\u029c", "free cash"),
        ("Большая " + "c" + "кидк" + "a", "большая скидка"),
    ],
)
def test_disguised_word_is_folded_and_is_a_feature(disguised, expected):
    assert normalize_text(disguised).decode() == expected
    assert get_mixing_features(disguised, "plain") == ["header"]
    assert get_mixing_features("plain", disguised) == ["text"]


@pytest.mark.parametrize(
    "text",
    [
        "Скоро осень, " + "\u0430 \u0441\u043e\u0440 " + "в Windows",
        "Καλημέρα από την Αθήνα",
        "SMS" + "ки",
        "5 \u03bcm, 10 k\u03a9, TNF\u03b1",
        "Tiếng Việt, Azərbaycan, réunion",
    ],
)
def test_real_text_is_unchanged(text):
    assert normalize_text(text).decode() == text.casefold()
    assert get_mixing_features(text, text) == []


def test_skeleton_is_equal_for_lookalikes_only():
    lookalikes = ["PayPal", "paypa1", "paypaI", "pàypal", "\u0440\u0430\u0443\u0440\u0430\u04cf"]
    assert set(map(compute_skeleton, lookalikes)) == {compute_skeleton("paypal")}
    assert compute_skeleton("rnicros0ft") == compute_skeleton("microsoft")
    assert compute_skeleton("paypay") != compute_skeleton("paypal")
