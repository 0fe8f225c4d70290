import pytest

from nbmilter.mail.authentication import is_authenticated
from nbmilter.mail.parser import parse_message

AUTHSERV_ID = "mx.example.org"


def is_bank_authenticated(*values, authserv_id=AUTHSERV_ID):
    headers = "".join(f"Authentication-Results: {value}\n" for value in values)
    return is_authenticated(
        parse_message(f"{headers}From: a@bank.example\n\nhello".encode()),
        "Bank.example",
        authserv_id,
    )


@pytest.mark.parametrize(
    "value",
    [
        "mx.example.org; dmarc=pass (p=reject) header.from=bank.example",
        "MX.example.org 1;\n\tDKIM = Pass header.d = bank.example header.s=a",
        "mx.example.org (a; comment); spf=fail; dkim/1=pass header.i=@mail.bank.example",
        'mx.example.org; dkim=pass reason="good; very" header.d="bank.example"',
        "mx.example.org; spf=pass smtp.mailfrom=bounce-user=example.org@bank.example",
        '"mx.example.org"; spf=pass smtp.mailfrom=bank.example',
    ],
)
def test_aligned_pass_authenticates(value):
    assert is_bank_authenticated("other.example.org; none", f"{AUTHSERV_ID}; none", value)
    assert not is_bank_authenticated(value, authserv_id=None)


@pytest.mark.parametrize(
    "value",
    [
        "other.example.org; dmarc=pass header.from=bank.example",
        "mx.example.org.other.example; dmarc=pass header.from=bank.example",
        "(mx.example.org) other.example; dmarc=pass header.from=bank.example",
        "mx.example.org; dmarc=fail header.from=bank.example",
        "mx.example.org; dmarc=pass header.from=mail.bank.example",
        "mx.example.org; dkim=pass header.d=notbank.example",
        "mx.example.org; dkim=pass header.d=bank.example.other.example",
        "mx.example.org; dkim=pass header.d=example",
        "mx.example.org; dkim=pass header.d=other.example header.i=@bank.example",
        "mx.example.org; dkim=pass header.d=other.example; dkim=fail header.d=bank.example",
        "mx.example.org; spf=pass smtp.helo=bank.example",
        "mx.example.org; spf=none (a (b) \\); dkim=pass header.d=bank.example )",
        'mx.example.org; spf=none smtp.mailfrom="\\"; dkim=pass header.d=bank.example "@o.example',
        'mx.example.org; spf=pass smtp.mailfrom="a@bank.example "@other.example',
        'mx.example.org; spf=pass smtp.mailfrom="a@bank.example',
        "mx.example.org; spf=none smtp.helo= =?utf-8?q?=3B_dkim=3Dpass_header.d=3Dbank.example?=",
        "mx.example.org; arc=pass header.d=bank.example",
        "mx.example.org; dkim=pass",
        "",
    ],
)
def test_unaligned_failed_or_injected_result_does_not_authenticate(value):
    assert not is_bank_authenticated(value)


DMARC_PASS = "mx.example.org; dmarc=pass header.from=bank.example"


@pytest.mark.parametrize(
    "values",
    [
        [f"{DMARC_PASS}; x y z"],
        [f"{DMARC_PASS};"],
        [f"{DMARC_PASS} (unclosed"],
        [DMARC_PASS, "mx.example.org; x y z"],
        [DMARC_PASS, "mx.example.org; dmarc=none header.from=bank.example"],
        [DMARC_PASS, "mx.example.org; dmarc=fail header.from=bank.example"],
        ["mx.example.org; dkim=pass header.d=bank.example", "mx.example.org; dkim=none"],
        [
            "mx.example.org; dkim=pass header.d=bank.example",
            "mx.example.org; dmarc=fail header.from=bank.example",
        ],
        [DMARC_PASS, *["other.example; none"] * 20],
        [f"{DMARC_PASS}\nFrom: b@bank.example"],
    ],
)
def test_malformed_or_conflicting_headers_do_not_authenticate(values):
    assert not is_bank_authenticated(*values)
    assert not is_bank_authenticated(*reversed(values))


def test_headers_of_separate_verifiers_combine():
    assert is_bank_authenticated(
        DMARC_PASS,
        "mx.example.org; spf=none smtp.helo=mail.bank.example",
        "mx.example.org; spf=pass smtp.mailfrom=bank.example",
        "mx.example.org; dkim=fail header.d=bank.example",
    )
