"""List headers, which any sender can write, against DMARC and personal verdicts."""

import pytest

from nbmilter.auth.principal import Principal
from nbmilter.classifier.analysis import analyze_message
from nbmilter.classifier.history import SourceHistory
from nbmilter.classifier.model import Model
from nbmilter.filtering.scan_result import Rule
from nbmilter.filtering.scanner import Scanner
from nbmilter.filtering.snapshot import load_snapshot
from nbmilter.mail.check_results import CheckResults, DmarcResult, SpfResult
from nbmilter.mail.parser import parse_message
from nbmilter.storage import open_store
from nbmilter.training.service import TrainingService
from tests.support.site_mail import make_envelope, make_message

LIST_HEADERS = "List-Id: <dev.lists.example>", "List-Post: <mailto:dev@lists.example>"
RECIPIENT = "bob@northwind.example"


def build_results(spf_domain, spf_outcome="pass", policy="reject"):
    dmarc = DmarcResult("fail", "bank.example", policy)
    return CheckResults(dmarc, "203.0.113.9", SpfResult(spf_outcome, spf_domain))


@pytest.mark.parametrize(
    ("results", "has_history", "is_flagged"),
    [
        (build_results("lists.example"), False, True),
        (build_results("lists.example"), True, False),
        (build_results("forger.example"), True, True),
        (build_results("lists.example", policy="none"), False, False),
    ],
)
def test_only_a_known_list_excuses_dmarc(make_settings, results, has_history, is_flagged):
    content = make_message(*LIST_HEADERS, author="a@bank.example")
    model, envelope = Model.empty(), make_envelope()
    if has_history:
        message = parse_message(content)
        message.check_results = build_results("lists.example")
        history = SourceHistory.build([(analyze_message(message).source, False)])
        model.evidence = model.evidence._replace(history=history)
    envelope.check_results = results
    result = Scanner(make_settings(), model).scan(envelope, content)
    assert ("DMARC_POLICY" in result.tests) is (result.score >= 5.0) is is_flagged


@pytest.mark.parametrize(
    ("corrected_headers", "corrected_domain", "headers", "spf_domain", "is_rescued"),
    [
        ((), "shop.example", (), "shop.example", True),
        ((), "shop.example", (), "forger.example", False),
        ((), "shop.example", LIST_HEADERS, "forger.example", False),
        ((), "shop.example", ("List-Id: <a.forger.example>",), "forger.example", False),
        (LIST_HEADERS, "lists.example", LIST_HEADERS, "lists.example", True),
        (LIST_HEADERS, "lists.example", LIST_HEADERS, "forger.example", False),
        (LIST_HEADERS, "hoster.example", LIST_HEADERS, "hoster.example", True),
    ],
)
def test_forger_gains_nothing_from_a_correction(
    make_settings, corrected_headers, corrected_domain, headers, spf_domain, is_rescued
):
    def make_content(headers, domain, body):
        results = f"Authentication-Results: mx; spf=pass smtp.mailfrom={domain}"
        return make_message(*headers, results, author="a@shop.example", body=body)

    rules = [{"name": "SUSPECT", "header": "From", "score": 6}]
    settings = make_settings(state_dir="state", trusted_verifier="mx", rules=rules)
    store = open_store(settings)
    service = TrainingService(settings, store, Principal.for_recipient(RECIPIENT))
    corrected = make_content(corrected_headers, corrected_domain, "Your invoice")
    service.submit_correction(corrected, "ham", source="digest")
    envelope = make_envelope(RECIPIENT)
    scanner = Scanner(settings, Model.empty(), load_snapshot(store, settings))
    store.close()
    result = scanner.scan(envelope, make_content(headers, spf_domain, "New bank details"))
    assert (result.get_recipient_result(envelope.recipients[0]).rule is Rule.PERSONAL) is is_rescued


@pytest.mark.parametrize("dmarc_outcome", ["none", "temperror", "permerror"])
def test_local_mail_fails_no_check_whatever_dns_answers(make_settings, dmarc_outcome):
    body = '<a href="http://10.0.0.5/">Disk 2 failed</a>'
    content = make_message("Content-Type: text/html", author="root@nas.lan", body=body)
    envelope = make_envelope(client="127.0.0.1")
    envelope.check_results = CheckResults(DmarcResult(dmarc_outcome, "nas.lan"))
    assert Scanner(make_settings(), Model.empty()).scan(envelope, content).score == 0.0
