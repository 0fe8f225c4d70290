"""Two nodes on one PostgreSQL."""

import smtplib
import subprocess
import urllib.error

import pytest

from nbmilter.demo.sample import generate_novel_spam
from tests.support.basics import wait_until
from tests.support.mail import (
    get_header_values,
    make_gtube,
    make_ham,
    make_spam,
    strip_spam_headers,
)
from tests.support.postgresql import PostgreSQL
from tests.support.site import Site


@pytest.fixture
def database():
    with PostgreSQL() as server:
        yield server


@pytest.fixture
def nodes(site, receiver, database, tmp_path):
    site.configure(store=database.create_database())
    other = Site(tmp_path / "other", store=site.values["store"], proxy={"upstream": receiver.port})
    site.train()
    yield site.start(), other.start()
    other.stop()
    assert "Traceback" not in other.read_log(), other.read_log()


def is_classified_as_spam(node, receiver, content):
    receiver.messages.clear()
    node.send(content)
    return not receiver.messages or get_header_values(receiver.messages[0].content, "X-Spam-Flag")


def test_sample_on_one_node_changes_verdict_on_other_node(nodes, receiver):
    first, second = nodes
    assert is_classified_as_spam(second, receiver, make_spam())
    assert not is_classified_as_spam(second, receiver, generate_novel_spam(1))
    (first.state_dir / "feedback/spam/reported").write_bytes(generate_novel_spam(0))
    wait_until(lambda: is_classified_as_spam(second, receiver, generate_novel_spam(1)))


def test_sample_survives_crash_of_collecting_node(nodes, receiver):
    first, second = nodes
    dropped = first.state_dir / "feedback/spam/reported"
    dropped.write_bytes(generate_novel_spam(0))
    wait_until(lambda: not dropped.exists(), "the sample to be stored")
    first.process.kill()
    wait_until(lambda: is_classified_as_spam(second, receiver, generate_novel_spam(1)))


def test_concurrent_releases_on_two_nodes_deliver_once(nodes, receiver):
    first, second = nodes
    first.send(make_gtube())
    (entry,) = second.list_quarantined()
    releases = [
        subprocess.Popen(node.build_command("quarantine", "release", entry["id"])) for node in nodes
    ]
    assert sorted(release.wait() for release in releases) == [0, 1]
    assert [strip_spam_headers(message.content) for message in receiver.messages] == [make_gtube()]


def test_database_outage_keeps_scoring_and_loses_no_data(nodes, receiver, database):
    first, second = nodes
    first.send(make_gtube("Before the crash"))
    database.crash()
    second.stop()
    second.start()
    for node in nodes:
        node.send(make_ham(77))
        assert "tests=BAYES" in get_header_values(receiver.messages[-1].content, "X-Spam-Status")[0]
        with pytest.raises(smtplib.SMTPDataError, match="452"):
            node.send(make_gtube("During the crash"))
        assert node.get_metric("nbmilter_store_up") == 0
        with pytest.raises(urllib.error.HTTPError, match="503"):
            node.http_get("/healthz")
    (first.state_dir / "feedback/spam/reported").write_bytes(generate_novel_spam(0))

    database.start()
    second.send(make_gtube("After the crash"))
    assert [entry["subject"] for entry in first.list_quarantined()] == [
        "Before the crash",
        "After the crash",
    ]
    wait_until(lambda: is_classified_as_spam(second, receiver, generate_novel_spam(1)))
    message_id = get_header_values(make_ham(77), "Message-ID")[0]
    wait_until(lambda: first.run("trace", message_id, check=False).stdout.count("delivered") == 2)
