"""Each name that commit 2e44116 released is still there, with its type. Additions are allowed."""

import json
import shutil
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psycopg
import pytest
from itsdangerous import URLSafeTimedSerializer

from nbmilter.classifier.model import Model
from tests.released.interface import (
    DATA_DIRECTORY,
    FORMAT_DIRECTORY,
    Scenario,
    collect_string_literals,
    execute_sql,
    invoke_command,
    invoke_json,
    send_message,
    split_model_file,
)
from tests.support.basics import wait_until
from tests.support.certificates import write_certificate
from tests.support.mail import RECIPIENT, make_ham, write_sample_messages

INTERFACE = json.loads((DATA_DIRECTORY / "interface.json").read_text())
LITERALS = json.loads((DATA_DIRECTORY / "literals.json").read_text())


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    with Scenario(tmp_path_factory.mktemp("released")).run() as scenario:
        yield scenario


@pytest.fixture
def frozen_model(scenario):
    """The frozen model file with the current feature version, which its checksum excludes."""
    _, feature_version = split_model_file((scenario.site.state_dir / "model").read_bytes())
    content = (FORMAT_DIRECTORY / "model").read_bytes()
    return content[:12] + feature_version + content[16:]


def sign_token(site, salt, text):
    ((secret,),) = execute_sql(site, "SELECT value FROM facts WHERE name = 'signing_secret'")
    return URLSafeTimedSerializer(json.loads(secret), salt=salt).dumps(text)


def fetch_page(site, path, cookie=""):
    """Return the status code and the body. Redirects are not followed."""
    with closing(HTTPConnection("127.0.0.1", site.http_port, timeout=30)) as connection:
        connection.request("GET", path, headers={"Cookie": cookie})
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize("section", INTERFACE)
def test_released_names_are_present(scenario, section):
    assert sorted(set(INTERFACE[section]) - scenario.observed[section]) == []


def test_every_released_json_option_has_pinned_keys():
    options = (entry for entry in INTERFACE["commands"] if entry.endswith(" --json: flag"))
    expected = {entry.removeprefix("nbmilter ").removesuffix(": flag") for entry in options}
    assert {section for section in INTERFACE if section.endswith("--json")} == expected


def test_released_string_literals_are_in_the_source():
    """Some appear in no output except after a fault, and the feature texts only as hashes."""
    expected = {text for texts in LITERALS.values() for text in texts}
    assert expected - collect_string_literals() == set()


@pytest.mark.parametrize("file_name", ["default-settings.yaml", "custom-settings.yaml"])
def test_released_settings_are_accepted(site, file_name):
    write_certificate(site.config.with_name("certificate.pem"), days=90)
    site.config.with_name("words.txt").write_text("invoice\nvoucher\n")
    shutil.copy(DATA_DIRECTORY / file_name, site.config)
    invoke_command(site, "check")
    # Acceptance shows that the keys are known only if an unknown key is refused.
    site.config.write_text(site.config.read_text() + "unknown_key: 1\n")
    invoke_command(site, "check", exit_codes=(1,))


@pytest.mark.parametrize(
    ("salt", "text", "path", "expected_status"),
    [
        ("sign-in", "never alice", "/sign-in", 303),
        ("recipient", RECIPIENT, "/my/", 200),
        ("sign-in", RECIPIENT, "/my/", 403),
    ],
)
def test_link_tokens_keep_their_salts(scenario, salt, text, path, expected_status):
    token = sign_token(scenario.site, salt, text)
    assert fetch_page(scenario.site, f"{path}?token={token}")[0] == expected_status


def test_cookies_keep_their_names_and_salts(scenario):
    site = scenario.site
    session = sign_token(site, "session", "0123abcd never bob")
    notice = sign_token(site, "notice", json.dumps([["done", "A pinned flash message"]]))
    cookie = f"nbmilter_session={session}; nbmilter_notice={notice}"
    status, body = fetch_page(site, "/", cookie)
    assert status == 200
    assert "A pinned flash message" in body
    execute_sql(site, "INSERT INTO facts (name, value) VALUES ('last_sign_out bob', '\"1\"')")
    assert fetch_page(site, "/", cookie)[0] == 403


def test_learning_problems_file_is_read(site):
    invoke_command(site, "status")
    problems = {name: f"cause {index}" for index, name in enumerate(LITERALS["job names"])}
    document = json.dumps({"format": 1, "problems": problems})
    (site.state_dir / "learning-problems.json").write_text(document)
    warnings = " ".join(invoke_json(site, "status")[0]["warnings"])
    assert [cause for cause in problems.values() if cause not in warnings] == []


def test_postgresql_advisory_locks_keep_their_keys(site, postgresql, tmp_path):
    url = postgresql.create_database()
    site.configure(store=url)
    ham_directory = write_sample_messages(tmp_path / "ham", "ham", 1)
    keys = [zlib.crc32(f"nbmilter {name}".encode()) for name in ("schema", "train")]
    waiters = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND NOT granted AND objid = %s"
    with ThreadPoolExecutor(1) as executor, psycopg.connect(url, autocommit=True) as connection:
        for key in keys:
            connection.execute("SELECT pg_advisory_lock(%s)", [key])
        training = executor.submit(invoke_command, site, "train", "--ham", ham_directory)
        for key in keys:
            wait_until(lambda key=key: connection.execute(waiters, [key]).fetchone(), f"lock {key}")
            connection.execute("SELECT pg_advisory_unlock(%s)", [key])
        training.result()


def test_frozen_model_is_reported_by_status(site, frozen_model):
    site.configure(quarantine={"min_ham_lessons": 25})
    invoke_command(site, "status")
    (site.state_dir / "model").write_bytes(frozen_model)
    (status,) = invoke_json(site, "status")
    expected = json.loads((FORMAT_DIRECTORY / "model-status.json").read_text())
    assert select_keys(status, expected) == expected


def test_frozen_model_description_survives_decoding_and_encoding(frozen_model):
    expected, _ = split_model_file(frozen_model)
    description, _ = split_model_file(Model.from_buffer(frozen_model).to_bytes())
    assert select_keys(description, expected) == expected


def test_frozen_hourly_statistics_are_read_and_extended(scenario):
    site = scenario.site
    frozen = (FORMAT_DIRECTORY / "hourly-statistics.json").read_text()
    hour = int(time.time()) // 3600 * 3600
    execute_sql(site, "DELETE FROM journal_hours")
    insert = "INSERT INTO journal_hours (start, ids_above, ids_below, tally) VALUES (?, 0, 0, ?)"
    for start in (hour, hour + 3600):  # The hour may end during the test.
        execute_sql(site, insert, start, frozen)
    send_message(site, make_ham(10_002))
    query = "SELECT tally FROM journal_hours WHERE tally != ?"
    updated = json.loads(wait_until(lambda: execute_sql(site, query, frozen), "the journal")[0][0])
    for key, counts in json.loads(frozen).items():
        indices = counts if isinstance(counts, dict) else range(len(counts))
        assert any(counts[index] for index in indices), key
        assert all(updated[key][index] >= counts[index] for index in indices), key


def select_keys(actual, expected):
    """Return `actual` with only the keys that `expected` has, at every depth."""
    if not (isinstance(actual, dict) and isinstance(expected, dict)):
        return actual
    return {key: select_keys(actual[key], expected[key]) for key in expected if key in actual}
