"""Sender checks through real Postfix and a real DNS server, in every placement."""

import email
import re

import pytest

from nbmilter.classifier.analysis import analyze_message
from nbmilter.demo.sample import compose_message
from nbmilter.diagnostics.dns_checks import check_dns
from nbmilter.storage import open_store
from tests.support.basics import wait_until
from tests.support.deployment import PLACEMENTS, UNTRUSTED_CLIENT_IP, start_deployment
from tests.support.dns import DkimSigner, DnsServer, SilentDnsServer
from tests.support.mail import make_gtube

AUTHSERV_ID = "mx.site.example"
AUTHOR = "billing@partner.example"
OTHER_CLIENT_IP, GATEWAY_IP = "127.0.0.3", "127.0.0.4"
SIGNER = DkimSigner("partner.example")
RECORDS = [
    SIGNER.record,
    ("partner.example", "TXT", f"v=spf1 ip4:{UNTRUSTED_CLIENT_IP} ip4:192.0.2.7 -all"),
    ("_dmarc.partner.example", "TXT", "v=DMARC1; p=reject"),
    ("a.root-servers.net", "A", "192.0.2.1"),
    *[(f"{name}.domains.example", "A", "127.0.0.2") for name in ("test", "listed.example")],
]
FOREIGN_HEADER = b"Authentication-Results: relay.example; dkim=none\r\n"
FORGED_HEADERS = (
    b"Authentication-Results: mx.site.example; dmarc=pass header.from=partner.example; x y z\r\n"
    + FOREIGN_HEADER
    + b"authentication-results: (a;b)\r\n MX.site.example; dkim=pass header.d=partner.example\r\n"
)


@pytest.fixture(scope="module")
def dns_server():
    with DnsServer(RECORDS) as server:
        yield server


@pytest.fixture(scope="module", params=PLACEMENTS)
def mx(request, tmp_path_factory, dns_server):
    dns_lists = [{"zone": "domains.example", "subject": "domain"}, "empty.example"]
    with start_deployment(
        request.param,
        tmp_path_factory.mktemp("site"),
        hostname=AUTHSERV_ID,
        trusted_verifier=AUTHSERV_ID,
        domains=["example.test"],
        internal_networks=[GATEWAY_IP],
        allow=["partner.example"],
        checks={"enabled": True, "resolver": dns_server.address, "dnsbl": dns_lists},
    ) as deployment:
        yield deployment


def send_message(mx, content, source=OTHER_CLIENT_IP, sender=AUTHOR):
    with mx.connect(source) as client:
        assert client.submit(content, sender=f"<{sender}>") == 250


def list_results_headers(content):
    values = email.message_from_bytes(content).get_all("Authentication-Results", [])
    return [" ".join(value.split()) for value in values]


@pytest.mark.parametrize("method", ["spf", "dkim", "gateway"])
def test_allowed_partner_is_delivered(mx, method):
    content = make_gtube(sender=AUTHOR)
    if method == "spf":
        send_message(mx, content, UNTRUSTED_CLIENT_IP)
    elif method == "dkim":
        send_message(mx, SIGNER.sign(content), sender="bounce@forwarder.example")
    else:
        received = b"Received: from out.partner.example (unknown [192.0.2.7]) by gateway\r\n"
        send_message(mx, received + content, GATEWAY_IP)
    (delivered,) = mx.pop_delivered()
    assert b"tests=ALLOWED" in delivered
    (header,) = list_results_headers(delivered)
    assert header.startswith(f"{AUTHSERV_ID};")
    expected = {"dmarc", "dkim" if method == "dkim" else "spf"}
    assert set(re.findall(r"(\w+)=pass", header)) == expected


def test_forgery_is_quarantined_and_released_without_forged_headers(mx):
    received = b"Received: from out.partner.example (unknown [192.0.2.7]) by gateway\r\n"
    send_message(mx, received + FORGED_HEADERS + make_gtube("Forged", AUTHOR))
    assert mx.pop_delivered() == []
    (quarantined,) = mx.list_quarantined()
    explanation = mx.site.run("explain", quarantined["id"]).stdout
    assert "allow entry partner.example matches, but the sender is not" in explanation
    assert "dmarc=fail" in explanation
    mx.site.run("quarantine", "release", quarantined["id"])
    (delivered,) = mx.pop_delivered()
    own, foreign = list_results_headers(delivered)
    assert "dmarc=fail" in own
    assert foreign == "relay.example; dkim=none"

    def read_trace():
        return mx.site.run("trace", quarantined["id"]).stdout

    wait_until(lambda: "the sender is not authenticated" in read_trace(), "the journal row")
    assert "spf=fail" in read_trace()


def test_message_from_a_mailbox_has_its_results_and_a_copied_header_has_none(mx, tmp_path):
    content = compose_message(AUTHOR, "Invoice", "See https://www.listed.example/", "invoice")
    send_message(mx, FORGED_HEADERS + SIGNER.sign(content))
    (delivered,) = mx.pop_delivered()
    own, foreign = list_results_headers(delivered)
    assert "dkim=pass" in own
    assert foreign == "relay.example; dkim=none"
    (tmp_path / "genuine").write_bytes(delivered)
    (tmp_path / "altered").write_bytes(delivered + b"New bank details\n")
    mx.site.configure(trusted_verifier=None)  # Not reloaded: it applies to this command only.
    scores = mx.site.run_subprocess("score", "--json", tmp_path / "genuine", tmp_path / "altered")
    mx.site.configure(trusted_verifier=AUTHSERV_ID)
    assert ['"ALLOWED"' in line for line in scores.stdout.splitlines()] == [True, False]
    mx.site.run("train", "--ham", tmp_path / "genuine", tmp_path / "altered")
    store = open_store(mx.site.settings)
    *_, (event, genuine), (_, altered) = store.samples.iter_accepted_messages()
    cached = dict(store.samples.content.iter_cached_features([event.fingerprint], AUTHSERV_ID))
    store.close()
    assert altered.check_results is None
    assert genuine.check_results.client_address == OTHER_CLIENT_IP
    assert [listing.domain for listing in genuine.check_results.listings] == ["listed.example"]
    assert cached[event.fingerprint] == analyze_message(genuine, AUTHSERV_ID).encode()


def test_internal_mail_does_not_fail_dmarc(mx):
    send_message(mx, compose_message(AUTHOR, "Report", "The job ran.", "report"), GATEWAY_IP)
    (delivered,) = mx.pop_delivered()
    assert "dmarc=none" in list_results_headers(delivered)[0]
    assert b"X-Spam-Flag" not in delivered


def test_doctor_checks_the_resolver_and_each_list(mx):
    output = "\n".join(finding.text for finding in check_dns(mx.site.settings.checks))
    assert f"the resolver {mx.site.settings.checks.resolver} answers" in output
    assert "domains.example passes its test entries" in output
    assert "empty.example fails its RFC 5782 test entries" in output


def test_allowed_sender_is_not_quarantined_while_dns_is_silent(mx):
    with SilentDnsServer() as server:
        mx.site.reload(checks={"resolver": server.address, "timeout": "1s"})
        send_message(mx, SIGNER.sign(make_gtube(sender=AUTHOR)))
        (delivered,) = mx.pop_delivered()
    assert "dmarc=temperror" in list_results_headers(delivered)[0]
    assert b"tests=GTUBE" in delivered
    assert mx.site.get_metric("nbmilter_not_held_total", reason="dns_failure") == 1
    assert mx.site.get_metric("nbmilter_dmarc_results_total", result="temperror") == 1
