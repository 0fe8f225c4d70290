"""The value types of the settings file. Each constructor parses text, or raises ValueError."""

import ipaddress
import re
from typing import Annotated, ClassVar, Self

from msgspec import Meta, Struct


class Section(Struct, frozen=True, kw_only=True):
    """A mapping in the settings file. `describe_setting` documents a key for the reference."""


class KeyConflictError(ValueError):
    """Raised by a section's `__post_init__`. The loader reports the line of `key`."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


def describe_setting(text: str) -> Meta:
    return Meta(description=text)


Count = Annotated[int, Meta(ge=1)]
Score = Annotated[float, Meta(gt=0, le=10)]


class Quantity(int):
    """An integer in the smallest of UNITS, parsed from a number with any of them."""

    UNITS: ClassVar[dict[str, int]]
    EXAMPLE: ClassVar[str]

    def __new__(cls, text: str) -> Self:
        match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-zA-Z]*)", str(text))
        factors = {unit.lower(): factor for unit, factor in cls.UNITS.items()}
        if not match or match[2].lower() not in factors:
            units = ", ".join(filter(None, cls.UNITS))
            raise ValueError(f"write a number and a unit ({units}), such as {cls.EXAMPLE}")
        value = round(float(match[1]) * factors[match[2].lower()])
        if value < 1:
            raise ValueError(f"write more than zero, such as {cls.EXAMPLE}")
        return super().__new__(cls, value)

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.format_with_unit(),)

    def format_with_unit(self) -> str:
        unit = next(unit for unit, factor in self.UNITS.items() if self % factor == 0)
        return f"{self // self.UNITS[unit]}{unit}"


class Duration(Quantity):
    """Seconds."""

    UNITS: ClassVar = {"d": 86400, "h": 3600, "m": 60, "s": 1}
    EXAMPLE = "30d"


class Lifetime(Duration):
    """A retention period in seconds. It has no unit `m`, since users mean months by `6m`."""

    UNITS: ClassVar = {"d": 86400, "h": 3600, "s": 1}


class Size(Quantity):
    """Bytes."""

    UNITS: ClassVar = {"GB": 2**30, "MB": 2**20, "KB": 2**10, "B": 1, "": 1}
    EXAMPLE = "50MB"


class _ComparedAsText:
    """Base class of values that are equal if their string forms are."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ComparedAsText) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


class Address(_ComparedAsText):
    """A TCP address: `HOST:PORT`, `[IPV6]:PORT`, or a bare port, which means loopback."""

    def __init__(self, text: str) -> None:
        name = r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?"
        match = re.fullmatch(rf"(?:inet:)?(?:\[([\w:.%]+)\]:|({name}):)?([0-9]{{1,5}})", text)
        if not match or not 0 < int(match[3]) < 65536:
            raise ValueError("write HOST:PORT, such as 127.0.0.1:10025 or [::1]:10025")
        host = match[1] or match[2]
        self.host = "127.0.0.1" if host in (None, "localhost") else str(host)
        self.port = int(match[3])

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class SocketAddress(Address):
    """A TCP address, or `unix:/PATH`."""

    def __init__(self, text: str) -> None:
        path = text.removeprefix("unix:")
        self.path = path if path.startswith("/") else None
        if self.path is None:
            super().__init__(text)

    def __str__(self) -> str:
        return f"unix:{self.path}" if self.path else super().__str__()


class Network(_ComparedAsText):
    """An IP address, or a network in CIDR form."""

    def __init__(self, text: str) -> None:
        self.range = ipaddress.ip_network(text.replace("[", "").replace("]", ""))

    def __contains__(self, address: str) -> bool:
        try:
            return ipaddress.ip_address(address) in self.range
        except ValueError:
            return False

    def __str__(self) -> str:
        return str(self.range)


LOOPBACK_NETWORKS = (Network("127.0.0.0/8"), Network("::1"))


class AddressOrDomain(str):
    """An email address or a domain, in lower case."""

    def __new__(cls, text: str) -> Self:
        name = text.lower().removeprefix("*").removeprefix("@").removeprefix(".")
        if not re.fullmatch(r"([^\s<>@*]+@)?[\w-]+(\.[\w-]+)*", name):
            raise ValueError("write an address such as sales@example.org, or a domain")
        return super().__new__(cls, name)
