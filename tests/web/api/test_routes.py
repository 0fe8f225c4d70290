"""The routes, with a key for the whole site."""

import gzip
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.api import ApiClient
from tests.support.basics import wait_until
from tests.support.mail import make_ham, make_spam
from tests.support.quarantine import JOBS, SALES, make_journal_entry, quarantine_message


def list_scan_pids(site):
    tasks = Path(f"/proc/{site.list_child_pids()[0]}/task")
    pids = [pid for path in tasks.glob("*/children") for pid in path.read_text().split()]
    return [int(pid) for pid in pids if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@pytest.mark.parametrize("content", [make_ham(9001), make_spam(9001), b"\xff\x00 no header"])
def test_scan_equals_score_command(shared_site, client, content):
    expected = json.loads(shared_site.run_subprocess("score", "--json", input=content).stdout)
    assert client.call("POST", "/scan", data=content) == expected | {"name": "-"}


def test_stalled_and_killed_scan_process_affects_only_scans(shared_site, client, upstream):
    client.call("POST", "/scan", data=make_ham())
    pids = list_scan_pids(shared_site)
    assert pids and all(os.getpriority(os.PRIO_PROCESS, pid) >= 15 for pid in pids)
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as executor:
        try:
            scan = executor.submit(client.send, "POST", "/scan", data=make_ham())
            shared_site.send(make_ham(9002))
            assert shared_site.http_get("/healthz") == "ok\n"
            assert client.call("GET", "/status")["ready"]
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
        assert scan.result().status_code in (200, 503)
    wait_until(lambda: client.send("POST", "/scan", data=make_ham()).ok, "a new scan process")


def test_entry_applies_to_next_scan_until_removed(client):
    content, key = make_ham(9003), {"entry": "192.0.2.0/24", "recipient": "erin@entries.example"}

    def get_rule(**parameters):
        return client.call("POST", "/scan", data=content, client="192.0.2.9", **parameters)["rule"]

    assert client.call("POST", "/deny", json=key)["created_by"] == f"api:{client.name}"
    assert (get_rule(recipient=key["recipient"]), get_rule()) == ("DENIED", "BAYES")
    assert client.get_error("DELETE", "/allow", **key) == (404, "not_found")
    client.call("DELETE", "/deny", **key)
    assert get_rule(recipient=key["recipient"]) == "BAYES"


def test_training_records_validated_correction(client, site_store):
    content = make_spam(9004)
    results = [client.call("POST", "/train", data=content, label="spam") for _ in range(2)]
    assert [result["outcome"] for result in results] == ["learned", "known"]
    (event,) = site_store.samples.list_events(submitter=f"api:{client.name}")
    assert (event.source, event.is_subject_to_validation) == ("api", True)


def test_pages_have_each_item_once(client, site_store):
    ids = [quarantine_message(site_store, f"paged {index}") for index in range(7)]
    entries = [make_journal_entry(subject=f"paged {index}") for index in range(230)]
    site_store.journal.append_entries(entries)
    patterns = [f"shop{index}.example" for index in range(5)]
    for pattern in patterns:
        client.call("POST", "/allow", json={"entry": pattern, "recipient": "paged.example"})
    messages = client.list_items("/quarantine", q="paged", limit=3)
    assert [message["id"] for message in messages] == ids[::-1]
    subjects = [item["subject"] for item in client.list_items("/journal", q="paged", limit=115)]
    assert subjects == [entry.subject for entry in reversed(entries)]
    allowed = client.list_items("/allow", recipient="paged.example", limit=2)
    assert [item["entry"] for item in allowed] == patterns


def test_quarantine_actions_apply_to_selected_recipients(client, site_store, upstream):
    office = "office@example.org"
    path = f"/quarantine/{quarantine_message(site_store, 'actions', (SALES, JOBS, office))}"
    assert client.call("GET", path)["text"] == "Buy now."
    assert b"Subject: actions\r\n" in client.send("GET", f"{path}/content").content
    assert client.get_error("DELETE", path, json={"recipient": JOBS}) == (400, "invalid_input")
    assert client.get_error("DELETE", path, recipient="") == (400, "invalid_input")
    assert client.call("POST", f"{path}/release", recipient=SALES)["recipients"] == [SALES]
    assert len(upstream.messages) == 1
    client.call("POST", f"{path}/confirm", recipient=JOBS)
    states = client.call("GET", path)["states"]
    assert {each["recipient"]: each["confirmed"] for each in states} == {JOBS: True, office: False}
    assert client.list_items("/quarantine", q="actions", recipient=JOBS, state="confirmed")
    assert not client.list_items("/quarantine", q="actions", recipient=office, state="confirmed")
    assert client.call("DELETE", path)["recipients"] == [JOBS, office]
    assert client.get_error("GET", path) == (404, "not_found")
    actions = [entry["action"] for entry in client.list_items("/journal", q="actions")]
    assert actions == ["deleted", "confirmed", "released"]


def test_failed_release_keeps_message(client, site_store):
    path = f"/quarantine/{quarantine_message(site_store)}"
    assert client.get_error("POST", f"{path}/release") == (503, "unavailable")
    assert client.call("GET", path)["recipients"] == [SALES]


def test_invalid_requests_get_json_errors(shared_site):
    client, large = ApiClient.create(shared_site), b"x" * (2 << 20) + b"x"
    gzip_header = {"Content-Encoding": "gzip"}
    for status, method, path, options in [
        (404, "GET", "/unknown", {}),
        (404, "GET", "/quarantine/%00", {}),
        (405, "GET", "/scan", {}),
        (400, "POST", "/scan", {}),
        (400, "POST", "/scan", {"json": {"message": "text"}}),
        (400, "POST", "/scan", {"data": b"text", "client": "mx.example"}),
        (400, "POST", "/train", {"data": b"text", "label": "junk"}),
        (413, "POST", "/scan", {"data": large}),
        (413, "POST", "/scan", {"data": iter([large])}),
        (413, "POST", "/scan", {"data": gzip.compress(large), "headers": gzip_header}),
        (413, "POST", "/deny", {"json": {"entry": "x" * 70_000}}),
        (400, "POST", "/deny", {"data": b'{"entry": "\xff"}'}),
        (400, "POST", "/deny", {"data": b"[" * 60_000}),
        (400, "POST", "/deny", {"json": {"entry": "a.example", "recipients": [SALES]}}),
        (400, "GET", "/deny", {"cursor": "é"}),
        (400, "GET", "/journal", {"limit": 501}),
        (400, "GET", "/journal", {"limit": [1, 2]}),
        (400, "GET", "/journal", {"since": "nan"}),
        (400, "GET", "/journal", {"min_score": "nan"}),
    ]:
        assert client.get_error(method, path, **options)[0] == status, (path, str(options)[:100])
