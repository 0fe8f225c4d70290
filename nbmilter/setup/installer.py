"""Applies a plan. The order keeps Postfix from naming a daemon that is not running."""

import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from nbmilter.config.loader import DEFAULT_PATH, find_settings_file, load_settings
from nbmilter.config.root import Settings
from nbmilter.diagnostics.finding import Finding
from nbmilter.diagnostics.path_checks import check_mail_path
from nbmilter.diagnostics.route_checks import check_reinjection_route
from nbmilter.errors import UnavailableError
from nbmilter.setup.dovecot import activate_dovecot_files
from nbmilter.setup.plan import Plan, SetupPlan
from nbmilter.setup.record import RECORD_PATH
from nbmilter.setup.service import (
    LINK_PATH,
    SERVICE_USER,
    create_service_user,
    get_data_directories,
    get_program_command,
    get_service,
    get_service_process_options,
    has_systemd,
    remove_service_user,
)
from nbmilter.setup.system import (
    FileChange,
    Transaction,
    read_file,
    remove_empty_directory,
    run_command,
    try_command,
    write_file,
)

_RELOAD_TIMEOUT_SECONDS = 8  # `postfix reload` returns before the listeners have restarted.
_RETRY_DELAY_SECONDS = 0.5


def apply_setup(plan: SetupPlan, report_step: Callable[[str], None]) -> list[Finding]:
    """Return the findings of the test message. Rolls back and raises if a step fails."""
    if not _is_postfix_running():
        command = "systemctl start postfix" if has_systemd() else "postfix start"
        raise UnavailableError(f"Postfix is not running. Run `{command}`, and then setup again")
    if not plan.files and not plan.actions:
        return _verify_mail_path(plan.settings, plan.smtp_service)
    with Transaction() as transaction:
        # Written first, so that --undo also works after this process is killed.
        plan.record.is_complete = False
        transaction.write_files([FileChange(RECORD_PATH, msgspec.json.encode(plan.record), 0o600)])
        report_step("Setting up the service")
        if plan.starts_daemon and get_service().is_running():
            transaction.add_rollback(lambda: _restore_daemon(plan, report_step))
        _install_service(transaction, plan)
        if plan.dovecot_files or plan.is_resumed:
            report_step("Configuring Dovecot")
            _install_dovecot_files(transaction, plan)
        if plan.postfix_files or plan.is_resumed:
            report_step("Configuring Postfix")
            transaction.add_rollback(lambda: run_command("postfix", "reload"))
            transaction.write_files(plan.postfix_files)
            _reload_postfix(plan)
        report_step("Sending a test message")
        findings = _verify_mail_path(plan.settings, plan.smtp_service)
        plan.record.is_complete = True
        write_file(FileChange(RECORD_PATH, msgspec.json.encode(plan.record)))
    return findings


def _install_service(transaction: Transaction, plan: SetupPlan) -> None:
    service, command = get_service(), get_program_command()
    was_enabled = service.is_enabled()
    transaction.add_rollback(service.reload_units)
    transaction.write_files(plan.service_files)
    state_directory, reports_directory = get_data_directories(plan.settings)
    if plan.creates_user:
        transaction.add_rollback(lambda: remove_service_user([state_directory, reports_directory]))
        create_service_user()
    if plan.creates_link:
        transaction.create_directory(LINK_PATH.parent)
        transaction.add_rollback(lambda: LINK_PATH.unlink(missing_ok=True))
        LINK_PATH.symlink_to(command[0])
    _prepare_data_directory(transaction, state_directory, 0o700)
    if plan.creates_reports_directory or reports_directory.exists():
        _prepare_data_directory(transaction, reports_directory, 0o3733)
    try:
        run_command(*command, "check", **get_service_process_options())
    except UnavailableError as error:
        raise UnavailableError(
            f"{error}\nThe user {SERVICE_USER} must be able to read the settings, nbmilter and its "
            "Python. Install them outside /root and /home, and create the virtual environment "
            f"with its Python's real path, now {Path(sys.executable).resolve()}."
        ) from error
    service.reload_units()
    transaction.add_rollback(lambda: service.set_enabled(was_enabled))
    service.set_enabled(True)
    if plan.starts_daemon:
        transaction.add_rollback(service.stop)
        service.stop()
        service.start(plan.settings)


def _prepare_data_directory(transaction: Transaction, directory: Path, mode: int) -> None:
    if not directory.exists():
        transaction.create_directory(directory)
        shutil.chown(directory, SERVICE_USER, SERVICE_USER)
        directory.chmod(mode)
    elif directory.stat().st_uid == 0 and directory.stat().st_mode & 0o7777 == mode:
        # Left by --undo, or created by a command that root ran before the user existed.
        run_command("chown", "-RhH", "--from=root", SERVICE_USER, directory)
        run_command("chown", "-RhH", "--from=:root", f":{SERVICE_USER}", directory)


def _install_dovecot_files(transaction: Transaction, plan: SetupPlan) -> None:
    for change in plan.dovecot_files:
        transaction.create_directory(change.path.parent)
    transaction.add_rollback(activate_dovecot_files)
    transaction.write_files(plan.dovecot_files)
    activate_dovecot_files()


def _restore_daemon(plan: SetupPlan, report_step: Callable[[str], None]) -> None:
    """Start the daemon after a rollback, with the last run's settings if the current ones fail."""
    current_settings = read_file(DEFAULT_PATH)
    if plan.previous_settings in (b"", current_settings):
        _start_with_current_settings()
        return
    try:
        _verify_mail_path(_start_with_current_settings(), plan.smtp_service)
    except UnavailableError:
        rejected_path = DEFAULT_PATH.with_name(f"{DEFAULT_PATH.name}.rejected")
        get_service().stop()
        write_file(FileChange(rejected_path, current_settings, 0o600))
        write_file(FileChange(DEFAULT_PATH, plan.previous_settings))
        _start_with_current_settings()
        report_step(f"Restoring the last run's settings. Yours are in {rejected_path}")


def _start_with_current_settings() -> Settings:
    service, settings = get_service(), load_settings(find_settings_file(None))
    if not service.is_running():
        service.start(settings)
    return settings


def _is_postfix_running() -> bool:
    return try_command("postfix", "status")


def _reload_postfix(plan: Plan) -> None:
    if _is_postfix_running():
        run_command("postfix", "reload")
    if plan.removes_transport:
        run_command("postsuper", "-r", "ALL", "incoming", "deferred")


def _verify_mail_path(settings: Settings, smtp_service: str) -> list[Finding]:
    deadline = time.monotonic() + _RELOAD_TIMEOUT_SECONDS
    while True:
        is_last_attempt = time.monotonic() > deadline
        findings = _check_routes(settings, smtp_service)
        if not (problems := [each.text for each in findings if each.level == "problem"]):
            return findings
        if is_last_attempt:
            raise UnavailableError("\n".join((*problems, "Postfix's log has the details.")))
        time.sleep(_RETRY_DELAY_SECONDS)


def _check_routes(settings: Settings, smtp_service: str) -> list[Finding]:
    return [
        check_reinjection_route(settings, "milter" if settings.milter else "proxy")[0],
        *check_mail_path(settings, smtp_service, can_probe=True),
    ]


def apply_undo(plan: Plan) -> None:
    """Every step can be repeated, so a failed run is completed by another."""
    record, service = plan.record, get_service()
    record.is_complete = False
    write_file(FileChange(RECORD_PATH, msgspec.json.encode(record)))
    for change in plan.postfix_files:
        write_file(change)
    _reload_postfix(plan)
    for change in plan.dovecot_files:
        write_file(change)
    if any("dovecot" in Path(name).parts for name in record.files):
        activate_dovecot_files()
    service.stop()
    service.set_enabled(record.was_enabled)
    for change in plan.service_files:
        write_file(change)
    service.reload_units()
    if record.was_running:
        _start_with_current_settings()
    if record.created_link and LINK_PATH.is_symlink():
        LINK_PATH.unlink()
    if record.created_user:
        remove_service_user([Path(name) for name in record.data_directories])
    for name in reversed(record.created_directories):
        remove_empty_directory(Path(name))
    RECORD_PATH.unlink()
