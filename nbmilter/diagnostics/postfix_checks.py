"""Checks of main.cf and master.cf."""

from collections.abc import Iterator

from nbmilter.config.listeners import MilterSettings, ProxySettings
from nbmilter.config.root import Settings
from nbmilter.delivery.routes import REINJECTION_DAEMON_NAME, get_release_source
from nbmilter.diagnostics.finding import APPLY_POSTFIX_CONFIG, Finding
from nbmilter.filtering.policy import get_size_limit
from nbmilter.postfix.config_generator import CLEANUP_SERVICE, format_milter_socket
from nbmilter.postfix.listeners import get_expected_hooks
from nbmilter.postfix.postconf import is_chrooted, run_postconf


def check_postfix_settings(settings: Settings, postfix_limit: str | None) -> Iterator[Finding]:
    if postfix_limit is None:
        text = "postconf is unavailable, so Postfix's settings are unchecked"
        yield Finding("warning", "postfix", text, "Compare them with `nbmilter postfix-config`.")
        return
    config_lines = f"{run_postconf('-xn')}\n{run_postconf('-xP')}".splitlines()
    proxy, milter, hooks = settings.effective_proxy, settings.milter, get_expected_hooks(settings)
    if milter and milter.listen.path and is_chrooted("smtp"):
        hooks["smtpd_milters"] = format_milter_socket(milter.listen.path)
    # The reinjection listener has the milter too, but takes no mail from outside.
    prefix = (f"{milter.reinjection_address}/",) if milter else ()
    inbound_lines = [line for line in config_lines if not line.startswith(prefix)]
    for name, address in hooks.items():
        if _has_value(inbound_lines, name, address):
            yield Finding("ok", "postfix", f"its {name} leads to nbmilter")
        else:
            yield Finding(
                "problem", "postfix", f"no {name} leads to nbmilter", APPLY_POSTFIX_CONFIG
            )
    yield from _check_stale_settings(settings, config_lines, hooks)
    yield from _check_bypassed_filters(hooks)
    may_refuse = bool(milter or (proxy and proxy.may_refuse))
    if (size_limit := get_size_limit(settings, may_refuse=may_refuse)) is None:
        yield Finding("ok", "size", "only Postfix's message_size_limit applies")
    elif not 0 < int(postfix_limit) <= size_limit:
        text = f"Postfix's message_size_limit ({postfix_limit}) admits mail that nbmilter refuses"
        yield Finding(
            "warning",
            "size",
            text,
            f"Raise `limits.message_size` ({settings.limits.message_size.format_with_unit()}).",
        )
    else:
        yield Finding("ok", "size", "`limits.message_size` covers Postfix's message_size_limit")


def _has_value(config_lines: list[str], name: str, value: str) -> bool:
    return any(value in line.partition(f"{name} = ")[2] for line in config_lines)


def _check_stale_settings(
    settings: Settings, config_lines: list[str], hooks: dict[str, str]
) -> Iterator[Finding]:
    """Report the hooks of a previous placement, which defer all mail or filter it twice."""
    fix = "Remove it, unless it is for another filter, and run `postfix reload`."
    port = (settings.proxy or ProxySettings()).listen.port
    if _has_value(config_lines, "cleanup_service_name", CLEANUP_SERVICE):
        for name in ("smtpd_proxy_filter", "content_filter"):
            if name not in hooks and _has_value(config_lines, name, f":{port}"):
                text = f"its {name} is left from another placement"
                yield Finding("problem", "postfix", text, fix)
    if not settings.milter and _has_value(
        config_lines, "milter_macro_daemon_name", REINJECTION_DAEMON_NAME
    ):
        text = "the milter is off, but master.cf still has its reinjection listener"
        fix = "Remove it, remove nbmilter from smtpd_milters, and run `postfix reload`."
        yield Finding("warning", "postfix", text, fix)
    source = get_release_source(MilterSettings().upstream) or ""
    if not settings.milter and _has_value(config_lines, "smtpd_authorized_xclient_hosts", source):
        text = f"the milter is off, but smtpd_authorized_xclient_hosts still has {source}"
        fix = "Remove it, remove nbmilter from smtpd_milters, and run `postfix reload`."
        yield Finding("warning", "postfix", text, fix)


def _check_bypassed_filters(hooks: dict[str, str]) -> Iterator[Finding]:
    """Report filters in main.cf, such as a virus scanner, that the proxy's placement bypasses."""
    for hook, name in (
        ("smtpd_proxy_filter", "smtpd_milters"),
        ("content_filter", "content_filter"),
    ):
        if hook in hooks and (value := run_postconf("-xh", name)) and hooks[hook] not in value:
            text = f"main.cf's {name} ({value}) does not see the mail that the proxy filters"
            yield Finding("warning", "filters", text, "If it should, run nbmilter as a milter.")
