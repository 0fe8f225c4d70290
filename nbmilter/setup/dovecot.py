"""Decides whether the local Dovecot can take nbmilter's files, and activates them."""

import re
from pathlib import Path

from nbmilter.dovecot.files import DEFAULT_CONFIG_DIRECTORY, build_dovecot_files
from nbmilter.errors import UserError
from nbmilter.postfix.postconf import read_parameters
from nbmilter.setup.system import FileChange, find_program, run_command, try_command

SCRIPT_DIRECTORY = DEFAULT_CONFIG_DIRECTORY / "nbmilter"
_MAIN_CONFIG_PATH = DEFAULT_CONFIG_DIRECTORY / "dovecot.conf"
_OWN_CONFIG_PATH = DEFAULT_CONFIG_DIRECTORY / "conf.d/95-nbmilter.conf"
# The settings that have one value, which nbmilter's file would replace.
_CONFLICTING_SETTING = re.compile(
    r"(?m)^\s*(sieve_(?:pipe_bin_dir|plugins|global_extensions|after)|imapsieve_mailbox[12]_\w+) ="
)
_DELIVERY_PARAMETERS = (
    "mailbox_command",
    "mailbox_transport",
    "local_transport",
    "virtual_transport",
)


def plan_dovecot_files(reports_directory: Path) -> tuple[list[FileChange], list[str]]:
    """Return the files for the local Dovecot, if there is one, and notes for the administrator."""
    if not find_program("dovecot") or not _MAIN_CONFIG_PATH.exists():
        return [], []
    try:
        files = build_dovecot_files(
            run_command("dovecot", "--version"), reports_directory=reports_directory
        )
        conflict = _find_conflict()
    except UserError as error:
        conflict = str(error)
    if conflict:
        return [], [f"Dovecot is skipped: {conflict}. See docs/dovecot.md."]
    notes, parameters = [], read_parameters()
    if not any(re.search("dovecot|lmtp", parameters[name]) for name in _DELIVERY_PARAMETERS):
        notes.append(
            "Postfix does not deliver through Dovecot's LMTP or LDA, so flagged mail is not filed "
            "into Junk. Moves to and from Junk still train."
        )
    return [FileChange(path, content.encode(), mode) for path, content, mode in files], notes


def _find_conflict() -> str:
    if not find_program("sievec"):
        return "install Pigeonhole (dovecot-sieve), and run setup again"
    if not re.search(rb"(?m)^\s*!include(_try)? .*conf\.d/\*", _MAIN_CONFIG_PATH.read_bytes()):
        return f"{_MAIN_CONFIG_PATH} does not include conf.d/*.conf"
    if _OWN_CONFIG_PATH.exists():
        return ""
    names = dict.fromkeys(_CONFLICTING_SETTING.findall(run_command("doveconf", "-n")))
    return f"it already sets {', '.join(names)}" if names else ""


def activate_dovecot_files() -> None:
    """Compile the Sieve scripts that exist now, and reload Dovecot if it is running."""
    for path in SCRIPT_DIRECTORY.glob("*.svbin"):
        path.unlink()
    if not find_program("dovecot"):
        return
    run_command("doveconf", "-n")
    if _OWN_CONFIG_PATH.exists():
        # Without -c, sievec takes the settings of the running Dovecot.
        run_command("sievec", "-c", _MAIN_CONFIG_PATH, SCRIPT_DIRECTORY, umask=0o022)
        for path in SCRIPT_DIRECTORY.glob("*.svbin"):
            path.chmod(0o644)
    try_command("doveadm", "reload")
