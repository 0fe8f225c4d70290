"""CPU time grows linearly with the input's size, in every parser that a message reaches.

The assertions compare the thread's CPU time at two sizes, so neither the machine's speed nor its
load decides them.
"""

import base64
import random
import time
from contextlib import suppress

import pytest

from nbmilter.classifier.analysis import analyze_message
from nbmilter.errors import UserError
from nbmilter.mail.fingerprint import compute_fingerprint
from nbmilter.mail.header_rewriting import rewrite_headers
from nbmilter.mail.parser import parse_message
from nbmilter.mail.preview import extract_preview
from nbmilter.mail.truncation import rebuild_message
from nbmilter.mailboxes.detection import extract_forwarded_messages, get_non_mail_reason
from nbmilter.mailboxes.reader import RawMessage, extract_messages
from nbmilter.storage.search.terms import normalize_words
from nbmilter.web.console.highlighting import highlight_text

pytestmark = pytest.mark.slow

SIZE_RATIO = 16
MAX_TIME_RATIO = 4 * SIZE_RATIO  # Quadratic growth gives 256.
MIN_BASELINE_SECONDS = 0.001  # Fixed costs and the choice of code path dominate below this.
ATTEMPT_COUNT = 3

MULTIPART = b"Content-Type: multipart/mixed; boundary=b\n\n"
HTML = b"Content-Type: text/html\n\n"
BASE64 = b"Content-Transfer-Encoding: base64\n\n"
MBOX_LINE = b"From a 1:11 2024\n"


def scan_message(raw):
    message = parse_message(raw)
    analyze_message(message, "mx.example")
    compute_fingerprint(message)
    return message


def scan_large_message(raw):
    scan_message(rebuild_message(raw))


def display_message(raw):
    message = scan_message(raw)
    normalize_words(message.subject)
    highlight_text(extract_preview(raw), [])


def extract_forwarded(raw):
    with suppress(UserError):
        extract_forwarded_messages(RawMessage("forward", raw), 1 << 30)


def split_mailbox(raw):
    for message in extract_messages("mailbox", raw):
        get_non_mail_reason(message)


def add_score_header(raw):
    b"".join(rewrite_headers(raw, [("X-Spam-Score", "1.0")]))


def measure_cpu_seconds(parse, raw):
    start = time.thread_time()
    parse(raw)
    return time.thread_time() - start


def assert_linear_growth(parse, build_input, size):
    small_input, large_input = build_input(size // SIZE_RATIO), build_input(size)
    for _ in range(ATTEMPT_COUNT):
        baseline = max(measure_cpu_seconds(parse, small_input), MIN_BASELINE_SECONDS)
        ratio = measure_cpu_seconds(parse, large_input) / baseline
        if ratio <= MAX_TIME_RATIO:
            return
    pytest.fail(
        f"{parse.__name__} took {ratio:.0f} times as long for {SIZE_RATIO} times the input: "
        f"{large_input[:120]!r} ... {large_input[-60:]!r}"
    )


def repeat_units(size, *units):
    return b"".join(unit * (size // len(units) // len(unit)) for unit in units)


def build_unclosed_words(size):
    return repeat_units(size, b" =?", b"?=a")


def build_costly_message(size):
    return b"X-Any:%b\n\nbody" % build_unclosed_words(size)


def encode_costly_message(size):
    return BASE64 + base64.encodebytes(build_costly_message(size))


def build_nested_multiparts(size):
    level = b"Content-Type: multipart/mixed; boundary=%04d\n\n--%04d\n"
    return b"".join(level % (depth, depth) for depth in range(size // len(level)))


ENCODED_WORD_CASES = {
    "header": build_costly_message,
    "from": lambda size: b"From:%b\n\n" % build_unclosed_words(size),
    "no spaces": lambda size: b"Subject:%b\n\n" % repeat_units(size, b",=?", b"?=a"),
    "carriage returns": lambda size: b"Subject:%b\n\n" % repeat_units(size, b"\r=?", b"?=a"),
    "part header": lambda size: MULTIPART + b"--b\n" + build_costly_message(size),
    "file names": lambda size: (
        MULTIPART
        + b"--b\nContent-Type: text/plain; name=%b\n\nx\n" % build_unclosed_words(size // 6) * 6
    ),
    "encoded message": lambda size: b"Content-Type: message/rfc822\n" + encode_costly_message(size),
    "encoded media type": lambda size: (
        b"Content-Type: =?utf-8?q?=6Dessage/rfc822?=\n" + encode_costly_message(size)
    ),
    "encoded digest part": lambda size: (
        MULTIPART.replace(b"mixed", b"digest") + b"--b\n" + encode_costly_message(size)
    ),
}


@pytest.mark.parametrize("parse", [scan_message, scan_large_message, extract_forwarded])
@pytest.mark.parametrize("name", ENCODED_WORD_CASES)
def test_encoded_words_take_linear_time(name, parse):
    assert_linear_growth(parse, ENCODED_WORD_CASES[name], 8_000)


def build_long_boundary(size):
    dashes = b"-" * (size // 3)
    return MULTIPART.replace(b"=b", b"=" + dashes) + b"x" + dashes * 2


@pytest.mark.parametrize("parse", [scan_message, extract_forwarded])
@pytest.mark.parametrize(
    ("build_input", "size"), [(build_long_boundary, 48_000), (build_nested_multiparts, 250_000)]
)
def test_boundaries_take_linear_time(build_input, size, parse):
    assert_linear_growth(parse, build_input, size)


def test_style_rules_take_linear_time():
    def build_input(size):
        rules = [
            b"%b{display:%b}"
            % (b",".join(b".%x" % (index * 40 + offset) for offset in range(40)), value)
            for index, value in enumerate([b"none", b"block"] * (size // 2_400))
        ]
        styles = repeat_units(size * 3 // 4, b"<style>display:</style>")
        return HTML + b"<style>%b</style>%b" % (b"".join(rules), styles)

    assert_linear_growth(scan_message, build_input, 240_000)


def test_mbox_without_blank_lines_takes_linear_time():
    assert_linear_growth(split_mailbox, lambda size: repeat_units(size, b"From \nA:\n"), 64_000)


def test_mbox_content_lengths_with_one_target_take_linear_time():
    def build_input(size):
        template = MBOX_LINE + b"Content-Length: %08d\n\n"
        message_bytes = len(template % 0)
        remaining_counts = reversed(range(size // 8 // message_bytes))
        messages = b"".join(template % (count * message_bytes) for count in remaining_counts)
        return messages + MBOX_LINE + b"A:" + b"a" * size

    assert_linear_growth(split_mailbox, build_input, 800_000)


DECODING_CASES = {
    "parameters": (b"Content-Type: text/plain; ", b'((a\\"; charset*1*=%41 '),
    "word run": (b"Subject: ", b"=?cp932*a?b?gg?= =?gbk?q?=B7?= "),
    "undeclared parts": (MULTIPART, b"--b\n\n\xe9\n"),
    "undeclared text": (b"\n\xe9", b"a"),
    "meta tags": (HTML + b"\xe9", b"<meta charset "),
    "redirector": (HTML + b"<a href=", b"https://www.google.com/url?&;q="),
    "forms": (HTML, b"<form action <input><img src="),
    "mixed scripts": (b"\n", "a\u0430".encode()),
    "link text": (HTML + b"<a href=//a.test>", "\u4e00a.".encode()),
}


@pytest.mark.parametrize("parse", [scan_message, scan_large_message])
@pytest.mark.parametrize("name", DECODING_CASES)
def test_charsets_and_links_take_linear_time(name, parse):
    prefix, unit = DECODING_CASES[name]
    assert_linear_growth(parse, lambda size: prefix + repeat_units(size, unit) + b"\n\n", 32_000)


HEADER_TOKENS = [
    *b'=? ?= =?utf-8?q?a?= a " ( ) < > @ , ; : \\ . = name*0*= %41 dkim=pass \xff'.split(),
    *(b" ", b" =?", b"\n ", b"\r", "\u0301".encode(), "\u0316".encode(), "\ufdfa".encode()),
]
HTML_TOKENS = [
    *b"< > </a> href = \" ' a & &# 1 ; : <!-- - <style> </style> color: display:none".split(),
    *(b" ", b"<a href=//a>", b"<p hidden>", b" hidden", b"style=", b"class=", b".a", b"{"),
]
LINE_TOKENS = [
    *(b"\n", b"\r", b"-", b" ", b"=", b"a", b"+", b">", b":", b"\nFrom ", b" 1:11", b"A: b\n"),
    *(b"\n--b\n", b"X-Spam-A:\n", b"Content-Length: 9\n", b"Content-Type: message/rfc822\n\n"),
]
MESSAGE_PARSERS = [display_message, scan_large_message, extract_forwarded]
# For each grammar: the prefixes of an input, the tokens that are repeated, and the parsers.
GRAMMARS = {
    "headers": (
        [b"Subject: ", b"From: ", b"Content-Type: a/b; ", b"Authentication-Results: mx.example;"],
        HEADER_TOKENS,
        MESSAGE_PARSERS,
    ),
    "html": (
        [HTML, HTML + b"<a ", HTML + b'<p style="font:0;', HTML + b"<style>"],
        HTML_TOKENS,
        [display_message, scan_large_message],
    ),
    "mime": (
        [b"", MULTIPART, BASE64, b"Content-Transfer-Encoding: quoted-printable\n\n"],
        LINE_TOKENS,
        MESSAGE_PARSERS,
    ),
    "mbox": ([MBOX_LINE, b"From other\n"], LINE_TOKENS, [split_mailbox]),
    "rewriting": ([b"", b"X-Spam-A:\n"], LINE_TOKENS, [add_score_header]),
}


@pytest.mark.parametrize("name", GRAMMARS)
def test_random_repetitions_take_linear_time(name):
    prefixes, tokens, parsers = GRAMMARS[name]
    generator = random.Random(name)
    for _ in range(80):
        prefix = generator.choice(prefixes)
        units = [b"".join(generator.choices(tokens, k=generator.randint(1, 3))) for _ in range(2)]

        def build_input(size, prefix=prefix, units=units):
            return prefix + repeat_units(size, *units) + b">\n\nbody\n"

        assert_linear_growth(generator.choice(parsers), build_input, 32_000)
