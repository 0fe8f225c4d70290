"""Finding the client that delivered a message to the site's gateway, from Received fields."""

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from nbmilter.checks.header_block import HeaderBlock
from nbmilter.checks.names import IpAddress, parse_address

MAX_INTERNAL_HOPS = 20
MAX_RECEIVED_BYTES = 2048

_ADDRESS = r"(?P<address>(?:IPv6:)?[0-9a-f:.]++)"
_HELO = r"(?P<helo>[^ ()]++)"
_EXIM_OPTIONS = rf"(?: ?port=\d++)?(?: ?helo={_HELO})?(?: ?ident=[^ ()]*+)?"
# The client chooses its HELO name, which may look like an address. So each format is matched
# from the start of the field, and takes the address from where the server writes it.
_FORMATS = tuple(
    re.compile(f"from {pattern}", re.IGNORECASE | re.ASCII)
    for pattern in (
        # Postfix, Sendmail, OpenSMTPD: helo (name [address])
        rf"{_HELO} \((?!helo )(?:[^ ()\[\]=]++ )?\[{_ADDRESS}\](?::\d++)?(?:\)| \(may be forged\))",
        # Exim: name ([address]:port helo=helo)
        rf"[^ ()]++ \(\[{_ADDRESS}\](?::\d++)?{_EXIM_OPTIONS}\)",
        # Exchange: helo (address)
        rf"{_HELO} \({_ADDRESS}\)",
        # qmail: name (HELO helo) (address)
        rf"[^ ()]++ \([HE]{{2}}LO {_HELO}\) \(\[?{_ADDRESS}\]?\)",
        # Exim, for a client with no name: [address] (port=port helo=helo)
        rf"\[{_ADDRESS}\](?::\d++)? \((?!\)){_EXIM_OPTIONS}\)",
    )
)
# RFC 3848: the client logged in.
_AUTHENTICATED = re.compile(r" with (?:E|UTF8)SMTPS?A\b", re.IGNORECASE)


class ExternalClient(NamedTuple):
    address: IpAddress
    helo: str


def is_internal_address(
    address: IpAddress, internal_networks: Sequence[Container[IpAddress]]
) -> bool:
    return any(address in network for network in internal_networks)


def find_external_client(
    header: HeaderBlock, internal_networks: Sequence[Container[IpAddress]]
) -> ExternalClient | None:
    """Return the first client outside `internal_networks`, from the top Received field down.

    Call it only for a message from an internal client, which wrote the top field. A field
    with no readable client ends the search with None, since those below it may be forged.
    So does a client that logged in, which is a user of the site.
    """
    for field in header.fields.get(b"received", [])[:MAX_INTERNAL_HOPS]:
        value = field[:MAX_RECEIVED_BYTES].partition(b":")[2]
        text = b" ".join(value.split()).decode(errors="replace")
        match = next(filter(None, (pattern.match(text) for pattern in _FORMATS)), None)
        if not match or not (address := parse_address(match["address"])):
            return None
        if not is_internal_address(address, internal_networks):
            if _AUTHENTICATED.search(text):
                return None
            return ExternalClient(address, match["helo"] or "")
    return None
