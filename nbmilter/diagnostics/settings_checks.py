"""Checks of nbmilter's settings."""

from collections.abc import Iterator

from nbmilter.config.root import Settings
from nbmilter.diagnostics.finding import Finding
from nbmilter.quarantine.digest import get_missing_digest_settings


def check_settings(settings: Settings) -> Iterator[Finding]:
    """Report settings that are valid, but ineffective or unsafe."""
    senders = [
        entry.sender
        for entry in settings.allow
        if entry.sender and not (entry.unauthenticated or entry.network)
    ]
    proxy = settings.effective_proxy
    if senders and not settings.trusted_verifier and not settings.checks.enabled:
        yield Finding(
            "warning",
            "settings",
            f"the allow entry {senders[0]} never matches, because no sender can be authenticated",
            "Set `checks.enabled`, set `trusted_verifier` if a verifier runs before nbmilter, or "
            "give the entry a `network`.",
        )
    if settings.trusted_verifier and proxy and proxy.placement != "after-queue":
        yield Finding(
            "warning",
            "settings",
            "Postfix runs no verifier before this proxy, so senders can forge the results of "
            "`trusted_verifier`",
            "Unless all mail comes through a gateway that verifies it, use the milter or "
            "`placement: after-queue`.",
        )
    if proxy and settings.milter:
        yield Finding(
            "warning",
            "settings",
            "mail that passes both the proxy and the milter is filtered twice, and may be "
            "quarantined again when it is released",
            "Remove one of the two sections, unless they serve different listeners.",
        )
    if proxy and proxy.pass_client_by == "proxy-protocol" and not proxy.upstream.is_loopback:
        yield Finding(
            "warning",
            "settings",
            f"with the PROXY protocol, anyone who reaches {proxy.upstream} can relay",
            "Remove `proxy.pass_client_by`, unless a firewall admits only this host.",
        )
    digest = settings.digest
    if (digest.sender or digest.domains) and get_missing_digest_settings(settings):
        fix = "Set all of `digest.sender`, `digest.domains` and `http.base_url`."
        yield Finding(
            "warning",
            "settings",
            "digests are disabled, because their settings are incomplete",
            fix,
        )
