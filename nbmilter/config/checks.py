"""The settings of the sender checks."""

import ipaddress
from contextlib import suppress
from typing import Annotated, Literal

from nbmilter.config.dns_lists import DnsList, create_dns_list
from nbmilter.config.values import (
    LOOPBACK_NETWORKS,
    Address,
    Duration,
    KeyConflictError,
    Network,
    Section,
    describe_setting,
)

MAX_TIMEOUT_SECONDS = 30


class ResolverAddress(Address):
    """The IP address of a DNS server. The port defaults to 53."""

    def __init__(self, text: str) -> None:
        with suppress(ValueError):
            text = f"[{ipaddress.ip_address(text)}]:53"
        try:
            super().__init__(text)
            ipaddress.ip_address(self.host)
        except ValueError:
            raise ValueError("write an IP address, such as 127.0.0.1 or [::1]:5353") from None


class DnsListEntry(Section, frozen=True):
    zone: Annotated[
        str,
        describe_setting(
            "A preset, such as spamhaus-zen, or a DNS zone, in which {key} stands for `key`."
        ),
    ] = ""
    key: Annotated[str | None, describe_setting("The access key of a subscription.")] = None
    subject: Annotated[
        Literal["address", "domain"] | None,
        describe_setting(
            "Whether the list has client addresses or link domains. Unset means the preset's "
            "kind, or address."
        ),
    ] = None
    action: Annotated[
        Literal["block", "allow"] | None,
        describe_setting("What a listing means. Unset means the preset's meaning, or block."),
    ] = None

    def __post_init__(self) -> None:
        try:
            self.create_list()
        except ValueError as error:
            raise KeyConflictError("zone", str(error)) from None

    @classmethod
    def infer_key(cls, text: str) -> str:
        """Return the key for an entry that is written as the scalar `text`."""
        return "zone"

    def create_list(self) -> DnsList:
        return create_dns_list(self.zone, key=self.key, subject=self.subject, action=self.action)


class CheckSettings(Section, frozen=True):
    enabled: Annotated[
        bool, describe_setting("Whether to check incoming mail, which makes DNS queries.")
    ] = True
    resolver: Annotated[
        ResolverAddress | None,
        describe_setting("The recursive DNS server. Unset means those in /etc/resolv.conf."),
    ] = None
    timeout: Annotated[
        Duration,
        describe_setting("The longest wait for DNS after the end of a message, up to 30s."),
    ] = Duration("4s")
    dnsbl: Annotated[
        tuple[DnsListEntry, ...],
        describe_setting("DNS block lists and allow lists of client addresses or link domains."),
    ] = ()
    list_servers: Annotated[
        tuple[Network, ...],
        describe_setting(
            "The internal hosts that run your mailing lists, whose posts are not checked again. "
            "Never a gateway."
        ),
    ] = LOOPBACK_NETWORKS

    def __post_init__(self) -> None:
        if self.timeout > MAX_TIMEOUT_SECONDS:
            raise KeyConflictError("timeout", f"write at most {MAX_TIMEOUT_SECONDS}s")
