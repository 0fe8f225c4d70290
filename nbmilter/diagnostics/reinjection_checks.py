"""Checks that only nbmilter can use the listeners on which Postfix trusts a client's identity."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from nbmilter.config.listeners import MilterSettings, ProxySettings
from nbmilter.config.root import Settings
from nbmilter.config.values import Address
from nbmilter.delivery.relay_probe import probe_public_xclient
from nbmilter.delivery.routes import (
    REINJECTION_DAEMON_NAME,
    get_release_source,
)
from nbmilter.delivery.smtp_client import Upstream, UpstreamError
from nbmilter.diagnostics.finding import APPLY_POSTFIX_CONFIG, Finding
from nbmilter.mail.header_rewriting import MAX_ADDED_HEADER_BYTES
from nbmilter.postfix.config_generator import find_later_milters
from nbmilter.postfix.listeners import find_hooks, read_listeners
from nbmilter.postfix.postconf import run_postconf


def check_reinjection_access(settings: Settings, postfix_limit: str | None) -> Iterator[Finding]:
    if (proxy := settings.effective_proxy) and proxy.placement == "front":
        yield from _check_front_listener(proxy)
    if milter := settings.milter:
        yield from _check_milter_route(milter, settings.effective_hostname)
        if postfix_limit is not None:
            yield from _check_listener_options(settings, milter)
            yield from _check_cleanup_size_limit(int(postfix_limit))


def _check_front_listener(proxy: ProxySettings) -> Iterator[Finding]:
    if not proxy.upstream.is_loopback:
        return
    with suppress(UpstreamError):  # A refused connection is the expected result.
        asyncio.run(_connect_and_quit(proxy.upstream))
        text = f"any local user can impersonate another client, unfiltered, at {proxy.upstream}"
        fix = (
            f"Remove the `{proxy.upstream} inet` line from master.cf, and install the current "
            f"systemd/port-25.conf. {APPLY_POSTFIX_CONFIG}"
        )
        if not proxy.effective_upstream_socket:
            fix = f"Remove `proxy.upstream` or set `proxy.upstream_socket`, and restart. {fix}"
        yield Finding("warning", "reinjection", text, fix)


def _check_milter_route(milter: MilterSettings, effective_hostname: str) -> Iterator[Finding]:
    try:
        offers_xclient = asyncio.run(probe_public_xclient(milter, effective_hostname))
    except UpstreamError as error:
        yield Finding("problem", "digests", str(error), "Check `milter.upstream`.")
        return
    try:
        asyncio.run(_connect_and_quit(milter.reinjection_address))
    except UpstreamError as error:
        text = f"released mail must use {milter.upstream}, because nbmilter {error}"
        yield Finding("warning", "reinjection", text, APPLY_POSTFIX_CONFIG)
    if offers_xclient:
        source = get_release_source(milter.upstream) or "this host"
        yield Finding(
            "problem",
            "xclient",
            f"any local user can send XCLIENT to {milter.upstream}, and pass as authenticated",
            f"Remove {source} from smtpd_authorized_xclient_hosts in main.cf. "
            f"{APPLY_POSTFIX_CONFIG}",
        )


def _check_listener_options(settings: Settings, milter: MilterSettings) -> Iterator[Finding]:
    name = str(milter.reinjection_address)
    listener = next((each for each in read_listeners() if each.name == name), None)
    if listener is None:
        return
    options = listener.parameters
    later_milters = find_later_milters(milter, run_postconf("-xh", "smtpd_milters") or "")
    if (
        options["milter_macro_daemon_name"] != REINJECTION_DAEMON_NAME
        or options["milter_default_action"] != "tempfail"
        or "smtpd_milters" not in find_hooks(listener, settings)
        or "no_milters" in options["receive_override_options"]
    ):
        text = f"{name} can accept mail that does not come from nbmilter"
        fix = f"{APPLY_POSTFIX_CONFIG} Its receive_override_options must not have no_milters."
        yield Finding("problem", "reinjection", text, fix)
    elif skipped := [entry for entry in later_milters if entry not in options["smtpd_milters"]]:
        text = f"the milter {skipped[0]} follows nbmilter, and does not see released mail"
        yield Finding("warning", "reinjection", text, APPLY_POSTFIX_CONFIG)


def _check_cleanup_size_limit(postfix_limit: int) -> Iterator[Finding]:
    service = run_postconf("-xh", "cleanup_service_name")
    limit = int(run_postconf("-xPh", f"{service}/unix/message_size_limit") or postfix_limit)
    if limit and limit < postfix_limit + MAX_ADDED_HEADER_BYTES:
        text = (
            f"the {service} service has no room for nbmilter's headers on mail near the size limit"
        )
        yield Finding("warning", "header room", text, APPLY_POSTFIX_CONFIG)


async def _connect_and_quit(address: Address) -> None:
    upstream = await Upstream.connect(address, timeout_seconds=5)
    upstream.quit()
