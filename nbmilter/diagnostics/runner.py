"""Runs every check, in the order of the report."""

import os
from collections.abc import Iterator
from pathlib import Path

from nbmilter.config.loader import SettingsError, load_settings
from nbmilter.diagnostics.dns_checks import check_dns
from nbmilter.diagnostics.finding import Finding
from nbmilter.diagnostics.health import check_daemon_health
from nbmilter.diagnostics.path_checks import check_mail_path
from nbmilter.diagnostics.postfix_checks import check_postfix_settings
from nbmilter.diagnostics.reinjection_checks import check_reinjection_access
from nbmilter.diagnostics.route_checks import check_proxy, check_reinjection_route
from nbmilter.diagnostics.settings_checks import check_settings
from nbmilter.diagnostics.site_checks import check_site_definition
from nbmilter.diagnostics.store_checks import check_permissions, check_store_and_model
from nbmilter.diagnostics.submission_checks import check_submission_ports
from nbmilter.errors import UserError
from nbmilter.postfix.postconf import run_postconf


def run_checks(config_path: Path | None, smtp_service: str | None = None) -> Iterator[Finding]:
    """`smtp_service` names the listener in master.cf that takes mail from outside."""
    try:
        settings = load_settings(config_path)
    except SettingsError as error:
        yield Finding("problem", "settings", str(error), "Correct that, and run this again.")
        return
    yield Finding(
        "ok",
        "settings",
        f"{config_path} is valid" if config_path else "no file: the defaults apply",
    )
    yield from check_settings(settings)
    yield from check_dns(settings.checks)
    directory = settings.state_dir
    can_probe = os.access(directory, os.R_OK | os.W_OK | os.X_OK)
    if not directory.is_dir():
        text = f"{directory} does not exist"
        yield Finding("problem", "store", text, "Start the daemon, or run `nbmilter init`.")
    elif not can_probe:
        yield Finding("problem", "permissions", f"you can't use {directory}", "Run this with sudo.")
    else:
        yield from check_permissions(settings, config_path)
        yield from check_store_and_model(settings)
    try:
        check_daemon_health(settings)
        yield Finding("ok", "daemon", "it is running and healthy")
    except UserError as error:
        can_probe = False
        yield Finding("problem", "daemon", str(error), "See `systemctl status nbmilter`.")
    postfix_limit = run_postconf("-xh", "message_size_limit")
    yield from check_postfix_settings(settings, postfix_limit)
    yield check_site_definition(settings)
    yield from check_mail_path(settings, smtp_service, can_probe=can_probe)
    yield from check_submission_ports(settings, can_probe=can_probe)
    yield from check_reinjection_access(settings, postfix_limit)
    if proxy := settings.effective_proxy:
        yield from check_proxy(settings, proxy, postfix_limit)
    if settings.milter:
        yield check_reinjection_route(settings, "milter")[0]
