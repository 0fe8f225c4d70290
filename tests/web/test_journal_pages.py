"""The Journal, Compare, Overview and Thresholds pages in Chromium, and the matching commands."""

import signal
from contextlib import closing

import pytest
from playwright.sync_api import expect

from nbmilter.auth.principal import Principal
from nbmilter.errors import NotFoundError, PermissionDeniedError
from nbmilter.storage import open_store
from nbmilter.training.service import TrainingService
from tests.support.basics import wait_until
from tests.support.browser import PHONE_VIEWPORT, open_page, sign_in
from tests.support.mail import make_gtube, make_ham, make_spam
from tests.support.receiver import Receiver
from tests.support.site import Site

pytestmark = pytest.mark.slow

TAG_ONLY = "tagged@example.org"


@pytest.fixture(scope="module")
def journal_site(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("journal"))
    site.configure(
        http={"base_url": f"http://127.0.0.1:{site.http_port}"},
        journal={"copies": "all"},
        recipients={TAG_ONLY: {"quarantine": None}, "strict.example": {"quarantine": 6.0}},
    )
    site.train()
    receiver = Receiver(site.upstream_port)
    yield site.start()
    site.stop()
    receiver.stop()
    assert "Traceback" not in site.read_log(), site.read_log()


@pytest.fixture
def console(chromium, journal_site):
    with open_page(chromium, journal_site.settings.http.base_url) as page:
        sign_in(journal_site, page)
        yield page


def send_and_trace(site, content, recipients, **options):
    """Return the trace of the message, which must be the first for `recipients[0]`."""
    site.send(content, recipients, **options)
    query = f"to:{recipients[0]}"
    wait_until(lambda: site.run("trace", query, check=False).returncode == 0, "the journal")
    (trace,) = site.run_json("trace", query)
    return trace


def list_labels(site, trace):
    (trace,) = site.run_json("trace", trace["message_id"])
    return [event["label"] for event in trace["lessons"]]


def test_search_finds_a_newsletter(journal_site, console):
    content = (
        "From: Acme Weekly <news@mail.acme.example>\r\nMessage-ID: <1@acme.example>\r\n"
        "Subject: Łódź con\xadference\r\n\r\nThe agenda.\r\n"
    ).encode()
    send_and_trace(journal_site, content, ["erin+shop@example.org"], sender="b-7@esp.example")
    console.goto("./journal")
    for text in [
        *("news@mail.acme.example", "acme weekly", "from:acme.example", "erin@example.org"),
        *("lodz", "conference", "confer\xadence"),
    ]:
        console.get_by_label("Search").fill(text)
        with console.expect_navigation():
            console.get_by_role("button", name="Search").click()
        expect(console.locator("tbody tr")).to_contain_text(["Łódź conference"])


def test_delivered_message_is_explained_and_trained(journal_site, console):
    trace = send_and_trace(journal_site, make_ham(20_001), ["button@example.org"])
    console.set_viewport_size(PHONE_VIEWPORT)
    console.goto("./journal?q=button@example.org")
    console.get_by_role("button", name="Train as spam").click()
    expect(console.get_by_role("status")).to_contain_text("Trained as spam")
    console.get_by_role("link", name="Explain").click()
    expect(console.locator("aside .contributions tbody tr").nth(2)).to_be_visible()
    expect(console.get_by_role("heading", name="With the current model")).to_be_visible()
    assert console.evaluate("document.documentElement.scrollWidth") <= PHONE_VIEWPORT["width"]
    console.get_by_role("button", name="Train as ham").click()
    expect(console.get_by_role("status")).to_contain_text("Trained as ham")
    assert list_labels(journal_site, trace) == ["spam", "ham"]


def test_commands_take_a_journal_id_or_message_id(journal_site):
    trace = send_and_trace(journal_site, make_ham(20_002), ["command@example.org"])
    (entry_id,) = trace["journal_ids_with_copy"]
    (recorded,) = journal_site.run_json("explain", entry_id)
    assert recorded["score"] == trace["events"][0]["score"]
    assert recorded["clues"][0]["weight"] < 0
    assert "with the current model" in journal_site.run("explain", trace["message_id"]).stdout
    assert f"{entry_id}: spam, score" in journal_site.run("train", "--spam", entry_id).stdout
    assert list_labels(journal_site, trace) == ["spam"]
    assert journal_site.run_json("explain", entry_id)[0]["log_odds"] == recorded["log_odds"]
    assert "no entry 999999" in journal_site.run("explain", 999_999, check=False).stderr


def test_only_a_recipient_may_train_on_an_entry(journal_site):
    trace = send_and_trace(journal_site, make_ham(20_003), ["owner@example.org"])
    (entry_id,), settings = trace["journal_ids"], journal_site.settings
    with closing(open_store(settings)) as store:

        def submit(address, source="feedback"):
            service = TrainingService(settings, store, Principal.for_recipient(address))
            return service.submit_journal_entry(entry_id, "spam", source=source)

        with pytest.raises(NotFoundError, match="has no entry"):
            submit("other@example.org")
        with pytest.raises(PermissionDeniedError):
            submit("owner@example.org", "journal")
        assert submit("owner@example.org") == "learned"


def test_entry_without_a_copy_names_its_features_and_says_how_to_train(journal_site, console):
    journal_site.reload(journal={"copies": "borderline"})
    trace = send_and_trace(journal_site, make_ham(20_004), ["nocopy@example.org"])
    journal_site.reload(journal={"copies": "all"})
    console.goto("./journal?q=nocopy@example.org")
    console.get_by_role("link", name="No copy: how to train").click()
    expect(console.locator(".alert")).to_contain_text("nbmilter train --spam FILE")
    expect(console.get_by_role("button", name="Train as spam")).to_have_count(0)
    (entry_id,) = trace["journal_ids"]
    kinds = {item["kind"] for item in journal_site.run_json("explain", entry_id)[0]["clues"]}
    assert kinds
    assert "other" not in kinds
    result = journal_site.run("train", "--spam", entry_id, check=False)
    assert result.returncode == 1
    assert "No copy is kept" in result.stderr


def test_compare_trains_on_a_disagreement(journal_site, console):
    journal_site.reload(mode="shadow")
    trace = send_and_trace(journal_site, make_spam(20_005), ["shadow@example.org"])
    journal_site.reload(mode="filter")
    console.goto("./compare")
    console.get_by_role("button", name="Train as spam").click()
    expect(console.get_by_role("status")).to_contain_text("Trained as spam")
    expect(console.get_by_role("heading", name="Compare")).to_be_visible()
    assert list_labels(journal_site, trace) == ["spam"]


def test_overview_and_thresholds_count_a_message_once(journal_site, console):
    def read_counts():
        console.goto("./")
        counts = console.locator(".statistics dt + dd").all_inner_texts()
        console.goto("./thresholds")
        counts.append(console.locator("#preview header p").inner_text().split()[0])
        return list(map(int, counts))

    before = read_counts()
    recipients = ["first@example.org", "second@example.org", TAG_ONLY]
    trace = send_and_trace(journal_site, make_gtube("Counted once"), recipients)
    for address in recipients[:2]:
        journal_site.run_subprocess(
            "quarantine", "release", trace["held"][0]["id"], "--recipient", address
        )
    # Messages, flagged, quarantined, released, and scored messages.
    assert [new - old for new, old in zip(read_counts(), before, strict=True)] == [1, 0, 1, 1, 1]


def test_thresholds_refuses_a_conflict_with_a_recipient_entry(console):
    console.goto("./thresholds?spam=7")
    expect(console.locator(".alert.error")).to_contain_text("recipients.strict.example")
    expect(console.locator("pre")).to_have_count(0)


def test_failed_reload_is_shown_until_one_succeeds(journal_site, console):
    journal_site.configure(thresholds={"spam": 7.0})
    journal_site.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reload failed" in journal_site.read_log(), "the reload")
    for url in ("./", "./thresholds"):
        console.goto(url)
        expect(console.get_by_role("alert")).to_contain_text("quarantine (6.0) is below spam")
    journal_site.reload(thresholds={"spam": 5.0})
    console.reload()
    expect(console.get_by_role("alert")).to_have_count(0)
