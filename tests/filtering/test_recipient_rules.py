"""Stored entries, preferences and personal verdicts, from the services to a scan."""

import pytest

from nbmilter.auth.principal import Principal
from nbmilter.classifier.model import Model
from nbmilter.errors import PermissionDeniedError
from nbmilter.filtering.preference_service import PreferenceService
from nbmilter.filtering.scanner import Scanner
from nbmilter.filtering.snapshot import EMPTY_SNAPSHOT, load_snapshot
from nbmilter.filtering.spamassassin_lists import convert_lists
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from nbmilter.storage import open_store
from nbmilter.storage.model_file import load_model
from nbmilter.training.service import TrainingService
from tests.support.mail import make_ham, make_spam
from tests.support.newsletters import make_newsletter

ERIN, OMAR = "erin@example.org", "omar@example.org"


@pytest.fixture
def scan(store_settings, store):
    """Return each recipient's rule, from a snapshot that is refreshed incrementally."""
    snapshot = EMPTY_SNAPSHOT

    def scan_message(content, *addresses):
        nonlocal snapshot
        snapshot = load_snapshot(store, store_settings, snapshot)
        paths = [EnvelopeAddress.parse(address) for address in addresses]
        envelope = Envelope(EnvelopeAddress.parse("<>"), paths, Client("192.0.2.7"))
        result = Scanner(store_settings, Model.empty(), snapshot).scan(envelope, content)
        return [result.get_recipient_result(path).rule for path in paths]

    return scan_message


def test_narrowest_scope_decides_and_allow_needs_authentication(store_settings, store, scan):
    service = PreferenceService(store_settings, store, Principal.for_administrator("root"))
    content, addresses = make_newsletter(1), ("Erin+x@Example.org", OMAR, "a@example.net")
    service.add_entry("deny", "garden.example", "")
    service.add_entry("allow", "news@garden.example", "ERIN+shop@example.org")
    assert scan(content, *addresses) == ["DENIED"] * 3
    service.add_entry("allow", "news@garden.example", ERIN, is_unauthenticated=True)
    service.add_entry("allow", "192.0.2.0/24", "example.net")
    assert scan(content, *addresses) == ["ALLOWED", "DENIED", "ALLOWED"]
    service.remove_entry("deny", "garden.example", "")
    assert scan(content, *addresses) == ["ALLOWED", "NOT_SCORED", "ALLOWED"]


def test_recipient_can_change_only_own_settings(store_settings, store):
    service = PreferenceService(store_settings, store, Principal.for_recipient(ERIN))
    for scope in (OMAR, "example.org", ""):
        with pytest.raises(PermissionDeniedError):
            service.add_entry("deny", "shop.example", scope)
        with pytest.raises(PermissionDeniedError):
            service.list_entries(scope=scope)
    service.update_preferences(ERIN, is_tag_only=True)
    scanner = Scanner(store_settings, Model.empty(), load_snapshot(store, store_settings))
    assert scanner.get_thresholds("erin+x@example.org").quarantine is None
    assert scanner.get_thresholds(OMAR).quarantine == 8.0


def test_correction_applies_to_its_recipient_until_undone(store_settings, store, scan):
    service = TrainingService(store_settings, store, Principal.for_recipient(ERIN))
    service.submit_correction(make_newsletter(1), "spam", source="digest")
    service.submit_correction(make_spam(1), "spam", source="digest")
    near_copy = make_spam(1).replace(b"From: ", b"From: other@other.example\r\nX-From: ", 1)
    assert scan(make_newsletter(2), ERIN, OMAR) == ["PERSONAL", "NOT_SCORED"]
    assert scan(near_copy, ERIN) == ["PERSONAL"]
    assert scan(make_ham(), ERIN) == ["NOT_SCORED"]
    assert service.undo_events(label="spam") == 2
    assert scan(make_newsletter(2), ERIN) == ["NOT_SCORED"]


def test_one_spam_report_does_not_cancel_releases(store_settings, store):
    for address, label in ((ERIN, "ham"), (OMAR, "ham"), ("a@example.org", "spam")):
        service = TrainingService(store_settings, store, Principal.for_recipient(address))
        service.submit_correction(make_ham(), label, source="digest")
    store.validation.accept_pending_events([1, 2, 3])
    assert store.samples.count_samples() == {"ham": 1, "spam": 0}


def test_site_model_learns_spam_but_not_one_recipients_taste(site):
    site.train()
    scores = [site.run("score", input=make_newsletter(2)).stdout]
    for content in (make_newsletter(1), make_spam(20_000)):
        store = open_store(site.settings)
        service = TrainingService(site.settings, store, Principal.for_recipient(ERIN))
        service.submit_correction(content, "spam", source="digest")
        store.close()
        site.run("train")
        scores.append(site.run("score", input=make_newsletter(2)).stdout)
    assert scores[0] == scores[1]
    assert load_model(site.settings.model_path).spam_count == 301


def test_commands_add_list_and_remove_entries(site):
    site.run("deny", "add", "Garden.example", "--recipient", ERIN)
    assert [row["entry"] for row in site.run_json("deny", "list")] == ["garden.example"]
    assert "deny entry" in site.run("explain", "--recipient", ERIN, input=make_newsletter(1)).stdout
    site.run("deny", "remove", "garden.example", "--recipient", ERIN)
    site.run("allow", "import", "-", input="whitelist_from *@a.example")
    assert site.run_json("deny", "list") == []
    assert [row["entry"] for row in site.run_json("allow", "list")] == ["a.example"]


def test_spamassassin_import_reports_patterns_without_equivalent():
    text = """welcomelist_from *@*.a.example b@b.example c*@c.example # d@d.example
    whitelist_from_rcvd e@e.example relay.example
    unwhitelist_from b@b.example
    whitelist_to f@f.example
    blocklist_from g.example"""
    entries, warnings = convert_lists(text, "allow", "")
    assert [entry.pattern for entry in entries] == ["a.example", "e@e.example"]
    assert len(warnings) == 2
