"""The files to install for a Dovecot version."""

from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from nbmilter.errors import InvalidInputError

SUPPORTED_SERIES = ("2.3", "2.4")
DEFAULT_CONFIG_DIRECTORY = Path("/etc/dovecot")
DEFAULT_REPORTS_DIRECTORY = Path("/var/lib/nbmilter-reports")
_SIEVE_SCRIPTS = ("file-into-junk.sieve", "report-ham.sieve", "report-spam.sieve")


class DovecotFile(NamedTuple):
    path: Path
    content: str
    mode: int


def build_dovecot_files(
    dovecot_version: str,
    *,
    config_directory: Path = DEFAULT_CONFIG_DIRECTORY,
    reports_directory: Path = DEFAULT_REPORTS_DIRECTORY,
    tmpfiles_directory: Path = Path("/etc/tmpfiles.d"),
) -> list[DovecotFile]:
    """Return the files for `dovecot_version`, which is the output of `dovecot --version`.

    After writing them, run `systemd-tmpfiles --create`, restart nbmilter and Dovecot, and then run
    `sievec` on `config_directory / "nbmilter"`. Raises InvalidInputError for a version that is not
    in SUPPORTED_SERIES.
    """
    series = ".".join(dovecot_version.strip().partition(" ")[0].split(".")[:2])
    if series not in SUPPORTED_SERIES:
        raise InvalidInputError(
            f"the Dovecot version is {dovecot_version.strip()!r}, "
            f"expected {' or '.join(SUPPORTED_SERIES)}"
        )

    def build_file(name: str, path: Path, mode: int = 0o644) -> DovecotFile:
        content = files("nbmilter.dovecot").joinpath("data", name).read_text(encoding="utf-8")
        content = content.replace(str(DEFAULT_CONFIG_DIRECTORY), str(config_directory))
        content = content.replace(str(DEFAULT_REPORTS_DIRECTORY), str(reports_directory))
        return DovecotFile(path, content, mode)

    script_directory = config_directory / "nbmilter"
    return [
        *(build_file(name, script_directory / name) for name in _SIEVE_SCRIPTS),
        build_file("nbmilter-report", script_directory / "nbmilter-report", 0o755),
        build_file("nbmilter-reports.tmpfiles", tmpfiles_directory / "nbmilter-reports.conf"),
        build_file(f"dovecot-{series}.conf", config_directory / "conf.d/95-nbmilter.conf"),
    ]
