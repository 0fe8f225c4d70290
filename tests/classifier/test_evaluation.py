import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from nbmilter.classifier.evaluation import (
    compute_one_minus_auc,
    compute_required_ham_count,
    estimate_rate,
    find_threshold,
)
from nbmilter.classifier.options import FitOptions
from nbmilter.classifier.replay import replay_block, select_scored_blocks
from tests.classifier.synthetic import (
    build_example,
    build_message,
    generate_examples,
    generate_text,
)


def test_one_minus_auc_agrees_with_scikit_learn_ties_included():
    rng = np.random.default_rng(0)
    ham, spam = rng.normal(0, 2, 300).round(), rng.normal(4, 2, 200).round()

    expected = 1 - roc_auc_score([0] * 300 + [1] * 200, [*ham, *spam])
    assert compute_one_minus_auc(ham, spam).value == pytest.approx(expected)


def test_auc_interval_has_95_percent_coverage():
    rng = np.random.default_rng(1)
    truth = 0.07865  # For two unit normal curves, 2 apart.

    results = [
        compute_one_minus_auc(rng.normal(0, 1, 200), rng.normal(2, 1, 100)) for _ in range(400)
    ]

    assert 0.91 < np.mean([sample.low < truth < sample.high for sample in results]) < 0.99


def test_interval_for_zero_errors_is_not_empty():
    assert compute_one_minus_auc(np.zeros(100), np.ones(100)) == pytest.approx(
        (0, 0, 0.037), abs=1e-3
    )
    assert estimate_rate(10, 100) == pytest.approx((0.1, 0.0552, 0.1744), abs=1e-4)
    assert (
        estimate_rate(0, compute_required_ham_count(0.001)).high
        <= 0.001
        < estimate_rate(0, compute_required_ham_count(0.001) - 1).high
    )


@pytest.mark.parametrize(
    ("highest", "count", "max_false_positive_rate", "threshold"),
    [
        ([6.3, 4.1, 2.0] * 5, 5000, 0.001, 4.2),
        ([10.0] * 6, 5000, 0.001, None),
        ([2.0], 100, 0.001, 5.0),
        ([2.0], 100, 0.0001, 8.0),
        ([6.3], 100, 0.001, 6.4),
    ],
)
def test_find_threshold(highest, count, max_false_positive_rate, threshold):
    ham_scores = np.array(highest + [0.0] * (count - len(highest)))

    assert find_threshold(ham_scores, max_false_positive_rate) == threshold


def test_replay_scores_before_training():
    old = [
        sample
        for pair in zip(generate_examples(95, 0), generate_examples(0, 95), strict=True)
        for sample in pair
    ]
    new = [
        build_example(build_message(generate_text(n, False), 999), True) for n in range(5000, 5010)
    ]
    stream = old + new

    blocks = select_scored_blocks(stream)
    last = list(replay_block(stream, blocks[-1], FitOptions()))

    assert (blocks[0], blocks[-1]) == (range(50, 60), range(190, 200))
    assert [sample.example_index for sample in last] == list(range(190, 200))
    assert max(sample.score.score for sample in last) < 5
