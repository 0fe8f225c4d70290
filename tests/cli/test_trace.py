"""`trace`."""

from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.journal.traces import find_message_traces
from tests.support.basics import wait_until
from tests.support.mail import make_gtube
from tests.support.quarantine import JOBS, SALES, make_journal_entry


def test_trace_includes_release_and_label_event(site, receiver):
    site.start().send(make_gtube("Traced =?utf-8?q?=1B]0;title=07?="), [SALES, JOBS])
    wait_until(lambda: site.run("trace", "traced", check=False).stdout, "the journal")
    (message,) = site.list_quarantined()
    site.run("quarantine", "release", message["id"], "--recipient", SALES)
    # Only the release has this queue id.
    (trace,) = site.run_json("trace", "Q1", "--since", "1h", "--min-score", "9")
    assert [event["action"] for event in trace["events"]] == ["quarantined", "released"]
    assert trace["held"] == [{"id": message["id"], "recipients": [JOBS]}]
    assert [(event["label"], event["source"]) for event in trace["lessons"]] == [("ham", "release")]
    text = site.run("trace", f"to:{JOBS}").stdout
    assert f"released for {SALES}" in text and f"quarantine release {message['id']}" in text
    assert "labeled ham" in text and "\x07" not in text


def test_traces_separate_messages_with_same_message_id(store):
    store.journal.append_entries(
        [
            make_journal_entry(message_id="<1@a>", subject="First"),
            make_journal_entry(action="quarantined", subject="No Message-ID", quarantine_id="1.a"),
            *[make_journal_entry(action="deferred", message_id="<1@a>", subject="Second")] * 5,
            make_journal_entry(action="deleted", subject="No Message-ID", quarantine_id="1.a"),
        ]
    )

    def count_entries(journal_filter):
        traces = find_message_traces(store, journal_filter, limit=3)
        return [(trace.entries[0].subject, len(trace.entries)) for trace in traces]

    assert count_entries(JournalFilter()) == [("No Message-ID", 2), ("Second", 5), ("First", 1)]
    assert count_entries(JournalFilter(action="deleted")) == [("No Message-ID", 2)]


def test_trace_reports_no_match_and_invalid_time(site):
    process = site.run("trace", "absent", check=False)
    assert process.returncode == 1 and "goes back 30 days" in process.stderr
    assert "such as 2h" in site.run("trace", "--since", "noon", check=False).stderr
