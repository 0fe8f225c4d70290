"""Seeded mail from two overlapping vocabularies. The labels follow from how it is made."""

import random
from functools import cache
from itertools import accumulate

from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.training_set import Example
from nbmilter.mail.fingerprint import compute_fingerprint
from nbmilter.mail.parser import parse_message

VERIFIER = "mx.example.net"

_letters = random.Random(0)
_WORDS = ["".join(_letters.choices("abdefgiklmnoprstu", k=3 + n % 6)) for n in range(3000)]
COMMON, HAM_WORDS, SPAM_WORDS = _WORDS[:1000], _WORDS[1000:2000], _WORDS[2000:]
_ZIPF = list(accumulate(1 / rank for rank in range(3, 1003)))


def generate_text(seed, is_spam, signal_fraction=0.45):
    rng = random.Random(f"{seed} {is_spam}")
    own, other = (SPAM_WORDS, HAM_WORDS) if is_spam else (HAM_WORDS, SPAM_WORDS)
    pools = rng.choices([own, other, COMMON], [signal_fraction, 0.05, 0.95 - signal_fraction], k=50)
    return " ".join(rng.choices(pool, cum_weights=_ZIPF)[0] for pool in pools)


def build_message(body, number=0, *, subject="news", headers="", charset="utf-8"):
    return (
        f"From: Desk <desk{number % 7}@example.net>\nTo: user{number % 5}@example.org\n"
        f"Message-ID: <{number}@host{number % 3}.example.net>\n"
        f"Date: Mon, 1 Mar 2021 {number // 60 % 24:02}:{number % 60:02}:00 +0000\n"
        f"Subject: {subject}\n{headers}Content-Type: text/plain; charset={charset}\n\n{body}\n"
    ).encode(charset)


def build_example(raw, is_spam, **flags):
    message = parse_message(raw)
    features, source, *_ = analyze_message(message, VERIFIER)
    return Example(compute_fingerprint(message), features, is_spam, source=source, **flags)


@cache
def generate_examples(ham, spam, start=0, signal_fraction=0.45):
    return tuple(
        build_example(
            build_message(generate_text(number, is_spam, signal_fraction), number), is_spam
        )
        for is_spam, count in ((False, ham), (True, spam))
        for number in range(start, start + count)
    )


def score_examples(model, selected):
    return [model.score_features(sample.features).score for sample in selected]
