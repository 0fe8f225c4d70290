"""The SMTP listeners of the local Postfix, each with its effective parameters."""

import re
import socket
from dataclasses import dataclass
from pathlib import Path

from nbmilter.config.postfix_syntax import split_list
from nbmilter.config.root import Settings
from nbmilter.config.values import Address, SocketAddress
from nbmilter.delivery.routes import REINJECTION_DAEMON_NAME
from nbmilter.postfix.postconf import read_parameters, run_postconf

_SMTP_PORT = 25


@dataclass(frozen=True)
class PostfixListener:
    name: str  # The first column in master.cf.
    address: Address  # Where a client on this machine connects.
    parameters: dict[str, str]  # main.cf with the service's -o options, and $names expanded.
    expects_proxy_protocol: bool = False


def read_listeners() -> list[PostfixListener]:
    """Return the TCP services that run smtpd, directly or behind postscreen, in file order."""
    services = [line.split() for line in (run_postconf("-M") or "").splitlines()]
    overrides = (run_postconf("-P") or "").splitlines()

    def read_service_parameters(prefix: str) -> dict[str, str]:
        options = (line.removeprefix(prefix) for line in overrides if line.startswith(prefix))
        return read_parameters(*options)

    listeners = []
    for name, service_type, *_, program in (columns[:8] for columns in services):
        if service_type != "inet" or program not in ("smtpd", "postscreen"):
            continue
        parameters = read_service_parameters(f"{name}/inet/")
        if address := _resolve_address(name, parameters):
            is_proxied = bool(parameters.get(f"{program}_upstream_proxy_protocol"))
            if program == "postscreen":
                parameters = read_service_parameters(f"{parameters['smtpd_service_name']}/pass/")
            listeners.append(PostfixListener(name, address, parameters, is_proxied))
    return listeners


def format_endpoint(address: Address) -> str:
    """Return the part of `address` that is in every Postfix notation: `:PORT` or file name."""
    if isinstance(address, SocketAddress) and address.path:
        return Path(address.path).name
    return f":{address.port}"


def has_endpoint(value: str, endpoint: str) -> bool:
    """Return whether the parameter value `value` has an address that ends in `endpoint`."""
    return bool(re.search(rf"{re.escape(endpoint)}(?![^\s,}}])", value))


def get_expected_hooks(settings: Settings) -> dict[str, str]:
    """Map each Postfix parameter that must pass mail to nbmilter to the endpoint that it names."""
    hooks = {}
    if (proxy := settings.effective_proxy) and proxy.placement != "front":
        name = "content_filter" if proxy.placement == "after-queue" else "smtpd_proxy_filter"
        hooks[name] = format_endpoint(proxy.listen)
    if settings.milter:
        hooks["smtpd_milters"] = format_endpoint(settings.milter.listen)
    return hooks


def find_hooks(listener: PostfixListener, settings: Settings) -> list[str]:
    """Return the names of the parameters by which `listener` passes mail to nbmilter."""
    return [
        name
        for name, endpoint in get_expected_hooks(settings).items()
        if has_endpoint(listener.parameters.get(name, ""), endpoint)
    ]


def select_public_listener(
    listeners: list[PostfixListener], settings: Settings, name: str | None = None
) -> PostfixListener | None:
    """Return the listener for mail from outside.

    That is the one called `name` if given. Otherwise it is the first on port 25, on the port of
    `milter.upstream`, or with a hook to nbmilter, in that order of preference.
    """
    if name:
        return next((listener for listener in listeners if listener.name == name), None)
    if milter := settings.milter:
        # The reinjection listener has the milter too, but takes no mail from outside.
        listeners = [each for each in listeners if each.address != milter.reinjection_address]
    ports = [_SMTP_PORT, *([milter.upstream.port] if milter else [])]
    candidates = [each for port in ports for each in listeners if each.address.port == port]
    candidates.sort(key=lambda each: (ports.index(each.address.port), each.address.is_loopback))
    candidates += [
        listener
        for listener in listeners
        if find_hooks(listener, settings)
        and listener.parameters.get("milter_macro_daemon_name") != REINJECTION_DAEMON_NAME
    ]
    return next(iter(candidates), None)


def _resolve_address(name: str, parameters: dict[str, str]) -> Address | None:
    """Return None for a service name that Postfix could not listen on either."""
    host, _, port = name.rpartition(":")
    if not host:
        interfaces = split_list(parameters.get("inet_interfaces", "")) or ["all"]
        host = "localhost" if {"127.0.0.1", "localhost"} & {*interfaces} else interfaces[0]
    if host in ("all", "loopback-only", "localhost", "0.0.0.0"):
        host = "::1" if parameters.get("inet_protocols") == "ipv6" else "127.0.0.1"
    host = "::1" if host.strip("[]") == "::" else host.strip("[]")
    try:
        number = port if port.isdecimal() else socket.getservbyname(port)
        return Address(f"[{host}]:{number}" if ":" in host else f"{host}:{number}")
    except OSError, ValueError:
        return None
