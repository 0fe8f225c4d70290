"""`explain` and `vocabulary`."""

import re

import pytest

from nbmilter.storage import open_store
from nbmilter.storage.model_file import load_model
from tests.classifier.synthetic import HAM_WORDS, SPAM_WORDS, build_message, generate_text
from tests.support.mail import make_gtube
from tests.support.quarantine import SALES, quarantine_message
from tests.support.site import Site

SPAM = build_message(generate_text(900, True), subject="=?utf-8?q?=1B]0;title=07?=")


@pytest.fixture(scope="module")
def trained_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    for label in ("ham", "spam"):
        (site.directory / label).mkdir()
        for number in range(150):
            content = build_message(generate_text(number, label == "spam"), number)
            (site.directory / label / f"{number}.eml").write_bytes(content)
    site.run("train", "--ham", site.directory / "ham", "--spam", site.directory / "spam")
    (site.directory / "spam.eml").write_bytes(SPAM)
    return site


def test_explain_weights_sum_to_total(trained_site):
    output = trained_site.run("explain", "--top", 3, input=SPAM).stdout

    *weights, total = map(float, re.findall(r"(?m)^ +([+-]\d+\.\d{3})  ", output))
    assert len(weights) == 8
    assert sum(weights) == pytest.approx(total, abs=0.005)
    assert re.search(r"Verdict: +spam.*\nBecause: +it reaches the \w+ threshold", output)
    assert "\x1b" not in output and "\x07" not in output


def test_explain_json_has_all_contributions_and_matches_score(trained_site):
    (explained,) = trained_site.run_json("explain", trained_site.directory / "spam.eml")
    (scored,) = trained_site.run_json("score", trained_site.directory / "spam.eml")

    assert scored.items() <= explained.items()
    assert sum(contribution["weight"] for contribution in explained["clues"]) == pytest.approx(
        scored["log_odds"]
    )


def test_explain_names_rule_without_model(site):
    assert "the GTUBE test string" in site.run("explain", input=make_gtube()).stdout
    assert "not scored: needs 25" in site.run("explain", input=SPAM).stdout


def test_explain_uses_envelope_of_quarantined_message(site):
    site.configure(deny=["bounce@shop.example"])
    quarantine_id = quarantine_message(open_store(site.settings), to=[SALES])

    output = site.run("explain", quarantine_id).stdout

    assert "deny entry bounce@shop.example" in output and "Original:  score 9.0" in output
    assert "not in the quarantine" in site.run("explain", "1.ab", check=False).stderr


def test_vocabulary_lists_strongest_words_per_label(trained_site):
    words = [entry["text"] for entry in trained_site.run_json("vocabulary", "--top", 5)]

    assert len(words) == 10
    assert set(words[:5]) <= set(SPAM_WORDS) and set(words[5:]) <= set(HAM_WORDS)


def test_vocabulary_lookup_ignores_case(trained_site):
    entries = trained_site.run_json("vocabulary", SPAM_WORDS[0].upper(), HAM_WORDS[0], "neverseen")

    assert [entry["text"] for entry in entries] == [SPAM_WORDS[0], HAM_WORDS[0], "neverseen"]
    assert entries[0]["weight"] > 0 > entries[1]["weight"]
    assert entries[2]["weight"] is None


@pytest.mark.slow
def test_vocabulary_exports_all_entries_or_word_list(trained_site):
    rows = trained_site.run("vocabulary", "--export", "-").stdout.splitlines()
    words = trained_site.run("vocabulary", "--export", "-", "--word-list").stdout.splitlines()

    assert len(rows) == load_model(trained_site.settings.model_path).vocabulary_size
    assert words == [row.split("\t")[2] for row in rows if row.split("\t")[1] == "word"]


def test_vocabulary_requires_model(site):
    assert "nbmilter train" in site.run("vocabulary", check=False).stderr
