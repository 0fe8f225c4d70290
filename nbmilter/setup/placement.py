"""Chooses the placement and the ports that leave the rest of a Postfix working."""

import re
import socket
from collections.abc import Iterator

from nbmilter.config.listeners import MilterSettings, ProxySettings
from nbmilter.config.root import Settings
from nbmilter.config.values import Address
from nbmilter.errors import ConflictError
from nbmilter.postfix.access_actions import find_queue_actions
from nbmilter.postfix.config_generator import CLEANUP_SERVICE
from nbmilter.postfix.listeners import PostfixListener, find_hooks, read_listeners
from nbmilter.setup.postfix_editor import query_postconf
from nbmilter.setup.service import is_daemon_healthy

type SettingValues = dict[str, str]  # YAML text, by `section.key`.

_PORT_SEARCH_COUNT = 90  # Keeps the reinjection port below 1024.


def choose_placement(
    settings: Settings, listeners: list[PostfixListener]
) -> tuple[SettingValues, list[str]]:
    """Return the settings to add, and the reasons that rule out the before-queue proxy.

    A placement that is already in `settings` or in master.cf is kept.
    """
    _check_supported(settings, listeners)
    reasons = list(dict.fromkeys(_list_proxy_conflicts(settings, listeners)))
    if settings.milter:
        return {}, reasons
    if settings.proxy or query_postconf("-M", f"{CLEANUP_SERVICE}/unix"):
        if settings.proxy and settings.proxy.placement == "after-queue":
            reasons = [
                f"content_filter is {value}, which the after-queue proxy would replace"
                for listener in listeners
                if (value := listener.parameters["content_filter"])
                and not find_hooks(listener, settings)
            ]
        if reasons:
            fix = "Remove the `proxy:` section from the settings, and setup chooses the milter."
            if any(find_hooks(listener, settings) for listener in listeners):
                fix += " First remove the proxy's lines from master.cf."
            raise ConflictError("\n".join((*reasons, fix)))
        return {}, []
    allocator = _PortAllocator(settings)
    if reasons:
        milter = MilterSettings()
        values = {
            "milter.listen": allocator.allocate_address(milter.listen),
            "milter.upstream": f'"{listeners[0].address}"',
            "milter.reinjection": allocator.allocate_address(milter.reinjection_address),
        }
    else:
        values = {
            "proxy.listen": allocator.allocate_address(ProxySettings().listen),
            "proxy.upstream": allocator.allocate_address(ProxySettings().upstream),
        }
    optional_addresses = {"http.listen": settings.http.listen}
    if settings.submission and not settings.submission.listen.path and not reasons:
        optional_addresses["submission.listen"] = settings.submission.listen
    for key, address in optional_addresses.items():
        if (value := allocator.allocate_address(address)) != f'"{address}"':
            values[key] = value
    return values, reasons


def _check_supported(settings: Settings, listeners: list[PostfixListener]) -> None:
    proxy, manual_steps = settings.proxy, "Use `nbmilter postfix-config`; see docs/postfix.md"
    if proxy and settings.milter:
        raise ConflictError(f"the settings have both `proxy` and `milter`. {manual_steps}")
    if proxy and (proxy.placement == "front" or not proxy.upstream.is_loopback):
        raise ConflictError(
            f"setup does not install a front proxy, or one for another host. {manual_steps}"
        )
    for listener in listeners:
        value = listener.parameters["smtpd_proxy_filter"]
        is_own = "smtpd_proxy_filter" in find_hooks(listener, settings) and query_postconf(
            "-M", f"{CLEANUP_SERVICE}/unix"
        )
        if value and not is_own:
            raise ConflictError(
                f"the listener {listener.name} has smtpd_proxy_filter = {value}, so no other "
                "filter sees its mail. Remove that, or run that filter as a content_filter or a "
                "milter, and run setup again"
            )


def _list_proxy_conflicts(settings: Settings, listeners: list[PostfixListener]) -> Iterator[str]:
    ignored_lookups = (settings.proxy or ProxySettings()).ignore_access_lookups
    main_content_filter = query_postconf("-xh", "content_filter")
    for listener in listeners:
        parameters = listener.parameters
        for name in ("smtpd_milters", "smtpd_milter_maps"):
            if parameters[name] and not settings.milter:
                yield f"{name} has {parameters[name]}, which would see no content behind the proxy"
        if parameters["content_filter"] != main_content_filter:
            yield f"the listener {listener.name} has its own content_filter"
        for name in ("cleanup_service_name", "receive_override_options"):
            if parameters[name] != query_postconf("-xh", name):
                yield f"the listener {listener.name} has its own {name}"
        if parameters["cleanup_service_name"] != "cleanup" or query_postconf("-P", "cleanup/unix"):
            yield "the cleanup service has its own options, which the proxy's mail would bypass"
        if "speed_adjust" in parameters["smtpd_proxy_options"]:
            yield "smtpd_proxy_options has speed_adjust"
        yield from (lookup.describe() for lookup in find_queue_actions(parameters, ignored_lookups))


class _PortAllocator:
    def __init__(self, settings: Settings) -> None:
        # A filter that Postfix names has its port even while it is stopped.
        config_text = f"{query_postconf('-n')}\n{query_postconf('-P')}"
        self._reserved_ports = {int(port) for port in re.findall(r":(\d{1,5})\b", config_text)}
        self._reserved_ports.update(listener.address.port for listener in read_listeners())
        self._own_ports: set[int] = set()
        if is_daemon_healthy(settings):
            sections = (settings.http, settings.effective_proxy, settings.effective_submission)
            self._own_ports = {section.listen.port for section in sections if section}

    def allocate_address(self, preferred: Address) -> str:
        """Return the first unused address from `preferred` on, as a YAML string."""
        for port in range(preferred.port, preferred.port + _PORT_SEARCH_COUNT):
            if port not in self._reserved_ports and (
                port in self._own_ports or _can_bind(preferred.host, port)
            ):
                self._reserved_ports.add(port)
                return f'"{str(preferred).rpartition(":")[0]}:{port}"'
        raise ConflictError(f"{preferred} and the next {_PORT_SEARCH_COUNT} ports are in use")


def _can_bind(host: str, port: int) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError:
        return False
    return True
