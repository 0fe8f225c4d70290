"""The service's user and unit, and starting and stopping the daemon with or without systemd."""

import grp
import os
import pwd
import shlex
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import nbmilter
from nbmilter.config.root import Settings
from nbmilter.diagnostics.health import check_daemon_health
from nbmilter.errors import UnavailableError
from nbmilter.setup.system import (
    START_TIMEOUT_SECONDS,
    FileChange,
    read_file,
    run_command,
    try_command,
)

SERVICE_USER = "nbmilter"
UNIT_PATH = Path("/etc/systemd/system/nbmilter.service")
SYSUSERS_PATH = Path("/etc/sysusers.d/nbmilter.conf")
LINK_PATH = Path("/usr/local/bin/nbmilter")
LOG_PATH = Path("/var/log/nbmilter.log")
PID_PATH = Path("/run/nbmilter.pid")
_DEFAULT_PROGRAM = "/opt/nbmilter/bin/nbmilter"
_STOP_TIMEOUT_SECONDS = 90  # As the unit's TimeoutStopSec.
_HEALTH_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.1
_LOG_LINE_COUNT = 10


def read_packaged_file(name: str) -> str:
    return files("nbmilter.setup").joinpath("data", name).read_text(encoding="utf-8")


def get_program_command() -> list[str]:
    """Return the command that runs this installation of nbmilter."""
    script = Path(sysconfig.get_path("scripts"), "nbmilter")
    return [str(script)] if script.exists() else [sys.executable, "-P", "-m", "nbmilter"]


def get_program_version() -> str:
    """Return a text that changes with every installation of the package."""
    return f"{nbmilter.__version__} {Path(nbmilter.__file__).stat().st_mtime_ns}"


def build_service_files(command: list[str], data_directories: list[Path]) -> list[FileChange]:
    unit = read_packaged_file("nbmilter.service")
    extra_paths = [f"-{path}" for path in data_directories if path not in get_data_directories()]
    if extra_paths:
        unit = unit.replace("ReadWritePaths=", f"ReadWritePaths={_join_unit_words(extra_paths)} ")
    unit = unit.replace(_DEFAULT_PROGRAM, _join_unit_words(command))
    return [
        FileChange(SYSUSERS_PATH, read_packaged_file("nbmilter.sysusers").encode()),
        FileChange(UNIT_PATH, unit.encode()),
    ]


def _join_unit_words(words: list[str]) -> str:
    return shlex.join(words).replace("\\", "\\\\").replace("%", "%%")


def get_data_directories(settings: Settings | None = None) -> list[Path]:
    """Return the state directory and the reports directory."""
    settings = settings or Settings()
    return [
        settings.state_dir,
        settings.learning.reports_dir or Path(f"{settings.state_dir}-reports"),
    ]


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()  # The test of sd_booted(3).


def has_service_user() -> bool:
    try:
        pwd.getpwnam(SERVICE_USER)
    except KeyError:
        return False
    return True


def create_service_user() -> None:
    if has_systemd():
        run_command("systemd-sysusers", SYSUSERS_PATH)
    else:
        options = ("--system", "--user-group", "--shell=/usr/sbin/nologin")
        run_command("useradd", *options, f"--home-dir={Settings().state_dir}", SERVICE_USER)


def remove_service_user(data_directories: list[Path]) -> None:
    """Root gets the user's files, since a later account may get the same uid."""
    if not has_service_user():
        return
    for directory in filter(Path.exists, data_directories):
        run_command("chown", "-RhH", f"--from={SERVICE_USER}", "root", directory)
        run_command("chown", "-RhH", f"--from=:{SERVICE_USER}", ":root", directory)
    # Without --force it fails in a container whose init does not reap the stopped daemon.
    run_command("userdel", "--force", SERVICE_USER)
    with suppress(KeyError):
        run_command("groupdel", grp.getgrnam(SERVICE_USER).gr_name)


def get_service_process_options() -> dict[str, Any]:
    """Return the `subprocess` arguments that run a command as the unit would."""
    user = pwd.getpwnam(SERVICE_USER)
    return {
        "user": user.pw_uid,
        "group": user.pw_gid,
        "extra_groups": os.getgrouplist(SERVICE_USER, user.pw_gid),
        "umask": 0o077,
        "cwd": "/",
        "env": {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": user.pw_dir, "LANG": "C.UTF-8"},
    }


def is_daemon_healthy(settings: Settings) -> bool:
    try:
        check_daemon_health(settings)
    except UnavailableError:
        return False
    return True


class SystemdService:
    def is_running(self) -> bool:
        return try_command("systemctl", "is-active", "--quiet", "nbmilter")

    def is_enabled(self) -> bool:
        return try_command("systemctl", "is-enabled", "--quiet", "nbmilter")

    def set_enabled(self, is_enabled: bool) -> None:
        if is_enabled != self.is_enabled():
            run_command("systemctl", "enable" if is_enabled else "disable", "nbmilter")

    def reload_units(self) -> None:
        run_command("systemctl", "daemon-reload")

    def start(self, settings: Settings) -> None:
        try:
            run_command("systemctl", "start", "nbmilter")
            _wait_until_healthy(self, settings, _HEALTH_TIMEOUT_SECONDS)
        except UnavailableError as error:
            raise UnavailableError(f"{error}\nSee `journalctl -u nbmilter`.") from error

    def stop(self) -> None:
        if UNIT_PATH.exists():
            run_command("systemctl", "stop", "nbmilter")


class BackgroundService:
    """Runs the daemon as a detached process, on a host without systemd."""

    def is_running(self) -> bool:
        return self._find_pid() is not None

    def is_enabled(self) -> bool:
        return True

    def set_enabled(self, is_enabled: bool) -> None:
        """There is no init system to configure."""

    def reload_units(self) -> None:
        """There is no init system to configure."""

    def start(self, settings: Settings) -> None:
        LOG_PATH.touch(0o600)
        with LOG_PATH.open("ab") as log_file:
            log_offset = log_file.tell()
            process = subprocess.Popen(
                [*get_program_command(), "serve"],
                stdin=subprocess.DEVNULL,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
                **get_service_process_options(),
            )
        PID_PATH.write_text(f"{process.pid}\n")
        try:
            _wait_until_healthy(self, settings, START_TIMEOUT_SECONDS)
        except UnavailableError as error:
            with LOG_PATH.open(errors="replace") as log_file:
                log_file.seek(log_offset)
                log_lines = log_file.read().splitlines()[-_LOG_LINE_COUNT:]
            raise UnavailableError("\n".join((str(error), *log_lines))) from error

    def stop(self) -> None:
        if pid := self._find_pid():
            os.kill(pid, signal.SIGTERM)
            deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
            while self.is_running():
                if time.monotonic() > deadline:
                    os.killpg(pid, signal.SIGKILL)
                time.sleep(_POLL_SECONDS)
        PID_PATH.unlink(missing_ok=True)

    def _find_pid(self) -> int | None:
        """After a restart of a container, the stored pid may belong to another program."""
        with suppress(OSError, ValueError, KeyError):
            pid = int(read_file(PID_PATH) or b"")
            status = dict(
                line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
            )
            is_own = int(status["Uid"].split()[0]) == pwd.getpwnam(SERVICE_USER).pw_uid
            if is_own and status["State"].split()[0] != "Z":
                return pid
        return None


type Service = SystemdService | BackgroundService


def get_service() -> Service:
    return SystemdService() if has_systemd() else BackgroundService()


def _wait_until_healthy(service: Service, settings: Settings, timeout_seconds: float) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not is_daemon_healthy(settings):
        if not service.is_running():
            raise UnavailableError("the daemon exited during its start")
        if time.monotonic() > deadline:
            check_daemon_health(settings)
        time.sleep(_POLL_SECONDS)
