import random
from dataclasses import replace

import numpy as np
import pytest

from nbmilter.classifier import counting
from nbmilter.classifier.features import FEATURE_DTYPE, extract_word_features
from nbmilter.classifier.fitting import fit_model
from nbmilter.classifier.model import Model, Score
from nbmilter.classifier.options import FitOptions
from nbmilter.classifier.training_set import Example, TrainingSet
from nbmilter.mail.parser import parse_message
from tests.classifier.synthetic import (
    SPAM_WORDS,
    build_example,
    build_message,
    generate_examples,
    generate_text,
    score_examples,
)

pytestmark = pytest.mark.slow

KINDS = ["weighted", "bernoulli"]


@pytest.mark.parametrize("kind", KINDS)
def test_model_is_independent_of_sample_order(kind):
    samples = [
        replace(sample, is_correction=number % 9 == 0, is_sent=number < 10)
        for number, sample in enumerate(generate_examples(80, 60))
    ]
    order = random.Random(1).sample(range(len(samples)), len(samples))
    options = FitOptions(kind=kind, vocabulary_size=1000)

    first, second = fit_model(samples, options), fit_model([samples[i] for i in order], options)

    assert first.model.to_bytes() == second.model.to_bytes()
    assert first.held_out_log_odds[order].tolist() == second.held_out_log_odds.tolist()
    assert first.held_out_scores[order].tolist() == second.held_out_scores.tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_model_classifies_unseen_mail(kind):
    model = fit_model(generate_examples(600, 400), FitOptions(kind=kind)).model

    assert max(score_examples(model, generate_examples(300, 0, start=5000))) < 8
    assert (
        np.mean(np.array(score_examples(model, generate_examples(0, 300, start=5000))) >= 5) > 0.9
    )
    assert model.quality.one_minus_auc < 0.001


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("ham", "spam"), [(0, 0), (1, 0), (0, 1), (30, 0), (0, 30), (30, 24)])
def test_model_with_too_few_samples_is_not_ready(kind, ham, spam):
    result = fit_model(generate_examples(ham, spam), FitOptions(kind=kind))
    model = Model.from_buffer(result.model.to_bytes())

    assert (model.is_ready, model.ham_count, model.spam_count) == (False, ham, spam)
    assert model.quality is None
    assert model.score_message(parse_message(build_message(generate_text(0, True)))) == Score(
        0.0, 0.0
    )
    assert result.held_out_scores.tolist() == [0.0] * (ham + spam)


@pytest.mark.parametrize("kind", KINDS)
def test_samples_without_features(kind):
    nothing = np.zeros(0, FEATURE_DTYPE)
    blank = [Example(str(n), nothing, n % 2 == 0, is_correction=n < 4) for n in range(60)]

    model = fit_model(blank, FitOptions(kind=kind)).model

    assert model.is_ready
    assert model.score_message(parse_message(b"")).score < 5
    assert (
        fit_model([*blank, *generate_examples(60, 60)], FitOptions(kind=kind)).model.vocabulary_size
        > 0
    )


def test_cross_validation_of_random_labels_is_chance():
    rng = random.Random(2)
    samples = [replace(sample, is_spam=rng.random() < 0.5) for sample in generate_examples(400, 0)]

    assert fit_model(samples, FitOptions()).model.quality.one_minus_auc == pytest.approx(
        0.5, abs=0.1
    )


def test_near_duplicates_share_a_fold():
    copies = [
        build_example(build_message(generate_text(1, True), number), True) for number in range(20)
    ]

    assert len(set(TrainingSet(copies).folds)) == 1
    among_others = TrainingSet([*copies, *generate_examples(50, 50)])
    assert set(among_others.folds[np.array(among_others.order) < 20]) == {
        TrainingSet(copies).folds[0]
    }


def test_vocabulary_size_limit():
    model = fit_model(generate_examples(300, 300), FitOptions(vocabulary_size=500)).model

    assert model.vocabulary_size == len(model.vocabulary.list_entries()[0]) == 500
    assert model.quality.one_minus_auc < 0.01


def test_word_list_is_the_whole_vocabulary():
    words = tuple(SPAM_WORDS[:30])

    model = fit_model(generate_examples(100, 100), FitOptions(word_list=words)).model

    assert model.vocabulary.list_entries()[0].tolist() == extract_word_features(words).tolist()


def test_model_is_independent_of_range_size(monkeypatch):
    options = FitOptions(vocabulary_size=2000)
    at_once = fit_model(generate_examples(60, 60), options).model.to_bytes()
    monkeypatch.setattr(counting, "FEATURES_PER_RANGE", 5000)

    assert fit_model(generate_examples(60, 60), options).model.to_bytes() == at_once


def test_sent_mail_does_not_bias_inbound_headers():
    outside = (
        "List-Unsubscribe: <https://lists.example.com/leave>\nList-Id: <news.example.com>\n"
        "Precedence: bulk\nReply-To: replies@example.com\nX-Mailer: Bulk Sender 4\n"
    )
    spam = [
        build_example(build_message(generate_text(n, True), n, headers=outside), True)
        for n in range(200)
    ]
    sent = [
        build_example(build_message(generate_text(n, False), n), False, is_sent=True)
        for n in range(200)
    ]
    received = [
        build_example(build_message(generate_text(n, False), n, headers=outside), False)
        for n in range(300, 400)
    ]

    model = fit_model(spam + sent, FitOptions()).model
    unmarked = fit_model(
        spam + [replace(sample, is_sent=False) for sample in sent], FitOptions()
    ).model

    assert np.median(score_examples(unmarked, received)) > 5
    assert max(score_examples(model, received)) < 5
    assert np.median(score_examples(model, received)) < 3


CHINESE_SPAM = ["免费领取", "现金红包", "代开发票", "优惠促销", "点击链接", "立即中奖", "低息贷款"]
CHINESE_HAM = ["项目进度", "明天开会", "请看附件", "季度报告", "讨论方案", "周末聚餐", "修改文档"]


def build_chinese_message(number, is_spam, charset):
    phrases = random.Random(number).choices(CHINESE_SPAM if is_spam else CHINESE_HAM, k=7)
    return build_message(
        "您好，" + "".join(phrases[1:]), number, subject=phrases[0], charset=charset
    )


@pytest.mark.parametrize("training_charset", ["gb2312", "gbk", "utf-8"])
def test_chinese_is_classified_in_every_charset(training_charset):
    samples = [
        build_example(build_chinese_message(n, n % 2 == 0, training_charset), n % 2 == 0)
        for n in range(200)
    ]
    model = fit_model(samples, FitOptions()).model

    for charset in ("gb2312", "gbk", "utf-8"):
        for number in range(1000, 1010):
            assert (
                model.score_message(
                    parse_message(build_chinese_message(number, True, charset))
                ).score
                >= 5
            )
            assert (
                model.score_message(
                    parse_message(build_chinese_message(number, False, charset))
                ).score
                < 3
            )
