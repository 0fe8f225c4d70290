import math

import numpy as np
import pytest
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.naive_bayes import BernoulliNB

from nbmilter.classifier.features import extract_features, extract_word_features
from nbmilter.classifier.fitting import fit_model
from nbmilter.classifier.options import FitOptions
from nbmilter.classifier.training_set import Example
from nbmilter.mail.parser import ParsedMessage
from tests.classifier import synthetic


def fit_texts(ham, spam, **options):
    labeled = [(text, False) for text in ham] + [(text, True) for text in spam]
    examples = [
        Example(str(number), extract_features(ParsedMessage(text=text)), is_spam)
        for number, (text, is_spam) in enumerate(labeled)
    ]
    return fit_model(examples, FitOptions(kind="bernoulli", **options)).model


@pytest.mark.parametrize(("denominator", "d"), [(2, 2), ("vocabulary", 3)])
def test_bernoulli_log_odds_match_formula(denominator, d):
    ham = ["lunch today"] * 40 + ["cheap lunch"] * 10
    spam = ["cheap, cheap today!"] * 20 + ["cheap"] * 5
    model = fit_texts(ham, spam, laplace_denominator=denominator)

    # The message has "cheap" and "today", and lacks "lunch".
    as_spam = 25 / 75 * (26 / (25 + d)) * (21 / (25 + d)) * (1 - 1 / (25 + d))
    as_ham = 50 / 75 * (11 / (50 + d)) * (41 / (50 + d)) * (1 - 51 / (50 + d))
    assert model.vocabulary_size == 3
    assert model.score_message(ParsedMessage(text="Cheap pills today")).log_odds == pytest.approx(
        math.log(as_spam / as_ham), abs=1e-5
    )


@pytest.mark.parametrize("word_list", [None, (*synthetic.SPAM_WORDS[:200], "neverseen")])
def test_bernoulli_matches_scikit_learn(word_list):
    ham = [synthetic.generate_text(number, False) for number in range(90)]
    spam = [synthetic.generate_text(number, True) for number in range(60)]
    unseen = [synthetic.generate_text(number, number % 2 == 0) for number in range(100, 130)]
    words = CountVectorizer(binary=True, vocabulary=word_list and set(word_list))
    reference = BernoulliNB().fit(words.fit_transform(ham + spam), [0] * 90 + [1] * 60)
    expected = np.diff(reference.predict_joint_log_proba(words.transform(unseen)))[:, 0]

    model = fit_texts(ham, spam, word_list=word_list)

    assert model.vocabulary_size == len(words.vocabulary_)
    log_odds = [model.score_message(ParsedMessage(text=text)).log_odds for text in unseen]
    assert log_odds == pytest.approx(expected, abs=1e-4)


def test_bernoulli_vocabulary_has_most_frequent_words():
    model = fit_texts(["one two, three", "one, two"] * 15, ["one four,"] * 25, vocabulary_size=2)

    assert (
        model.vocabulary.list_entries()[0].tolist()
        == extract_word_features(["one", "two"]).tolist()
    )
