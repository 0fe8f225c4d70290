"""Tracks a worker's open connections, for connection limits and graceful shutdown."""

import asyncio
import ipaddress
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Protocol

from nbmilter.config.values import Network


class Connection(Protocol):
    def close_if_idle(self) -> None: ...


class ConnectionRegistry:
    def __init__(self) -> None:
        self.is_stopping = False
        self._client_addresses: dict[Connection, str] = {}
        self._connection_counts: Counter[str] = Counter()

    def try_register(
        self, connection: Connection, client: str, limit: int, client_limit: int
    ) -> bool:
        """Register `connection`, unless `limit` or the `client_limit` of `client` is reached."""
        if len(self._client_addresses) >= limit or self._connection_counts[client] >= client_limit:
            return False
        self._client_addresses[connection] = client
        self._connection_counts[client] += 1
        return True

    def unregister(self, connection: Connection) -> None:
        if (client := self._client_addresses.pop(connection, None)) is not None:
            self._connection_counts[client] -= 1
            if not self._connection_counts[client]:
                del self._connection_counts[client]

    async def drain(self) -> None:
        """Close each connection as soon as it has no transaction in progress."""
        self.is_stopping = True
        while self._client_addresses:
            for connection in list(self._client_addresses):
                connection.close_if_idle()
            await asyncio.sleep(0.05)


def normalize_ip_address(address: str) -> str:
    """Return `address` without its zone ID, and as IPv4 if it is an IPv4-mapped IPv6 address."""
    if ":" not in address:
        return address
    parsed = ipaddress.IPv6Address(address.partition("%")[0])
    return str(parsed.ipv4_mapped or parsed)


class TrustedClients:
    def __init__(self, networks: Iterable[Network]) -> None:
        self.includes = lru_cache(256)(lambda address: any(address in n for n in networks))
