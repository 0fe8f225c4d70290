from dataclasses import replace

import numpy as np
import pytest

from nbmilter.classifier.fitting import fit_model
from nbmilter.classifier.model import Calibration
from nbmilter.classifier.options import FitOptions
from nbmilter.mail.parser import parse_message
from tests.classifier.synthetic import (
    build_example,
    build_message,
    generate_examples,
    generate_text,
    score_examples,
)

pytestmark = pytest.mark.slow

HARD = 0.17


def fit_spam_threshold(samples):
    return fit_model(samples, FitOptions()).model.metadata.calibration.log_odds[2]


@pytest.mark.parametrize(
    ("log_odds", "score"),
    [
        (-99, 0.0),
        (-5, 1.5),
        (0, 3.0),
        (4.999, 4.9),
        (5, 5.0),
        (9.9999, 7.9),
        (15, 10.0),
        (99, 10.0),
    ],
)
def test_scores_are_truncated(log_odds, score):
    assert Calibration((-10.0, 0.0, 5.0, 10.0, 15.0)).compute_score(log_odds) == score


@pytest.mark.parametrize(
    ("ham", "spam", "max_flagged"), [(1500, 700, 10), (25, 25, 45), (25, 700, 45), (1500, 25, 10)]
)
def test_false_positive_rate_is_near_target(ham, spam, max_flagged):
    model = fit_model(generate_examples(ham, spam, signal_fraction=HARD), FitOptions()).model

    unseen = np.array(
        score_examples(model, generate_examples(3000, 0, start=5000, signal_fraction=HARD))
    )

    assert (unseen >= 5).sum() <= max_flagged
    assert (unseen >= 8).sum() <= 1


def test_threshold_is_stable_across_refits():
    samples = generate_examples(1500, 700, signal_fraction=HARD)

    points = [fit_spam_threshold(samples[excluded_count:]) for excluded_count in range(4)]

    assert np.abs(np.diff(points)).max() < 0.1


def test_duplicate_ham_counts_once():
    few = generate_examples(30, 200, signal_fraction=HARD)
    copies = [
        build_example(build_message(generate_text(0, False, HARD), number), False)
        for number in range(100, 900)
    ]

    model = fit_model([*few, *copies], FitOptions()).model

    unseen = np.array(
        score_examples(model, generate_examples(3000, 0, start=5000, signal_fraction=HARD))
    )
    assert (unseen >= 5).mean() <= 0.015
    assert unseen.max() < 8


def test_mislabeled_spam_does_not_raise_threshold():
    mislabeled = [replace(sample, is_spam=False) for sample in generate_examples(0, 12, start=9000)]

    model = fit_model([*generate_examples(1200, 400), *mislabeled], FitOptions()).model

    assert (
        np.mean(np.array(score_examples(model, generate_examples(0, 300, start=5000))) >= 5) > 0.85
    )


@pytest.mark.parametrize(
    "raw",
    [
        b"From: MAILER-DAEMON\nSubject: Undelivered Mail\n\n550 5.1.1 Mailbox unknown.\n",
        "Subject: Встреча\n\nДобрый день! Переносим встречу на четверг.\n".encode(),
        "Subject: ประชุม\n\nพรุ่งนี้ประชุมตอนเช้า\n".encode(),
        b"",
    ],
)
def test_unknown_features_score_near_unsure(raw):
    model = fit_model(generate_examples(600, 400), FitOptions()).model

    assert 2 <= model.score_message(parse_message(raw)).score < 5
