from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from nbmilter.classifier.features import FIRST_WORD
from nbmilter.classifier.fitting import fit_model
from nbmilter.classifier.incremental import apply_corrections
from nbmilter.classifier.near_duplicates import has_near_duplicate
from nbmilter.classifier.options import FitOptions
from nbmilter.classifier.vocabulary import Vocabulary
from tests.classifier.synthetic import generate_examples, score_examples
from tests.classifier.test_corrections import build_copy, is_correct

pytestmark = pytest.mark.slow


@cache
def fit_imports():
    return fit_model(generate_examples(600, 400), FitOptions())


def correct_fit(result, corrections, superseded=(), options=None):
    options = options or FitOptions()
    return apply_corrections(result.model, result.statistics, corrections, superseded, options)


@pytest.mark.parametrize("is_spam", [True, False])
@pytest.mark.parametrize(("similar_imports", "vocabulary_size"), [(0, None), (4, None), (4, 5000)])
def test_correction_changes_only_near_duplicates(is_spam, similar_imports, vocabulary_size):
    options = FitOptions(vocabulary_size=vocabulary_size)
    imports = [build_copy(n, not is_spam, not is_spam) for n in range(similar_imports)]
    base = (
        fit_model([*generate_examples(600, 400), *imports], options) if imports else fit_imports()
    )
    correction = build_copy(4, not is_spam, is_spam, is_correction=True)
    next_copy = build_copy(5, not is_spam, is_spam)

    corrected = correct_fit(base, [correction], options=options)

    assert not is_correct(score_examples(base.model, [next_copy])[0], is_spam)
    assert is_correct(score_examples(corrected, [next_copy])[0], is_spam)
    unrelated = generate_examples(500, 500, start=5000)
    before, after = (np.array(score_examples(m, unrelated)) >= 5 for m in (base.model, corrected))
    assert (before != after).mean() <= (0.005 if vocabulary_size else 0.001)
    assert len(corrected.vocabulary.list_entries()[0]) == corrected.vocabulary_size
    assert corrected.vocabulary_size <= (vocabulary_size or 400_000)


def test_relabeling_gives_the_evidence_and_counts_of_a_full_fit():
    samples = generate_examples(600, 400)
    correction = replace(samples[-1], is_spam=False, is_correction=True)

    corrected = correct_fit(fit_imports(), [correction], [samples[-1]])

    expected = fit_model([*samples[:-1], correction], FitOptions()).model
    assert (corrected.ham_count, corrected.spam_count) == (601, 399)
    assert score_examples(corrected, [correction])[0] < 3
    assert np.array_equal(corrected.evidence.history.table, expected.evidence.history.table)
    assert has_near_duplicate(fit_imports().model.evidence.spam_sketches, correction.features)
    assert not has_near_duplicate(corrected.evidence.spam_sketches, correction.features)


def test_superseded_sample_is_removed_without_a_correction():
    assert correct_fit(fit_imports(), [], generate_examples(600, 400)[-1:]).spam_count == 399


def test_spam_correction_adds_history_and_sketch_but_no_check_result():
    check_result = np.array([FIRST_WORD - 1], np.uint32)
    copy = build_copy(4, False, True, is_correction=True)
    correction = replace(
        copy,
        features=np.union1d(check_result, copy.features),
        source=copy.source._replace(key=7),
    )

    corrected = correct_fit(fit_imports(), [correction])

    assert corrected.evidence.history.table[0].tolist()[0] == 7
    assert has_near_duplicate(corrected.evidence.spam_sketches, correction.features)
    assert corrected.vocabulary.get_weights(check_result).tolist() == [0]


@pytest.mark.parametrize("added_count", [0, 100, 5000], ids=["none", "in place", "rebuilt"])
def test_vocabulary_update_equals_dictionary_update(added_count):
    features = np.random.default_rng(0).choice(2**32 - 1, 1000 + added_count, replace=False) + 1
    features, weights = features.astype(np.uint32), np.arange(1, len(features) + 1, dtype="f")
    original = Vocabulary.build(features[:1000], weights[:1000])

    updated = original.update_entries(features[900:], -weights[900:], removed=features[:50])

    expected = [*[0] * 50, *weights[50:900], *-weights[900:]]
    assert updated.get_weights(features).tolist() == expected
    assert len(updated.list_entries()[0]) == len(features) - 50
    assert np.array_equal(original.get_weights(features[:1000]), weights[:1000])
