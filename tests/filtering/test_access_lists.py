import pytest

from nbmilter.classifier.model import Model
from nbmilter.filtering.scanner import Scanner
from nbmilter.mail.envelope import Client, Envelope, EnvelopeAddress
from tests.support.mail import make_gtube

DMARC_PASS = (
    b"Authentication-Results: mx.site.example; dmarc=pass header.from=mail.shop.example\r\n"
)
OWN_DOMAIN = {"sender": "shop.example"}
UNAUTHENTICATED = {"unauthenticated": True}


@pytest.mark.parametrize(
    ("lists", "header", "expected"),
    [
        ({}, b"", "the GTUBE test string"),
        ({"deny": ["shop.example"]}, b"", "deny entry shop.example"),
        ({"deny": ["hop.example"]}, b"", "the GTUBE test string"),
        ({"deny": ["Bounces@Relay.example"]}, b"", "deny entry bounces@relay.example"),
        ({"allow": ["shop.example"]}, b"", "the GTUBE test string"),
        ({"allow": ["shop.example"]}, DMARC_PASS, "allow entry shop.example"),
        (
            {"allow": ["shop.example"]},
            DMARC_PASS.replace(b"mx.site", b"other"),
            "the GTUBE test string",
        ),
        (
            {"allow": ["shop.example"], "trusted_verifier": None},
            DMARC_PASS,
            "the GTUBE test string",
        ),
        ({"allow": ["relay.example"]}, DMARC_PASS, "the GTUBE test string"),
        (
            {"allow": [{"sender": "shop.example"} | UNAUTHENTICATED]},
            b"",
            "allow entry shop.example",
        ),
        (
            {"allow": ["shop.example"], "deny": ["shop.example"]},
            DMARC_PASS,
            "deny entry shop.example",
        ),
        (
            {"allow": ["mail.shop.example"], "deny": ["shop.example"]},
            DMARC_PASS,
            "allow entry mail.shop.example",
        ),
        (
            {"allow": ["news@mail.shop.example"], "deny": ["mail.shop.example", "192.0.2.7"]},
            DMARC_PASS,
            "allow entry news@mail.shop.example",
        ),
        ({"allow": ["192.0.2.0/24"], "deny": ["shop.example"]}, b"", "deny entry shop.example"),
        ({"allow": ["192.0.2.0/24"], "deny": ["192.0.0.0/8"]}, b"", "allow entry 192.0.2.0/24"),
        ({"deny": [OWN_DOMAIN | {"except_networks": "192.0.2.7"}]}, b"", "the GTUBE test string"),
        ({"deny": [OWN_DOMAIN | {"except_networks": "192.0.2.8"}]}, b"", "deny entry shop.example"),
        (
            {"deny": [OWN_DOMAIN | {"except_networks": "192.0.2.7"}, "relay.example"]},
            b"",
            "deny entry relay.example",
        ),
        ({"allow": ["2001:db8::/32", "192.0.3.0/24"]}, b"", "the GTUBE test string"),
    ],
)
def test_most_specific_list_entry_applies(make_settings, lists, header, expected):
    settings = make_settings(**{"trusted_verifier": "mx.site.example"} | lists)
    content = header + make_gtube(sender="News@mail.shop.example")
    envelope = Envelope(
        EnvelopeAddress.parse("<bounces@relay.example>"), client=Client("192.0.2.7")
    )
    result = Scanner(settings, Model.empty()).scan(envelope, content)
    assert (result.reason, result.score) == (expected, 0 if "allow" in expected else 10)
