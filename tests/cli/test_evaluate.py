"""`evaluate` and `tune`."""

import pytest
import yaml

from tests.classifier.synthetic import build_message, generate_text

MISLABELED_INDEX = 181


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """200 messages a minute apart, alternating ham and spam. One spam is labeled ham."""
    directory = tmp_path_factory.mktemp("corpus")
    lines = []
    for number in range(200):
        label = "spam" if number % 2 and number != MISLABELED_INDEX else "ham"
        body = generate_text(
            number, number % 2 == 1, signal_fraction=0.9 if number == MISLABELED_INDEX else 0.45
        )
        (directory / label).mkdir(exist_ok=True)
        (directory / label / f"{number}.eml").write_bytes(
            build_message(body, number, subject=f"n{number}\a")
        )
        lines.append(f"{label} {label}/{number}.eml\n")
    (directory / "index").write_text("".join(lines))
    return directory


@pytest.mark.slow
def test_evaluate_replays_corpus_and_lists_worst_error(site, corpus):
    output = site.run("evaluate", corpus, "--plot", site.directory / "errors.png").stdout

    assert "Scored 76 ham and 74 spam" in output and "1-AUC: " in output
    assert f"n{MISLABELED_INDEX}" in output.partition("The worst mistakes")[2].splitlines()[2]
    assert "\a" not in output
    assert (site.directory / "errors.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_evaluate_replays_samples_in_date_order(site, corpus):
    site.run("train", "--ham", corpus / "ham", "--spam", corpus / "spam")

    (from_samples,) = site.run_json("evaluate")
    (from_corpus,) = site.run_json("evaluate", corpus)

    assert from_samples["one_minus_auc"] == from_corpus["one_minus_auc"]
    assert from_samples["thresholds"] == from_corpus["thresholds"]
    default_row = next(row for row in from_corpus["thresholds"] if row["threshold"] == 5)
    assert default_row["ham_flagged"] == 1
    assert default_row["ham_rate"]["low"] < 1 / 76 < default_row["ham_rate"]["high"]


def test_evaluate_interleaves_old_ham_and_recent_spam(site):
    for label, numbers in (("ham", range(60)), ("spam", range(100, 160))):
        (site.directory / label).mkdir()
        for number in numbers:
            content = build_message(generate_text(number, label == "spam"), number)
            (site.directory / label / f"{number}.eml").write_bytes(content)

    label_options = "--ham", site.directory / "ham", "--spam", site.directory / "spam"
    (result,) = site.run_json("evaluate", *label_options)

    assert (result["ham"], result["spam"]) == (33, 33)
    assert "interleaved" in result["notes"][0]


@pytest.mark.slow
def test_evaluate_skips_duplicates_and_non_mail(site, corpus):
    label_options = "--ham", corpus / "ham", "--spam", corpus / "spam"
    (site.directory / "notes.pdf").write_bytes(b"%PDF-1.7")
    extra_options = "--ham", corpus / "ham", "--spam", site.directory / "notes.pdf"

    (clean,) = site.run_json("evaluate", *label_options)
    (result,) = site.run_json("evaluate", *label_options, *extra_options)

    assert result == clean | {"notes": ["Left out: 101 repeated messages, 1 non-mail file."]}


@pytest.mark.slow
def test_tune_prints_valid_settings_within_max_rate(site, corpus):
    output = site.run("tune", corpus, "--ham-loss", "5%").stdout

    site.configure(**yaml.safe_load(output))
    (result,) = site.run_json("evaluate", corpus)
    threshold = site.settings.thresholds.spam
    row = next(row for row in result["thresholds"] if row["threshold"] == threshold)
    assert threshold < 5 and row["ham_rate"]["value"] <= 0.05
    assert " 5% requires" not in output


@pytest.mark.slow
def test_tune_warns_of_insufficient_ham(site, corpus):
    (site.directory / "index").write_text(
        "".join(f"{label} {corpus / name}\n" for label, name in read_index_lines(corpus, 150))
    )

    output = site.run("tune", site.directory, "--ham-loss", "0.05%").stdout

    assert "an estimate: 0.05% requires 7,680 ham messages" in output
    assert yaml.safe_load(output)["thresholds"]["spam"] == 5.9


def read_index_lines(corpus, count):
    return [line.split() for line in (corpus / "index").read_text().splitlines()[:count]]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["evaluate"], "too little mail to evaluate: 0 ham and 0 spam"),
        (["evaluate", "no-such-directory"], "is missing"),
        (["evaluate", "--plot", "errors.doc"], "must end in"),
        (["tune", "--ham-loss", "0.05"], "such as 0.05%"),
        (["tune", "--ham-loss", "nan%"], "such as 0.05%"),
    ],
)
def test_invalid_arguments_produce_clear_error(site, arguments, expected_error):
    process = site.run(*arguments, check=False)

    assert process.returncode != 0 and expected_error in process.stderr
