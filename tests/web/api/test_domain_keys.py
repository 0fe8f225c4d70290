"""A key for one domain sees nothing of another, and changes nothing for it."""

import pytest

from nbmilter.auth.principal import Principal
from nbmilter.auth.redaction import redact_reason
from nbmilter.filtering.journal_service import JournalService
from nbmilter.filtering.preference_service import PreferenceService
from nbmilter.quarantine.search import search_quarantine
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.quarantine.listing import QuarantineFilter
from nbmilter.storage.training import personal_samples
from nbmilter.training.service import TrainingService
from nbmilter.web.api.routes import ROUTES
from tests.support.api import ApiClient
from tests.support.mail import make_ham
from tests.support.quarantine import make_journal_entry, quarantine_message

ALICE, BOB = "alice@own-site.example", "bob@rival.example"
# Each has a search term of ALICE's domain, or contains that domain.
SIMILAR_ADDRESSES = (
    "eve@own.site.example",
    "eve@sub.own-site.example",
    '"eve@own-site.example, eve"@rival.example',
)
OWNER = Principal(name="api:owner", domains=frozenset({"own-site.example"}))


@pytest.fixture
def domain_client(shared_site):
    return ApiClient.create(shared_site, "--domain", "own-site.example")


def test_no_route_reveals_or_changes_other_domain(client, domain_client, site_store, upstream):
    shared_ids = [quarantine_message(site_store, "shared", (ALICE, BOB)) for _ in range(2)]
    foreign_id = quarantine_message(site_store, "confidential", (BOB,))
    reason = f"Postfix refused this copy: 550 <{BOB}>: no mailbox at rival.example"
    site_store.journal.append_entries(
        [
            make_journal_entry(subject="shared", recipients=f"{BOB}, {ALICE}", reason=reason),
            make_journal_entry(subject="confidential", recipients=BOB),
        ]
    )
    foreign_entry = {"entry": "confidential.example", "recipient": BOB}
    client.call("POST", "/allow", json=foreign_entry)
    client.call("POST", "/deny", json={"entry": "confidential.example"})
    own_entry, shared_path = {"entry": "shop.example", "recipient": ALICE}, "/quarantine/{id}"
    own_requests = {
        ("POST", "/scan"): {"data": make_ham(), "recipient": ALICE},
        ("POST", "/train"): {"data": make_ham(), "recipient": ALICE, "label": "ham"},
        ("POST", "/allow"): {"json": own_entry},
        ("POST", "/deny"): {"json": own_entry},
        ("DELETE", "/allow"): own_entry,
        ("DELETE", "/deny"): own_entry,
    }
    for route in ROUTES:
        operation, is_release = (route.method, route.path), route.path.endswith("release")
        path = route.path.format(id=shared_ids[is_release])
        response = domain_client.send(route.method, path, **own_requests.get(operation, {}))
        is_site_route = route.path in ("/status", f"{shared_path}/content")
        assert response.status_code == 403 if is_site_route else response.ok, response.text
        assert not any(word in response.text for word in ("bob", "rival", "confidential")), path
        if "{id}" in route.path:
            foreign, missing = (
                domain_client.send(route.method, route.path.format(id=each)).text.replace(each, "")
                for each in (foreign_id, "0")
            )
            assert foreign == missing
    assert len(upstream.messages) == 1
    for method, path, options in [
        ("POST", "/scan", {"data": make_ham(), "recipient": BOB}),
        ("POST", "/train", {"data": make_ham(), "recipient": BOB, "label": "ham"}),
        ("GET", "/allow", {"recipient": BOB}),
        ("POST", "/deny", {"json": foreign_entry}),
        ("POST", "/deny", {"json": {"entry": "shop.example", "recipient": "rival.example"}}),
        ("POST", "/deny", {"json": {"entry": "shop.example"}}),
        ("DELETE", "/allow", foreign_entry),
        ("DELETE", "/deny", {"entry": "confidential.example"}),
    ]:
        assert domain_client.get_error(method, path, **options)[0] in (400, 403), (path, options)
    for quarantine_id in (*shared_ids, foreign_id):
        states = client.call("GET", f"/quarantine/{quarantine_id}")["states"]
        assert [(state["recipient"], state["confirmed"]) for state in states] == [(BOB, False)]
    events = site_store.samples.list_events(submitter=f"api:{domain_client.name}")
    assert [event.state for event in events].count("personal") >= 2
    assert {event.source for event in events} == {"api-domain"}


def test_other_recipient_of_shared_message_is_like_absent_one(domain_client, site_store):
    path = f"/quarantine/{quarantine_message(site_store, to=(ALICE, BOB))}"
    for method, suffix in (("POST", "/release"), ("POST", "/confirm"), ("DELETE", "")):
        present, absent = (
            domain_client.send(method, path + suffix, recipient=address).text.replace(address, "")
            for address in (BOB, "carol@rival.example")
        )
        assert present == absent and "not_found" in present


def test_scan_ignores_recipient_in_headers(client, domain_client):
    client.call("POST", "/deny", json={"entry": "198.51.100.0/24", "recipient": BOB})
    content = f"Delivered-To: {BOB}\r\nReceived: by mx\r\n".encode() + make_ham()
    options = {"data": content, "client": "198.51.100.1"}
    assert client.call("POST", "/scan", recipient=BOB, **options)["rule"] == "DENIED"
    assert domain_client.call("POST", "/scan", **options)["rule"] == "BAYES"


def test_training_changes_only_own_mailbox(shared_site, client, domain_client, site_store):
    content, erin = make_ham(9100), "erin@own-site.example"

    def get_verdicts():
        results = (client.call("POST", "/scan", data=content, recipient=to) for to in (erin, BOB))
        return [result["verdict"] for result in results]

    result = domain_client.call("POST", "/train", data=content, label="spam", recipient=erin)
    assert result["outcome"] == "personal"
    assert get_verdicts() == ["spam", "ham"]
    (event,) = site_store.samples.list_events(submitter=f"api:{domain_client.name}")
    assert event.id not in {each.id for each in site_store.validation.list_active_events()}
    assert not site_store.samples.content.read_messages([event.fingerprint])
    shared_site.run("lessons", "undo", "--by", event.submitter)
    assert get_verdicts() == ["ham", "ham"]


def test_personal_events_are_replaced_and_limited(store_settings, store, monkeypatch):
    monkeypatch.setattr(personal_samples, "MAX_EVENTS_PER_SUBMITTER", 2)
    service = TrainingService(store_settings, store, OWNER)
    for index, label in ((0, "ham"), (1, "ham"), (2, "ham"), (2, "spam")):
        service.submit_personal_correction(make_ham(index), label, [ALICE, BOB])
    verdicts = store.personal_verdicts.iter_active_verdicts([ALICE, BOB])
    assert [(row.mailbox, row.is_spam) for row in verdicts] == [(ALICE, True), (ALICE, False)]
    assert store.samples.count_samples() == {"ham": 0, "spam": 0}
    outcome = store.samples.submit_correction(make_ham(0), "ham", submitter="x", source="watched")
    assert outcome == "learned"


def test_searches_match_only_visible_fields(store):
    for recipients in ((ALICE, BOB), *((address,) for address in (BOB, *SIMILAR_ADDRESSES))):
        quarantine_message(store, "An offer", recipients)
        entry = make_journal_entry(subject="An offer", recipients=", ".join(recipients))
        store.journal.append_entries([entry])
    visible_texts = ("", '"an offer"', "alice", f"to:{ALICE}", "to:own-site.example")
    for text in (*visible_texts, "bob", "rival", BOB, "to:rival.example", "eve"):
        expected = [ALICE] if text in visible_texts else []
        messages, cursor = search_quarantine(store, OWNER, QuarantineFilter(text=text), size=1)
        assert ([", ".join(each.recipients) for each in messages], cursor) == (expected, None), text
        entries, cursor = JournalService(store, OWNER).find_entries(JournalFilter(text), size=1)
        assert ([entry.recipients for entry in entries], cursor) == (expected, None), text
    assert not search_quarantine(store, OWNER, QuarantineFilter(recipient=BOB), size=1).messages


def test_entry_pages_have_only_own_domain(store_settings, store):
    administrator = PreferenceService(store_settings, store, Principal.for_administrator("root"))
    for scope in ("", ALICE, BOB, "own-site.example", "rival.example", *SIMILAR_ADDRESSES[:2]):
        administrator.add_entry("deny", "shop.example", scope)
    service = PreferenceService(store_settings, store, OWNER)
    (first,) = service.find_entries("deny", None, after=None, limit=1)
    rest = service.find_entries("deny", None, after=(first.scope, first.pattern), limit=9)
    assert [entry.scope for entry in (first, *rest)] == [ALICE, "own-site.example"]


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        (f"deny entry shop.example for {BOB}", "deny entry shop.example for [hidden]"),
        (f"allow entry a@shop.example for {ALICE}", None),
        ("deny entry shop.example for own-site.example", None),
        ("score 9.1 reaches 8.0; by api:panel", None),
        (f'550 5.1.1 <"b b"@rival.example>, {ALICE}', f"550 5.1.1 <[hidden]>, {ALICE}"),
        ("no route to mx.rival.example.", "no route to [hidden]"),
    ],
)
def test_reason_names_no_other_domain(reason, expected):
    assert redact_reason(reason, OWNER) == (expected or reason)
