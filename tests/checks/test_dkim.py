import asyncio
import base64
import hashlib
import mmap
import random
import re
from collections import Counter

import dkim
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from hypothesis import given, settings
from hypothesis import strategies as st

from nbmilter.checks.canonicalization import BodyHasher
from nbmilter.checks.dkim import MAX_SIGNATURES, DkimCheck
from nbmilter.checks.dkim_syntax import parse_key
from nbmilter.checks.header_block import parse_header_block
from tests.support.dns import DkimSigner, MemoryResolver

RSA_SIGNER = DkimSigner("example.com", key_bits=1024)
ED25519_SIGNER = DkimSigner("example.com", "ed", "ed25519")
RECORDS = [RSA_SIGNER.record, ED25519_SIGNER.record]
CANONICALIZATIONS = ["simple/simple", "simple/relaxed", "relaxed/simple", "relaxed/relaxed"]
HEADER = (
    b"From: Sender <user@example.com>\r\nTo: a@example.org,\r\n\t b@example.org\r\n"
    b"Subject:  Two  spaces \r\nCc: c@example.org\r\nCc: d@example.org\r\n\r\n"
)
MESSAGE = HEADER + b"First line \r\n\r\n\tSecond \t line \xe9\r\n\r\n"


def verify_message(content, resolver=None):
    async def verify():
        dns = (resolver or MemoryResolver(RECORDS)).create_session()
        return await DkimCheck(dns, parse_header_block(content)).verify(content)

    return asyncio.run(verify())


def get_outcomes(content, resolver=None):
    return [result.outcome for result in verify_message(content, resolver)]


def verify_with_dkimpy(content):
    keys = {f"{name}.".encode(): value.encode() for name, _, value in RECORDS}
    return dkim.verify(content, dnsfunc=lambda name, timeout: keys.get(name))


def alter_message(message, generator):
    """Apply one edit that some canonicalizations tolerate, or none does."""
    pattern, replacement = generator.choice(
        [
            (rb"\Z", b""),
            (rb"\Z", b"\r\n\r\n"),
            (rb"\Z", b" \t\r\n"),
            (rb"\Z", b"footer\r\n"),
            (rb" ", b" \t "),
            (rb" ", b"\r\n "),
            (rb"(?<=[!-~])\r\n", b" \r\n"),
            (rb"(?<=[a-z])[a-y](?=[a-z]* )", b"z"),
            (rb"(?m)^Subject:", b"SUBJECT:"),
            (rb"(?m)^Subject:", b"X-Added: 1\r\nSubject:"),
            (rb"(?m)^Subject:", b"Subject: other\r\nSubject:"),
            (rb"(?m)^To:", b"X-To:"),
        ]
    )
    match = generator.choice(list(re.finditer(pattern, message)) or [re.search(rb"\Z", message)])
    return message[: match.start()] + replacement + message[match.end() :]


def compare_with_dkimpy(message, seed):
    """Sign and alter `message`. Return whether it passes here, and whether it does in dkimpy."""
    generator = random.Random(seed)
    signer = generator.choice([RSA_SIGNER, ED25519_SIGNER])
    signed = signer.sign(message, generator.choice(CANONICALIZATIONS))
    altered = signed[: -len(message)] + alter_message(message, generator)
    return get_outcomes(altered)[0] == "pass", verify_with_dkimpy(altered)


def test_agrees_with_dkimpy_on_altered_mail():
    counts = Counter(compare_with_dkimpy(MESSAGE, seed) for seed in range(300))
    assert counts.keys() == {(True, True), (False, False)}


@pytest.mark.parametrize("canonicalization", CANONICALIZATIONS)
@pytest.mark.parametrize("signer", [RSA_SIGNER, ED25519_SIGNER], ids=["rsa", "ed25519"])
@pytest.mark.parametrize("message", [MESSAGE, HEADER], ids=["text", "empty"])
def test_signature_passes_with_either_line_ending(signer, canonicalization, message):
    signed = signer.sign(message, canonicalization)
    assert get_outcomes(signed) == get_outcomes(signed.replace(b"\r\n", b"\n")) == ["pass"]


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from([b" ", b"\t", b"\r", b"\n", b"\r\n", b"x"])).map(b"".join),
    st.integers(1, 6),
    st.booleans(),
)
def test_body_hash_is_independent_of_chunk_size(body, chunk_size, is_relaxed):
    lines = re.split(rb"\r?\n", body)
    if is_relaxed:
        lines = [re.sub(rb"[ \t]+", b" ", line).rstrip(b" ") for line in lines]
    while lines and not lines[-1]:
        lines.pop()
    expected = b"".join(line + b"\r\n" for line in lines) or (b"" if is_relaxed else b"\r\n")
    hasher = BodyHasher(is_relaxed)
    for offset in range(0, len(body), chunk_size):
        hasher.update(body[offset : offset + chunk_size])
    assert hasher.finalize() == (hashlib.sha256(expected).digest(), len(expected))


def test_long_whitespace_runs_verify_from_mmap(tmp_path):
    """Quadratic time in a run of this length would exceed the test timeout."""
    signed = RSA_SIGNER.sign(HEADER + b"a b\r\n")
    signed = signed.replace(b"a b\r\n", b"a" + b" \t" * 3_000_000 + b"b" + b" \r\n" * 500_000)
    path = tmp_path / "message"
    path.write_bytes(signed.replace(b"Two ", b"Two" + b" " * 900_000))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        assert get_outcomes(content) == ["pass"]


def test_body_length_passes_only_if_it_covers_the_body():
    signed = RSA_SIGNER.sign(MESSAGE, length=True)
    assert get_outcomes(signed) == get_outcomes(signed + b"\r\n") == ["pass"]
    assert get_outcomes(signed + b"appended\r\n") == ["policy"]


def test_signatures_are_independent_and_bounded():
    signed = ED25519_SIGNER.sign(DkimSigner("example.net").sign(RSA_SIGNER.sign(MESSAGE)))
    assert get_outcomes(signed) == ["pass", "permerror", "pass"]
    field = RSA_SIGNER.sign(MESSAGE).removesuffix(MESSAGE)
    assert get_outcomes(field * 100 + MESSAGE) == ["pass"] * MAX_SIGNATURES


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (b"v=1;", b"v=2;", "unsupported version"),
        (b"v=1;", b"", "required tag missing"),
        (b"v=1;", b"v=1; d=example.net;", "invalid or duplicate tag"),
        (b"v=1;", b"v=1; x=1000;", "signature expired"),
        (b"v=1;", b"v=1; l=-1;", "tag l is not a number"),
        (b"v=1;", b"v=1; z=" + b"a" * 20_000 + b";", "signature exceeds 16384 bytes"),
        (b"rsa-sha256", b"rsa-sha1", "unsupported algorithm"),
        (b"rsa-sha256", b"ed25519-sha256", "key type does not match the algorithm"),
        (b"i=@example.com", b"i=@notexample.com", "identity is outside the signing domain"),
        (b"from", b"sender", "From is not signed"),
        (b"bh=", b"bh=*", "invalid base64"),
    ],
    ids=lambda value: value[:24],
)
def test_invalid_signature_is_permerror(old, new, reason):
    (result,) = verify_message(RSA_SIGNER.sign(MESSAGE).replace(old, new))
    assert (result.outcome, result.reason) == ("permerror", reason)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("p={}", "pass"),
        ("v=DKIM1; h=sha1:sha256; s=email; unknown=1; p={};", "pass"),
        ("v=DKIM1; p=", "permerror"),
        ("v=DKIM1; p=AAAA", "permerror"),
        ("v=DKIM2; p={}", "permerror"),
        ("h=sha1; p={}", "permerror"),
        ("s=other; p={}", "permerror"),
        ("t=s; p={}", "permerror"),
    ],
)
def test_key_record_tags(template, expected):
    record = (RSA_SIGNER.key_name, "TXT", template.format(RSA_SIGNER.public_key))
    signed = RSA_SIGNER.sign(MESSAGE, identity=b"@sub.example.com")
    assert get_outcomes(signed, MemoryResolver([record])) == [expected]


@pytest.mark.parametrize("key_format", ["PKCS1", "SubjectPublicKeyInfo"])
@pytest.mark.parametrize("key_bits", [512, 1023, 1024, 4096, 16384])
def test_rsa_key_size_limits(key_format, key_bits):
    key = rsa.RSAPublicNumbers(65537, 2**key_bits - 1).public_key()
    data = key.public_bytes(
        serialization.Encoding.DER, getattr(serialization.PublicFormat, key_format)
    )
    is_refused = isinstance(parse_key(f"p={base64.b64encode(data).decode()}"), str)
    assert is_refused == (key_bits not in (1024, 4096))


def test_failed_key_query_is_temperror():
    resolver = MemoryResolver(failing_names=[RSA_SIGNER.key_name])
    assert get_outcomes(RSA_SIGNER.sign(MESSAGE), resolver) == ["temperror"]


def test_corrupted_signature_field_raises_nothing():
    signed = RSA_SIGNER.sign(MESSAGE, "simple/simple")
    generator = random.Random(1)
    outcomes = set()
    for _ in range(500):
        index = generator.randrange(signed.index(b"bh="))
        outcomes.update(get_outcomes(signed[:index] + generator.randbytes(2) + signed[index + 1 :]))
    assert outcomes == {"fail", "permerror"}
