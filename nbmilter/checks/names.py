"""Validation of the domain names and IP addresses that the checks take from senders."""

import functools
import ipaddress
import re

lazy import idna

type IpAddress = ipaddress.IPv4Address | ipaddress.IPv6Address
type IpNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network

MAX_NAME_LENGTH = 253
_MAX_ADDRESS_LENGTH = 64
_DOMAIN = re.compile(r"[a-z0-9_-]{1,63}+(?:\.[a-z0-9_-]{1,63}+)*+")


def normalize_domain(text: str) -> str:
    """Return `text` as lower-case A-labels without a trailing dot, or "" if it is no domain."""
    if len(text) > MAX_NAME_LENGTH + 1:
        return ""
    if not text.isascii():
        try:
            text = idna.encode(text, uts46=True).decode()
        except ValueError:
            return ""
    text = text.lower().removesuffix(".")
    return text if len(text) <= MAX_NAME_LENGTH and _DOMAIN.fullmatch(text) else ""


def parse_address(text: str) -> IpAddress | None:
    """Parse an address, with or without "IPv6:". An IPv4-mapped address becomes IPv4."""
    return _parse_address(text) if len(text) <= _MAX_ADDRESS_LENGTH else None


@functools.lru_cache(maxsize=4096)
def _parse_address(text: str) -> IpAddress | None:
    try:
        address = ipaddress.ip_address(text.lower().removeprefix("ipv6:").partition("%")[0])
    except ValueError:
        return None
    return (
        (address.ipv4_mapped or address) if isinstance(address, ipaddress.IPv6Address) else address
    )


def get_address_labels(address: IpAddress) -> list[str]:
    """Return the octets of an IPv4 `address` or the nibbles of an IPv6 one, in network order."""
    return list(map(str, address.packed) if address.version == 4 else address.packed.hex())


def format_reversed_address(address: IpAddress) -> str:
    """Return the labels that precede the zone in a PTR or DNS list query for `address`."""
    return ".".join(reversed(get_address_labels(address)))
