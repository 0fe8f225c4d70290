import mmap
import subprocess
import sys

import numpy as np
import pytest

from nbmilter.classifier import model as model_module
from nbmilter.classifier.explanation import explain_log_odds
from nbmilter.classifier.fitting import fit_model
from nbmilter.classifier.model import Model, ModelFormatError
from nbmilter.classifier.options import FitOptions
from nbmilter.classifier.vocabulary import Vocabulary
from nbmilter.mail.parser import parse_message
from tests.classifier.synthetic import SPAM_WORDS, build_message, generate_examples, generate_text


@pytest.fixture(scope="module", params=["weighted", "bernoulli"])
def model(request):
    return fit_model(
        generate_examples(100, 100), FitOptions(kind=request.param, verifier="mx.example.org")
    ).model


def test_from_buffer_does_not_copy(model, tmp_path):
    (tmp_path / "model").write_bytes(model.to_bytes())
    mail = parse_message(build_message(generate_text(900, True)))
    with (tmp_path / "model").open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    loaded = Model.from_buffer(mapped)

    assert loaded.score_message(mail) == model.score_message(mail)
    assert loaded.metadata == model.metadata
    assert np.shares_memory(loaded.vocabulary.table, np.frombuffer(mapped, np.uint8))


@pytest.mark.parametrize(
    ("damage", "error_pattern"),
    [
        (lambda good: b"", "not an nbmilter model"),
        (lambda good: b"x" + good[1:], "not an nbmilter model"),
        (lambda good: good[:-8], "damaged"),
        (lambda good: good[:-1] + bytes([good[-1] ^ 1]), "damaged"),
        (lambda good: good[:16] + b"\xff" + good[17:], "damaged"),
    ],
)
def test_damaged_file_is_refused(model, damage, error_pattern):
    with pytest.raises(ModelFormatError, match=error_pattern):
        Model.from_buffer(damage(model.to_bytes()))


@pytest.mark.parametrize("version", ["format", "feature"])
def test_file_of_another_version_is_refused(version, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_module, f"{version.upper()}_VERSION", 999)
        written = Model.empty().to_bytes()

    with pytest.raises(ModelFormatError, match=f"{version} version 999"):
        Model.from_buffer(written)


@pytest.mark.parametrize("size", [0, 1, 2, 100, 26_000])
def test_vocabulary_lookup(size):
    features = np.random.default_rng(size).choice(2**32 - 1, size + 500, replace=False) + 1
    known, unknown = np.split(features.astype(np.uint32), [size])

    vocabulary = Vocabulary.build(known, np.arange(1.0, size + 1))

    assert vocabulary.get_weights(known).tolist() == list(range(1, size + 1))
    assert not vocabulary.get_weights(unknown).any()


def test_contributions_sum_to_log_odds(model):
    mail = parse_message(build_message(f"{generate_text(900, True)} 你好 {SPAM_WORDS[0].upper()}"))

    explanation = explain_log_odds(model, mail)

    weights = [contribution.weight for contribution in explanation.contributions]
    assert explanation.log_odds == model.score_message(mail).log_odds
    assert explanation.bias + sum(weights) == pytest.approx(explanation.log_odds, abs=1e-9)
    assert weights == sorted(weights, key=abs, reverse=True)
    assert ("word", SPAM_WORDS[0]) in [
        (c.kind, c.text) for c in explanation.contributions if c.weight > 0
    ]


def test_empty_model_explains_nothing():
    explanation = explain_log_odds(Model.empty(), parse_message(build_message("hello")))

    assert (explanation.contributions, explanation.log_odds) == ([], 0.0)


def test_options_load_without_numpy():
    program = "import sys, nbmilter.classifier.options; print('numpy' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
