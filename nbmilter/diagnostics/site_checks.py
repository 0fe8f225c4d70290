"""Checks that the daemon can tell outgoing mail from inbound mail."""

import multiprocessing
import os
import pwd
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

from nbmilter.config.root import Settings
from nbmilter.config.site import load_site_definition
from nbmilter.diagnostics.finding import Finding
from nbmilter.filtering.directions import describe_site_errors


def check_site_definition(settings: Settings) -> Finding:
    if user := _find_other_daemon_user(settings):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            errors = executor.submit(_find_errors_as_user, settings, user).result()
    else:
        errors = load_site_definition(settings).errors
    if errors:
        fix = "Set `domains` and `internal_networks`."
        return Finding("warning", "outgoing", describe_site_errors(errors), fix)
    return Finding("ok", "outgoing", "the site's domains and internal networks are known")


def _find_other_daemon_user(settings: Settings) -> pwd.struct_passwd | None:
    """Return the owner of `settings.state_dir`, unless this process runs as that user."""
    with suppress(OSError, KeyError):  # No state_dir yet, or a uid without a name.
        if (uid := settings.state_dir.stat().st_uid) != os.geteuid():
            return pwd.getpwuid(uid)
    return None


def _find_errors_as_user(settings: Settings, user: pwd.struct_passwd) -> list[str]:
    """Drops root privileges permanently, since root can read tables that the daemon can't."""
    with suppress(OSError):  # Not root.
        os.initgroups(user.pw_name, user.pw_gid)
        os.setgid(user.pw_gid)
        os.setuid(user.pw_uid)
    return load_site_definition(settings).errors
