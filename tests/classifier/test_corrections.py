from dataclasses import replace

import numpy as np
import pytest

from nbmilter.classifier.fitting import fit_model
from nbmilter.classifier.options import FitOptions
from tests.classifier.synthetic import (
    build_example,
    build_message,
    generate_examples,
    generate_text,
    score_examples,
)

pytestmark = pytest.mark.slow

GREETINGS = ["Dear customer", "Hello there", "Good morning", "Hi all", "Greetings", "Dear reader"]


def build_copy(number, looks_like_spam, is_spam, **flags):
    body = f"{GREETINGS[number % len(GREETINGS)]}, {generate_text(7000, looks_like_spam)}"
    route = f"Received: from relay{number}.example.net by mx.example.org\n"
    return build_example(build_message(body, 7000 + 61 * number, headers=route), is_spam, **flags)


def is_correct(score, is_spam):
    return score >= 5 if is_spam else score < 3


@pytest.mark.parametrize("is_spam", [True, False])
@pytest.mark.parametrize("similar_imports", [0, 4])
@pytest.mark.parametrize("vocabulary_size", [None, 5000])
def test_correction_changes_only_near_duplicates(is_spam, similar_imports, vocabulary_size):
    options = FitOptions(vocabulary_size=vocabulary_size)
    imports = [build_copy(n, not is_spam, not is_spam) for n in range(similar_imports)]
    samples = [*generate_examples(600, 400), *imports]
    correction = build_copy(4, not is_spam, is_spam, is_correction=True)
    next_copy, unrelated = (
        build_copy(5, not is_spam, is_spam),
        generate_examples(500, 500, start=5000),
    )

    before, after = (
        fit_model(samples, options).model,
        fit_model([*samples, correction], options).model,
    )

    assert not is_correct(score_examples(before, [next_copy])[0], is_spam)
    assert is_correct(score_examples(after, [next_copy])[0], is_spam)
    sides = [np.array(score_examples(model, unrelated)) >= 5 for model in (before, after)]
    # A small, full vocabulary also has to give up entries for it.
    assert (sides[0] != sides[1]).mean() <= (0.005 if vocabulary_size else 0.001)
    assert after.vocabulary_size <= (vocabulary_size or 400_000)


def test_confirming_imported_spam_does_not_lower_its_score():
    samples = generate_examples(300, 200, signal_fraction=0.2)
    before = fit_model(samples, FitOptions()).model
    ranked = sorted(samples[300:], key=lambda sample: score_examples(before, [sample]))
    confirmed = ranked[20:100:20]
    others = [sample for sample in samples if not any(sample is one for one in confirmed)]

    marked = [replace(sample, is_correction=True) for sample in confirmed]
    after = fit_model([*others, *marked], FitOptions()).model

    assert np.all(np.array(score_examples(after, confirmed)) >= score_examples(before, confirmed))


def test_training_on_noisy_corrections_only():
    mislabeled = [replace(sample, is_spam=True) for sample in generate_examples(8, 0, start=9000)]
    samples = [
        replace(sample, is_correction=True)
        for sample in (*generate_examples(600, 400), *mislabeled)
    ]

    model = fit_model(samples, FitOptions()).model

    assert (
        np.mean(np.array(score_examples(model, generate_examples(500, 0, start=5000))) >= 5)
        <= 0.004
    )
    assert (
        np.mean(np.array(score_examples(model, generate_examples(0, 500, start=5000))) >= 5) > 0.9
    )
