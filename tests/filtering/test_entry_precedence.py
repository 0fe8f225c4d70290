"""Recipients' entries and DNS failures, against an administrator's deny entries."""

import time
from contextlib import closing

import pytest

from nbmilter.auth.principal import Principal
from nbmilter.classifier.model import Model
from nbmilter.filtering.policy import decide_actions
from nbmilter.filtering.preference_service import PreferenceService
from nbmilter.filtering.scanner import Scanner
from nbmilter.filtering.snapshot import load_snapshot
from nbmilter.mail.correspondence import OutgoingMessage
from nbmilter.storage import open_store
from tests.support.site_mail import make_envelope, make_message

USER, AUTHOR = "bob@northwind.example", "news@shop.example"
ADMINISTRATOR = Principal.for_administrator("root")


@pytest.mark.parametrize("deny_scope", [None, "", "northwind.example"])
@pytest.mark.parametrize("outcome", ["pass", "temperror"])
@pytest.mark.parametrize("principal", [ADMINISTRATOR, Principal.for_recipient(USER)])
def test_only_an_administrator_makes_an_exception_to_a_deny_entry(
    make_settings, deny_scope, outcome, principal
):
    deny_entries = ["shop.example"] if deny_scope is None else []
    settings = make_settings(state_dir="state", trusted_verifier="mx", deny=deny_entries)
    with closing(open_store(settings)) as store:
        if deny_scope is not None:
            service = PreferenceService(settings, store, ADMINISTRATOR)
            service.add_entry("deny", "shop.example", deny_scope)
        PreferenceService(settings, store, principal).add_entry("allow", AUTHOR, USER)
        scanner = Scanner(settings, Model.empty(), load_snapshot(store, settings))
    envelope = make_envelope(USER)
    result = scanner.scan(envelope, make_message(author=AUTHOR, outcome=outcome))
    decision = decide_actions(result, envelope.recipients, scanner)
    assert bool(decision.deliveries) is principal.is_administrator


@pytest.mark.parametrize("scope", ["", "northwind.example", USER])
@pytest.mark.parametrize("outcome", ["temperror", "fail"])
def test_dns_failure_does_not_quarantine_an_allowed_exception(make_settings, scope, outcome):
    settings = make_settings(state_dir="state", trusted_verifier="mx")
    with closing(open_store(settings)) as store:
        service = PreferenceService(settings, store, ADMINISTRATOR)
        service.add_entry("deny", "shop.example", scope)
        service.add_entry("allow", AUTHOR, scope)
        scanner = Scanner(settings, Model.empty(), load_snapshot(store, settings))
    envelope = make_envelope(USER)
    result = scanner.scan(envelope, make_message(author=AUTHOR, outcome=outcome))
    decision = decide_actions(result, envelope.recipients, scanner)
    assert bool(decision.quarantines) is (outcome == "fail")


@pytest.mark.parametrize("outcome", ["temperror", "fail"])
def test_dns_failure_does_not_quarantine_a_correspondent(make_settings, outcome):
    rules = [{"name": "SUSPECT", "header": "From", "score": 9}]
    settings = make_settings(state_dir="state", trusted_verifier="mx", rules=rules)
    with closing(open_store(settings)) as store:
        outgoing = OutgoingMessage((USER,), (), (AUTHOR,), "sent@pc", "", time.time())
        store.correspondents.record_messages([outgoing])
        scanner = Scanner(settings, Model.empty(), load_snapshot(store, settings))
    envelope = make_envelope(USER, "carol@northwind.example")
    result = scanner.scan(envelope, make_message(author=AUTHOR, outcome=outcome))
    (quarantine,) = decide_actions(result, envelope.recipients, scanner).quarantines
    assert quarantine.recipients == envelope.recipients[outcome == "temperror" :]
