"""`score`, which scores in batches and in parallel."""

import json
import mailbox

import pytest

from nbmilter.filtering.scanner import Scanner
from nbmilter.storage.model_file import load_model
from tests.support.mail import make_gtube, make_ham, make_spam
from tests.support.site import Site

pytestmark = pytest.mark.slow

MESSAGES = [(make_spam if number % 3 else make_ham)(5000 + number) for number in range(430)]


def score_in_subprocess(site, *paths):
    """`score` forks, and changes the garbage collector's settings."""
    output = site.run_subprocess("score", "--json", *paths).stdout
    return [json.loads(line) for line in output.splitlines()]


@pytest.fixture(scope="module")
def trained_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("site"))
    site.train(60, 60)
    return site


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mail")
    for number, message in enumerate(MESSAGES):
        (directory / f"{number:03}.eml").write_bytes(message)
    return sorted(directory.iterdir())


@pytest.fixture(scope="module")
def expected_log_odds(trained_site):
    settings = trained_site.settings
    scanner = Scanner(settings, load_model(settings.model_path))
    return [scanner.scan(None, message).log_odds for message in MESSAGES]


def test_score_directory_matches_scanner_in_order(trained_site, files, expected_log_odds):
    rows = score_in_subprocess(trained_site, files[0].parent)

    assert [row["name"] for row in rows] == list(map(str, files))
    assert [row["log_odds"] for row in rows] == expected_log_odds
    assert {row["verdict"] for row in rows} >= {"ham", "spam"}


def test_score_preserves_order_of_directory_among_many_files(
    trained_site, files, expected_log_odds
):
    rows = score_in_subprocess(trained_site, *files * 3, files[0].parent, *files * 2)

    assert [row["log_odds"] for row in rows] == expected_log_odds * 6


def test_score_reads_mbox_and_stdin(trained_site, expected_log_odds, tmp_path):
    mbox = mailbox.mbox(tmp_path / "inbox")
    for message in MESSAGES[:120]:
        mbox.add(message)
    mbox.close()

    rows = score_in_subprocess(trained_site, tmp_path / "inbox")

    assert [row["log_odds"] for row in rows] == expected_log_odds[:120]
    output = trained_site.run_subprocess("score", input=make_gtube()).stdout
    assert output == "10.0  spam    -  (the GTUBE test string)\n"


@pytest.mark.parametrize(("index", "count"), [(0, 60), (50, 60), (333, 430)])
def test_score_reports_unreadable_file_and_continues(trained_site, files, index, count):
    process = trained_site.run_subprocess(
        "score", *files[:index], "missing.eml", *files[index:count], check=False
    )

    assert [line.split()[-1] for line in process.stdout.splitlines()] == list(
        map(str, files[:count])
    )
    assert (process.returncode, "missing.eml can't be read" in process.stderr) == (1, True)


def test_score_refits_the_model_of_an_older_version(site):
    site.train()
    message = make_spam(9000)
    expected = site.run("score", "--json", input=message).stdout
    model_path = site.settings.model_path
    content = model_path.read_bytes()
    model_path.write_bytes(content[:12] + (1).to_bytes(4, "little") + content[16:])

    assert site.run("score", "--json", input=message).stdout == expected
    assert model_path.read_bytes() == content
