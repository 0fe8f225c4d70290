"""Settings of the listeners (the SMTP proxy and the milter) and their limits."""

from pathlib import Path
from typing import Annotated, Literal

from nbmilter.config.values import (
    LOOPBACK_NETWORKS,
    Address,
    Count,
    Duration,
    KeyConflictError,
    Network,
    Section,
    Size,
    SocketAddress,
    describe_setting,
)

_MIN_MESSAGE_SIZE = Size("64KB")  # RFC 5321 section 4.5.3.1.7.
_DEFAULT_PROXY_UPSTREAM = Address("127.0.0.1:10026")
_DEFAULT_UPSTREAM_SOCKET = Path("/var/spool/postfix/public/nbmilter-smtpd")
_DEFAULT_REINJECTION_PORT = 925  # Below 1024, so that only root can listen on it.


class ProxySettings(Section, frozen=True):
    listen: Annotated[Address, describe_setting("The address on which the SMTP proxy listens.")] = (
        Address("127.0.0.1:10025")
    )
    upstream: Annotated[
        Address,
        describe_setting(
            "The Postfix listener to which the proxy delivers filtered and released mail."
        ),
    ] = _DEFAULT_PROXY_UPSTREAM
    upstream_socket: Annotated[
        Path | None,
        describe_setting(
            "A Unix socket in Postfix's `public` directory, which a front proxy tries before "
            f"`proxy.upstream`. Unset means {_DEFAULT_UPSTREAM_SOCKET} while `proxy.upstream` "
            "has its default."
        ),
    ] = None
    placement: Annotated[
        Literal["before-queue", "after-queue", "front"] | None,
        describe_setting(
            "The proxy's position relative to Postfix. Unset means before-queue, and requires "
            "a loopback address in `proxy.listen`."
        ),
    ] = None
    trusted_clients: Annotated[
        tuple[Network, ...],
        describe_setting(
            "The Postfix hosts that may connect to the proxy. A front proxy accepts every client."
        ),
    ] = LOOPBACK_NETWORKS
    upstream_timeout: Annotated[
        Duration,
        describe_setting(
            "How long the proxy waits for a reply from Postfix before it answers 451."
        ),
    ] = Duration("90s")
    ignore_access_lookups: Annotated[
        tuple[str, ...],
        describe_setting(
            "Access tables and policy services, written as in main.cf, that `postfix-config` "
            "and `doctor` accept with a before-queue proxy although they may return DISCARD, "
            "HOLD, REDIRECT, FILTER or BCC."
        ),
    ] = ()
    pass_client_by: Annotated[
        Literal["proxy-protocol", "xclient"] | None,
        describe_setting(
            "How a front proxy passes the client's address to Postfix. Unset means "
            "proxy-protocol if `proxy.upstream` is on loopback, and xclient otherwise."
        ),
    ] = None
    tls_certificate: Annotated[
        Path | None,
        describe_setting("A PEM certificate chain, which enables STARTTLS on a front proxy."),
    ] = None
    tls_key: Annotated[
        Path | None,
        describe_setting(
            "The PEM private key for `proxy.tls_certificate`, if that file does not contain it."
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.placement is None and not self.listen.is_loopback:
            raise KeyConflictError(
                "listen",
                "listening beyond loopback needs a placement, because a plain relay in front of "
                "Postfix is an open relay. Add `placement: front` for port 25, or "
                "`placement: before-queue` or `after-queue` with `trusted_clients`",
            )
        if self.listen == self.upstream:
            raise KeyConflictError(
                "upstream", "this is the proxy's own address, so mail would loop"
            )
        if self.placement != "front" and any(
            network.range.prefixlen == 0 for network in self.trusted_clients
        ):
            raise KeyConflictError(
                "trusted_clients",
                "trusting every address makes an open relay. List the Postfix hosts, or use "
                "`placement: front`",
            )
        if self.tls_certificate and self.placement != "front":
            raise KeyConflictError("tls_certificate", "only `placement: front` offers STARTTLS")
        if self.upstream_socket and self.placement != "front":
            raise KeyConflictError("upstream_socket", "only `placement: front` uses this socket")
        if self.upstream_socket and self.upstream_socket.parent.name != "public":
            raise KeyConflictError(
                "upstream_socket",
                "Postfix creates the socket in the `public` directory of its queue_directory. "
                f"Write a path such as {_DEFAULT_UPSTREAM_SOCKET}",
            )
        if self.tls_key and not self.tls_certificate:
            raise KeyConflictError("tls_key", "a key needs a `tls_certificate`")

    @property
    def may_refuse(self) -> bool:
        """Whether a 5xx reaches the sender's SMTP session. After the queue it causes a bounce."""
        return self.placement != "after-queue"

    @property
    def effective_upstream_socket(self) -> Path | None:
        uses_default = self.placement == "front" and self.upstream == _DEFAULT_PROXY_UPSTREAM
        return self.upstream_socket or (_DEFAULT_UPSTREAM_SOCKET if uses_default else None)

    @property
    def uses_xclient(self) -> bool:
        if self.pass_client_by:
            return self.pass_client_by == "xclient"
        # Postfix accepts a PROXY header from any client, so anyone who reaches the port could
        # relay.
        return not self.upstream.is_loopback


class MilterSettings(Section, frozen=True):
    listen: Annotated[
        SocketAddress,
        describe_setting("The address on which the milter listens: HOST:PORT or unix:/PATH."),
    ] = SocketAddress("127.0.0.1:8891")
    upstream: Annotated[
        Address,
        describe_setting("Postfix's regular SMTP listener, to which the milter sends digests."),
    ] = Address("127.0.0.1:25")
    reinjection: Annotated[
        Address | None,
        describe_setting(
            "The Postfix listener that accepts released mail, from nbmilter only. Unset means "
            f"port {_DEFAULT_REINJECTION_PORT} on the host of `milter.upstream`."
        ),
    ] = None
    trusted_clients: Annotated[
        tuple[Network, ...],
        describe_setting("The Postfix hosts that may connect to the milter over TCP."),
    ] = LOOPBACK_NETWORKS

    def __post_init__(self) -> None:
        if self.reinjection_address in (self.upstream, self.listen):
            raise KeyConflictError(
                "reinjection",
                f"{self.reinjection_address} is also `upstream` or `listen`. Set `reinjection` "
                "to an unused port",
            )

    @property
    def reinjection_address(self) -> Address:
        host = str(self.upstream).rpartition(":")[0]
        return self.reinjection or Address(f"{host}:{_DEFAULT_REINJECTION_PORT}")


class Limits(Section, frozen=True):
    message_size: Annotated[
        Size,
        describe_setting(
            "The maximum message size. Larger mail gets 552, except with an after-queue "
            "proxy. Keep it above Postfix's message_size_limit."
        ),
    ] = Size("128MB")
    recipients: Annotated[
        Count,
        describe_setting(
            "The maximum number of recipients per message on a front proxy. Further "
            "recipients get 452, and the sender retries them."
        ),
    ] = 1000
    connections: Annotated[
        Count,
        describe_setting(
            "The maximum number of open connections per worker. Further connections get 421."
        ),
    ] = 2000
    connections_per_client: Annotated[
        Count,
        describe_setting(
            "The maximum number of open connections from one IP address to a front proxy, per "
            "worker."
        ),
    ] = 50
    idle_time: Annotated[
        Duration, describe_setting("The idle timeout for clients of a front proxy.")
    ] = Duration("5m")
    errors: Annotated[
        Count,
        describe_setting(
            "The number of refused commands after which a front proxy closes the connection."
        ),
    ] = 20

    def __post_init__(self) -> None:
        if self.message_size < _MIN_MESSAGE_SIZE:
            raise KeyConflictError(
                "message_size",
                f"{self.message_size} bytes would bounce ordinary mail. Write a size such as 50MB",
            )
