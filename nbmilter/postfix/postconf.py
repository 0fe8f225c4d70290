"""Reads the configuration of the local Postfix, if there is one."""

from nbmilter.config.postfix_commands import (
    INTERACTIVE_TIMEOUT_SECONDS,
    PostfixCommandError,
    parse_postconf_output,
    run_postfix_command,
)


def run_postconf(*arguments: str) -> str | None:
    """Return the stripped output of `postconf`, or None if it is missing or fails."""
    try:
        return run_postfix_command(
            "postconf", *arguments, timeout_seconds=INTERACTIVE_TIMEOUT_SECONDS
        ).strip()
    except PostfixCommandError:
        return None


def read_parameters(*overrides: str) -> dict[str, str]:
    """Return all main.cf parameters, expanded after applying the `name = value` `overrides`."""
    options = (f"-o{override}" for override in overrides)
    return parse_postconf_output(run_postconf("-x", *options) or "")


def is_chrooted(smtp_service: str) -> bool:
    """Return whether the listener `smtp_service` runs in a chroot, as on Debian."""
    return run_postconf("-Fh", f"{smtp_service}/inet/chroot") == "y"
