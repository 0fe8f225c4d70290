"""Checks that mail from outside passes through nbmilter, and keeps Postfix's access actions."""

from collections.abc import Iterator

from nbmilter.config.listeners import ProxySettings
from nbmilter.config.root import Settings
from nbmilter.config.values import Address
from nbmilter.diagnostics.finding import APPLY_POSTFIX_CONFIG, Finding
from nbmilter.diagnostics.probe_message import Placement, send_probe_message
from nbmilter.postfix.access_actions import describe_fix, find_queue_actions
from nbmilter.postfix.listeners import (
    PostfixListener,
    find_hooks,
    read_listeners,
    select_public_listener,
)
from nbmilter.postfix.postconf import read_parameters

_PLACEMENTS: dict[str, Placement] = {
    "smtpd_proxy_filter": "before-queue",
    "content_filter": "after-queue",
    "smtpd_milters": "milter",
}
_SELECT_LISTENER = "If another listener takes mail from outside, give its name as --smtp-service."
_MILTER_FIX = (
    "Set milter_protocol = 6, remove `milter_default_action = accept`, check smtpd_milters and "
    "smtpd_milter_maps, and run `postfix reload`. Postfix's log has the milter's error."
)


def check_mail_path(
    settings: Settings, smtp_service: str | None, *, can_probe: bool
) -> Iterator[Finding]:
    """`can_probe` is whether the daemon is running and its state directory is writable."""
    listeners, proxy = read_listeners(), settings.effective_proxy
    for listener in listeners:
        if proxy and "smtpd_proxy_filter" in find_hooks(listener, settings):
            yield from _check_access_actions(listener, proxy)
    if proxy and proxy.placement == "front":
        if can_probe:
            yield _check_probe(settings, "front", _describe_front_listener(proxy.listen))
        if not settings.milter:
            return
    public_listener = select_public_listener(listeners, settings, smtp_service)
    if public_listener is None:
        if smtp_service:
            text = f"master.cf has no SMTP listener named {smtp_service}"
            yield Finding("problem", "path", text, "`postconf -M` lists the names.")
        else:
            text = "no listener of a local Postfix leads to nbmilter, so no test message was sent"
            yield Finding("warning", "path", text, "Send the GTUBE test string from outside.")
    elif not (hooks := find_hooks(public_listener, settings)):
        text = f"the listener {public_listener.name} does not pass mail to nbmilter"
        yield Finding("problem", "path", text, f"{APPLY_POSTFIX_CONFIG} {_SELECT_LISTENER}")
    elif can_probe:
        # Behind smtpd_proxy_filter a milter sees no content, and it runs before a content_filter.
        hook = hooks[0] if "smtpd_proxy_filter" in hooks else hooks[-1]
        yield _check_probe(settings, _PLACEMENTS[hook], public_listener)
        if hook == "smtpd_milters" and (maps := public_listener.parameters["smtpd_milter_maps"]):
            text = f"smtpd_milter_maps ({maps}) replaces smtpd_milters for the clients in it"
            yield Finding("warning", "path", text, "Check that their mail should go unfiltered.")


def _check_access_actions(listener: PostfixListener, proxy: ProxySettings) -> Iterator[Finding]:
    lookups = find_queue_actions(listener.parameters, proxy.ignore_access_lookups)
    for lookup in lookups:
        yield Finding("problem", "access", lookup.describe(), describe_fix([lookup]))
    if not lookups:
        yield Finding("ok", "access", f"the proxy cancels no access action on {listener.name}")


def _describe_front_listener(listen: Address) -> PostfixListener:
    loopback = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(listen.host)
    address = Address(f"{loopback}:{listen.port}") if loopback else listen
    # nbmilter's listener, not Postfix's, so main.cf's TLS policy does not apply.
    return PostfixListener(str(listen), address, read_parameters("smtpd_tls_security_level=none"))


def _check_probe(settings: Settings, placement: Placement, listener: PostfixListener) -> Finding:
    result = send_probe_message(settings, placement, listener)
    subject = f"a test message to {listener.address}"
    if result.report:
        text = f"{subject} reached nbmilter ({placement}, {result.report.rule}), and was discarded"
        return Finding("ok", "path", text)
    if result.status == "refused":
        text = f"{subject} was refused, so the path is unproven: {result.detail}"
        return Finding("warning", "path", text, "Put permit_mynetworks first in the restrictions.")
    outcome = "was not filtered" if result.status == "bypassed" else "failed"
    fix = _MILTER_FIX if placement == "milter" else f"{APPLY_POSTFIX_CONFIG} See Postfix's log."
    return Finding("problem", "path", f"{subject} {outcome}: {result.detail}", fix)
