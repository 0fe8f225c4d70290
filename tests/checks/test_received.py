from ipaddress import ip_address, ip_network

import pytest

from nbmilter.checks.header_block import parse_header_block
from nbmilter.checks.received import find_external_client

FORGED = "from partner.example (partner.example [198.51.100.1])"


def find_client(*clauses):
    text = "".join(f"Received: {clause}\r\n\tby mx.example.org; date\r\n" for clause in clauses)
    return find_external_client(parse_header_block(text.encode()), [ip_network("10.0.0.0/8")])


@pytest.mark.parametrize(
    ("clause", "address", "helo"),
    [
        ("from helo.example (name.example [192.0.2.1])", "192.0.2.1", "helo.example"),
        ("from helo.example\r\n\t(unknown [IPv6:2001:db8::1])", "2001:db8::1", "helo.example"),
        ("from [10.0.0.1] (unknown [192.0.2.1])", "192.0.2.1", "[10.0.0.1]"),
        ('from a (b [192.0.2.1]) (Client CN "[10.0.0.1]")', "192.0.2.1", "a"),
        ("from a (user@b [192.0.2.1] (may be forged))", "192.0.2.1", "a"),
        ("from a ([192.0.2.1])", "192.0.2.1", "a"),
        ("from name ([192.0.2.1]:4321 helo=[10.0.0.1])", "192.0.2.1", "[10.0.0.1]"),
        ("from [192.0.2.1] (helo=[10.0.0.1])", "192.0.2.1", "[10.0.0.1]"),
        ("from [192.0.2.1] (port=4321 helo=a)", "192.0.2.1", "a"),
        ("from a (192.0.2.1)", "192.0.2.1", "a"),
        ("from unknown (HELO [10.0.0.1]) (192.0.2.1)", "192.0.2.1", "[10.0.0.1]"),
    ],
)
def test_first_external_hop_is_the_client(clause, address, helo):
    client = find_client("from gateway (gateway [10.0.0.2])", clause, FORGED)
    assert client == (ip_address(address), helo)


@pytest.mark.parametrize("clause", ["", "from unknown", "from a (b [999.0.0.1])"])
def test_unreadable_field_ends_the_search(clause):
    assert find_client(clause, FORGED) is None
