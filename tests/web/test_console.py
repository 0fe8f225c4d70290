"""The console over plain HTTP, as a browser without scripts would use it."""

import html
import re
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from urllib.parse import urljoin

import pytest

from nbmilter.auth.tokens import TokenPurpose, TokenSigner, create_sign_in_link, revoke_all_tokens
from nbmilter.storage import open_store
from nbmilter.storage.database import StoreError
from nbmilter.storage.schema import label_events
from nbmilter.storage.training.label_events import begin_label_event_transaction
from nbmilter.web.console.application import ROUTES
from tests.support.console import Browser, serve_console
from tests.support.quarantine import JOBS, SALES, make_journal_entry, quarantine_message

pytestmark = pytest.mark.slow


@pytest.fixture
def admin(site):
    with serve_console(site, open_store(site.settings)) as browser:
        yield browser


def test_every_page_renders_with_and_without_data(site, store):
    paths = ["/", "/quarantine", "/journal", "/lessons", "/thresholds", "/compare"]
    with serve_console(site, store) as admin:
        assert [admin.get(path).status for path in paths] == [200] * 6
        quarantine_id = quarantine_message(store, "First offer")
        store.samples.submit_correction(
            store.quarantine.read_content(quarantine_id), "spam", submitter="a", source="train"
        )
        row = make_journal_entry(
            subject="First offer", score=6.0, verdict="spam", other_verdict="ham"
        )
        store.journal.append_entries([row] * 1234)
        for path in paths:
            assert re.search("First offer|1,234", admin.get(path).text), path
        assert "Buy now" in admin.get("/message", id=quarantine_id).text
        for days in (1, 7, 30):
            assert "1,234 delivered" in admin.get("/", days=days).text
        day = date.fromtimestamp(row.time)
        assert "First offer" in admin.get("/journal", since=day, until=day).text


def test_only_metrics_and_health_need_no_authentication(site):
    store, health_errors = open_store(site.settings), []
    with serve_console(site, store, health_errors):
        quarantine_id, anonymous = quarantine_message(store), Browser(site, store)
        # A valid signature for a different TokenPurpose.
        anonymous.token = TokenSigner(store).sign(TokenPurpose.SIGN_IN, SALES)
        for method, path in ROUTES:
            form = {"id": quarantine_id, "do": "delete", "token": anonymous.token}
            page = (anonymous.get if method == "GET" else anonymous.post)(path, **form)
            assert page.status == 403, path
            assert "default-src 'none'" in page.headers["Content-Security-Policy"]
        recipients_token = TokenSigner(store).sign(TokenPurpose.RECIPIENT, SALES)
        for token in (recipients_token, "", "é.é.é"):
            assert anonymous.get("/sign-in", token=token).status == 403
        assert (anonymous.get("/metrics").text, anonymous.get("/healthz").status) == ("up 1", 200)
        health_errors.append("no worker")
        assert (anonymous.get("/healthz").status, anonymous.get("/healthz").text) == (
            503,
            "no worker",
        )


def test_links_and_sessions_expire(site, admin, monkeypatch):
    link, now = create_sign_in_link(site.settings, admin.store), time.time()
    token = TokenSigner(admin.store).sign(TokenPurpose.RECIPIENT, SALES)

    def get_statuses(hours_later):
        monkeypatch.setattr(time, "time", lambda: now + 5 + hours_later * 3600)
        pages = Browser(site, None).open(link), admin.get("/"), admin.get("/my/", token=token)
        return [page.status for page in pages]

    assert get_statuses(0.2) == [200, 200, 200]
    assert get_statuses(0.3) == [403, 200, 200]
    assert get_statuses(12.1) == [403, 403, 200]
    assert get_statuses(30 * 24 + 1) == [403, 403, 403]
    revoke_all_tokens(admin.store)
    assert get_statuses(0) == [403, 403, 403]
    assert admin.sign_in().post("/sign-out").status == 403


def test_sign_out_revokes_only_that_administrators_tokens(site, admin):
    link = create_sign_in_link(site.settings, admin.store, "postmaster")
    copy, colleague = Browser(site, None), Browser(site, None)
    colleague.open(create_sign_in_link(site.settings, admin.store, "abuse desk"))
    for cookie in admin.cookies:
        copy.cookies.set_cookie(cookie)
    assert copy.get("/").status == 200
    admin.post("/sign-out")
    assert (copy.get("/").status, copy.open(link).status) == (403, 403)
    assert "abuse desk" in colleague.get("/").text
    assert admin.sign_in().get("/").status == 200
    assert copy.get("/").status == 403


def test_session_cookie_is_secure_behind_tls(site, admin):
    site.configure(http={"base_url": "https://mail.example.org/spam"})
    link = create_sign_in_link(site.settings, admin.store)
    admin.open(link.replace(site.settings.http.base_url, site.settings.http.local_url))
    (cookie,) = admin.cookies
    assert cookie.secure and cookie.has_nonstandard_attr("HttpOnly") and not cookie.path_specified


def test_changes_require_a_post_with_the_csrf_token(site, admin):
    quarantine_id, other_session = (
        quarantine_message(admin.store),
        Browser(site, admin.store).sign_in(),
    )
    for token in ("", "é", other_session.token):
        assert admin.post("/act", do="delete", id=quarantine_id, token=token).status == 403
    assert admin.get("/act", do="delete", id=quarantine_id, token=admin.token).status == 405
    page = admin.post("/act", do="delete", id=quarantine_id, back="//127.0.0.1:1/")
    assert "Deleted 1 message" in page.text and page.url.endswith(f"{site.http_port}/")


def test_concurrent_requests_release_once(admin, receiver):
    quarantine_id = quarantine_message(admin.store)
    with ThreadPoolExecutor(4) as executor:
        pages = list(
            executor.map(lambda _: admin.post("/act", do=f"release {quarantine_id}"), range(4))
        )
    assert [page.status for page in pages] == [200] * 4
    assert len(receiver.messages) == 1
    assert "already left" in admin.post("/act", do=f"release {quarantine_id}").text


def test_failed_release_reports_the_error_and_continues(admin, receiver):
    rejected_id, accepted_id = (
        quarantine_message(admin.store, to=[JOBS]),
        quarantine_message(admin.store),
    )
    receiver.replies[f"RCPT TO:<{JOBS}>"] = "550 5.1.1 <b>No such user"
    form = {"do": "release", "id": [rejected_id, accepted_id], "stay": "./quarantine"}
    assert "Release 2 messages?" in admin.post("/act", **form).text and not receiver.messages
    page = admin.post("/act", **form, confirmed=1)
    assert "Released 1 message" in page.text and "<b>No such user" in page.text
    assert "“An offer” stays in the quarantine" in page.text
    assert rejected_id in page.source and accepted_id not in page.source


def test_recipient_error_message_omits_the_host(site, admin, caplog):
    quarantine_id, token = (
        quarantine_message(admin.store),
        TokenSigner(admin.store).sign(TokenPurpose.RECIPIENT, SALES),
    )
    page = admin.post(
        "/my/act", token=token, do=f"release {quarantine_id}"
    )  # Nothing listens upstream.
    assert "“An offer” is still listed" in page.text and quarantine_id in page.source
    assert "127.0.0.1" not in page.source
    assert f"127.0.0.1:{site.upstream_port}" in caplog.text


def test_release_delivers_only_to_selected_recipients(admin, receiver):
    form = {"do": f"release {quarantine_message(admin.store, to=[SALES, JOBS])}", "by_recipient": 1}
    assert "Select at least one recipient" in admin.post("/act", **form).text
    admin.post("/act", **form, recipient=JOBS)
    assert [message.recipients for message in receiver.messages] == [[f"<{JOBS}>"]]


def test_confirm_trains_spam_and_can_be_undone(admin):
    ids, samples = (
        [quarantine_message(admin.store, subject) for subject in "ab"],
        admin.store.samples,
    )
    assert "Confirmed 2 messages" in admin.post("/act", do="confirm", id=ids).text
    assert ids[0] in admin.get("/quarantine", show="confirmed").source
    event = samples.list_events()[0]
    assert (event.submitter, event.source, samples.count_samples()["spam"]) == (
        "postmaster",
        "confirm",
        2,
    )
    admin.post("/lessons", undo=event.id)
    assert samples.count_samples()["spam"] == 1
    admin.post("/lessons", accept=event.id)
    assert samples.count_samples()["spam"] == 2


def test_only_recipient_samples_are_subject_to_validation(admin, receiver):
    token = TokenSigner(admin.store).sign(TokenPurpose.RECIPIENT, SALES)
    for action in ("release", "confirm"):
        admin.post(
            "/my/act",
            token=token,
            do=f"{action} {quarantine_message(admin.store, f'Recipient {action}')}",
        )
        admin.post("/act", do=f"{action} {quarantine_message(admin.store, action)}")
    assert [
        (event.submitter, event.label, event.source, event.state)
        for event in admin.store.samples.list_events()
    ] == [
        ("postmaster", "spam", "confirm", "accepted"),
        (SALES, "spam", "digest", "pending"),
        ("postmaster", "ham", "release", "accepted"),
        (SALES, "ham", "digest", "pending"),
    ]


def test_waiting_events_are_resolved_per_submitter(admin):
    for submitter in (SALES, JOBS):
        content = f"Subject: {submitter}\n\nText".encode()
        admin.store.samples.submit_correction(
            content, "ham", submitter=submitter, source="feedback"
        )
    with begin_label_event_transaction(admin.store.database) as transaction:
        transaction.transition_events(
            label_events.c.state == "pending", "waiting", reason="validation failed"
        )
    assert "accept or discard" in admin.get("/").text
    assert f"1 ham lesson from {JOBS} waits" in admin.get("/lessons").text
    admin.post("/lessons", accept="", teacher=SALES, label="ham")
    admin.post("/lessons", undo="", teacher=JOBS, label="ham")
    states = {event.submitter: event.state for event in admin.store.samples.list_events()}
    assert states == {SALES: "accepted", JOBS: "undone"}


def test_pagination_lists_every_message_once(admin):
    ids = [quarantine_message(admin.store, "Prize") for _ in range(51)]
    admin.store.journal.append_entries(
        [make_journal_entry(subject=f"Prize n{n}") for n in range(51)]
    )
    for path, pattern in (("/quarantine", r'name="id" value="(.*?)"'), ("/journal", r"Prize n\d+")):
        first = admin.get(path, q="prize")
        link = html.unescape(re.search('rel="next" href="(.*?)"', first.source)[1])
        second = admin.open(urljoin(first.url, link))
        matches = re.findall(pattern, first.source + second.source)
        assert len(matches) == len(set(matches)) == len(ids) and 'rel="next"' not in second.source


def test_candidate_thresholds_are_applied_to_the_last_week(admin):
    rows = [make_journal_entry(score=score) for score in (0.0, 3.0, 6.9, 7.0, 7.0, 9.0)]
    too_old, released = (
        make_journal_entry(score=7.0, time=time.time() - 8 * 86400),
        make_journal_entry(action="released", score=9.0),
    )
    admin.store.journal.append_entries([*rows, too_old, released])
    text = admin.get("/thresholds", unsure="", quarantine="7,0", reject=9).text
    assert (
        "Delivered 1 2 +1 Unsure 1 0 -1 Flagged 3 1 -2 Quarantined 1 2 +1 Rejected 0 1 +1" in text
    )
    assert "0 would have been quarantined and 1 refused" in text
    assert "thresholds: unsure: null spam: 5.0 quarantine: 7.0 reject: 9.0" in text
    assert "quarantine (4.0) is below spam" in admin.get("/thresholds", quarantine=4).text


def test_invalid_input_returns_an_error_page(admin):
    for path, query in [
        ("/", {"days": "2"}),
        ("/quarantine", {"after": "9" * 30}),
        ("/quarantine", {"order": "<x>"}),
        ("/quarantine", {"q": "a" * 1001}),
        ("/journal", {"since": "yesterday"}),
        ("/journal", {"until": "9999-12-31"}),
        ("/journal", {"min_score": "9", "max_score": "1"}),
        ("/thresholds", {"spam": "nan"}),
    ]:
        page = admin.get(path, **query)
        assert page.status == 400 and "That did not work" in page.text, query
    assert admin.get("/message", id="../\0model").status == 404
    assert admin.get("/journal", self="1", page="1", cls="1").status == 200


def test_database_error_page_omits_the_cause(site, admin, monkeypatch):
    def raise_store_error(_name):
        raise StoreError("the database failed: no route to db.internal")

    monkeypatch.setattr(admin.store.key_values, "get", raise_store_error)
    page = Browser(site, None).get("/my/")
    assert page.status == 503 and "db.internal" not in page.source
