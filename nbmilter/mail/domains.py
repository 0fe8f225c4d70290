"""Host names in IDNA form, and by the Public Suffix List."""

from contextlib import suppress
from functools import cache, lru_cache

lazy import idna
lazy from publicsuffixlist import PublicSuffixList

MAX_HOST_CHARACTERS = 253
MAX_LABEL_CHARACTERS = 63

_ACE_PREFIX = "xn--"


def normalize_host(host: str) -> str:
    """Return `host` in lowercase IDNA (ASCII) form, without a final dot. Never raises."""
    if not host.isascii() and len(host) <= MAX_HOST_CHARACTERS:
        # `idna.encode` would reject hosts that browsers open, such as those with emoji.
        with suppress(UnicodeError):
            labels = idna.uts46_remap(host, std3_rules=False).split(".")
            host = ".".join(map(_encode_label, labels))
    return host.lower().rstrip(".")


def decode_host(host: str) -> str:
    """Return the lowercase `host` with its IDNA labels in Unicode. Invalid labels are unchanged."""
    return ".".join(map(_decode_label, host.split("."))) if _ACE_PREFIX in host else host


@lru_cache(maxsize=8192)
def get_organizational_domain(host: str) -> str:
    """Return the registered domain of `host`, or `host` itself if it has none, in IDNA form."""
    host = normalize_host(host)
    # An IPv4 address has no suffix.
    domain = None if host[-1:].isdigit() else _load_suffix_list().privatesuffix(decode_host(host))
    return ".".join(host.split(".")[-1 - domain.count(".") :]) if domain else host


@lru_cache(maxsize=8192)
def has_public_suffix(host: str) -> bool:
    """Return whether `host` is below a suffix under which domains can be registered."""
    host = decode_host(normalize_host(host))
    return _load_suffix_list().privatesuffix(host, accept_unknown=False) is not None


def _encode_label(label: str) -> str:
    if label.isascii() or len(label) > MAX_LABEL_CHARACTERS:
        return label
    return _ACE_PREFIX + label.encode("punycode").decode()


def _decode_label(label: str) -> str:
    if label.startswith(_ACE_PREFIX) and len(label) <= MAX_LABEL_CHARACTERS:
        with suppress(UnicodeError):
            decoded = label.removeprefix(_ACE_PREFIX).encode("ascii").decode("punycode")
            decoded.encode()  # Raises for a surrogate.
            return label if decoded.isascii() else decoded
    return label


@cache
def _load_suffix_list() -> PublicSuffixList:
    # Encoding the list's Unicode entries would take three quarters of the load time.
    return PublicSuffixList(accept_encoded_idn=False)
