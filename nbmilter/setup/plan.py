"""Works out what `setup` and `setup --undo` would change. Changes nothing."""

import copy
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from nbmilter.config.loader import DEFAULT_PATH, parse_settings
from nbmilter.config.root import Settings
from nbmilter.errors import ConflictError, NotFoundError
from nbmilter.setup.dovecot import plan_dovecot_files
from nbmilter.setup.placement import SettingValues, choose_placement
from nbmilter.setup.postfix_editor import FILE_NAMES, edit_postfix_copy
from nbmilter.setup.postfix_hooks import connect_postfix, find_public_listeners
from nbmilter.setup.record import FileRecord, SetupRecord, load_record
from nbmilter.setup.service import (
    LINK_PATH,
    LOG_PATH,
    SERVICE_USER,
    build_service_files,
    get_data_directories,
    get_program_command,
    get_program_version,
    get_service,
    has_service_user,
    has_systemd,
    is_daemon_healthy,
    read_packaged_file,
)
from nbmilter.setup.settings_editor import set_setting
from nbmilter.setup.system import FileChange, find_program, list_missing_directories, read_file


@dataclass
class Plan:
    record: SetupRecord  # For `setup`, as it will be afterwards.
    service_files: list[FileChange] = field(default_factory=list)
    dovecot_files: list[FileChange] = field(default_factory=list)
    postfix_files: list[FileChange] = field(default_factory=list)
    actions: list[str] = field(default_factory=list)  # Descriptions of the other changes.
    notes: list[str] = field(default_factory=list)
    # Whether queued mail may name a content_filter transport that the plan removes.
    removes_transport: bool = False

    @property
    def files(self) -> list[FileChange]:
        return [*self.service_files, *self.dovecot_files, *self.postfix_files]


@dataclass
class SetupPlan(Plan):
    settings: Settings = field(default_factory=Settings)
    smtp_service: str = ""
    placement_reasons: list[str] = field(default_factory=list)
    creates_user: bool = False
    creates_link: bool = False
    creates_reports_directory: bool = False
    starts_daemon: bool = False
    previous_settings: bytes = b""  # The settings file of the last run.
    is_resumed: bool = False  # Whether the previous run was killed.


def read_settings_text() -> str:
    content = read_file(DEFAULT_PATH)
    if content is None:
        return read_packaged_file("nbmilter.yaml")
    parse_settings(DEFAULT_PATH, content)
    return content.decode(errors="surrogateescape")


def plan_setup(smtp_service: str | None, extra_values: SettingValues) -> SetupPlan:
    if not find_program("postconf"):
        raise NotFoundError("postconf is not installed. Run setup on the host that runs Postfix")
    previous_record = load_record()
    plan = SetupPlan(copy.deepcopy(previous_record) or SetupRecord())
    record = plan.record
    plan.is_resumed = previous_record is not None and not previous_record.is_complete
    content = _plan_settings_and_postfix(plan, smtp_service, extra_values)
    if content != (current_content := read_file(DEFAULT_PATH)):
        plan.service_files.append(FileChange(DEFAULT_PATH, content))
        _record_file(record, DEFAULT_PATH, current_content, content)
    directories = get_data_directories(plan.settings)
    plan.service_files += _select_outdated_files(
        plan, build_service_files(get_program_command(), directories)
    )
    dovecot_files, dovecot_notes = plan_dovecot_files(directories[1])
    plan.dovecot_files = _select_outdated_files(plan, dovecot_files)
    plan.notes += dovecot_notes
    plan.creates_reports_directory = bool(dovecot_files) and not directories[1].exists()
    record.data_directories = list(dict.fromkeys(map(str, directories)))
    for directory in (*(change.path.parent for change in plan.files), directories[1]):
        missing_directories = map(str, list_missing_directories(directory))
        record.created_directories = [
            *dict.fromkeys([*record.created_directories, *missing_directories])
        ]
    _plan_actions(plan, content, is_first_run=previous_record is None)
    return plan


def _plan_settings_and_postfix(
    plan: SetupPlan, smtp_service: str | None, extra_values: SettingValues
) -> bytes:
    """Return the content of the settings file."""
    text, record = read_settings_text(), plan.record
    settings = parse_settings(DEFAULT_PATH, text.encode(errors="surrogateescape"))
    with edit_postfix_copy() as editor:
        current_values = editor.read_effective_values()
        custom_options = editor.revert_edits(record)
        original_files = editor.read_files()
        listeners = find_public_listeners(settings, smtp_service or record.smtp_service or None)
        listeners = [editor.restore_paths(listener) for listener in listeners]
        values, plan.placement_reasons = choose_placement(settings, listeners)
        for name, value in (values | extra_values).items():
            text = set_setting(text, name, value)
        content = text.encode(errors="surrogateescape")
        plan.settings = parse_settings(DEFAULT_PATH, content)
        plan.smtp_service = listeners[0].name
        record.smtp_service = smtp_service or record.smtp_service
        connect_postfix(editor, plan.settings, listeners)
        edits = copy.deepcopy(editor.edits)
        for service in custom_options.keys() & set(edits.added_services):
            editor.set_options(service, custom_options[service])
        if editor.read_effective_values() != current_values:
            plan.removes_transport = _has_transport(record)
            record.postfix_edits = edits
            plan.removes_transport &= not _has_transport(record)
            for original, change in zip(original_files, editor.read_files(), strict=True):
                record.files[str(change.path)] = FileRecord(original.content, change.content or b"")
                if change.content != read_file(change.path):
                    plan.postfix_files.append(change)
    if plan.settings.milter and (maps := listeners[0].parameters["smtpd_milter_maps"]):
        plan.notes.append(f"The clients in smtpd_milter_maps ({maps}) bypass nbmilter.")
    return content


def _plan_actions(plan: SetupPlan, settings_content: bytes, *, is_first_run: bool) -> None:
    record, service, command = plan.record, get_service(), get_program_command()
    is_running = service.is_running()
    if is_first_run:
        record.was_running, record.was_enabled = is_running, service.is_enabled()
    plan.creates_user = not has_service_user()
    plan.creates_link = len(command) == 1 and not os.path.lexists(LINK_PATH)
    record.created_user |= plan.creates_user
    record.created_link |= plan.creates_link
    plan.previous_settings = record.verified_settings
    versions = get_program_version(), settings_content
    plan.starts_daemon = (
        not is_running
        or versions != (record.program_version, record.verified_settings)
        or bool(plan.service_files or plan.creates_reports_directory or plan.is_resumed)
    )
    record.program_version, record.verified_settings = versions
    if not is_running and is_daemon_healthy(plan.settings):
        plan.starts_daemon = False
        plan.notes.append("nbmilter was started by another program. Restart it after changes.")
    elif not has_systemd():
        plan.notes.append(
            f"systemd is not running, so nbmilter runs in the background, and logs to {LOG_PATH}. "
            f"Postfix defers mail while it is down. To start it at boot, run `{shlex.join(command)}"
            " setup --yes` after Postfix starts, or have your supervisor run `setpriv "
            f"--reuid={SERVICE_USER} --regid={SERVICE_USER} --init-groups {shlex.join(command)} "
            "serve`."
        )
    actions = {
        f"Create the user {SERVICE_USER}": plan.creates_user,
        f"Link {LINK_PATH} to {command[0]}": plan.creates_link,
        f"Create {record.data_directories[-1]}": plan.creates_reports_directory,
        "Enable nbmilter.service": not service.is_enabled(),
        f"{'Restart' if is_running else 'Start'} nbmilter": plan.starts_daemon,
        "Compile the Sieve scripts, and reload Dovecot": plan.dovecot_files,
        "Reload Postfix": plan.postfix_files or plan.is_resumed,
    }
    plan.actions = [action for action, is_needed in actions.items() if is_needed]


def _select_outdated_files(plan: Plan, changes: list[FileChange]) -> list[FileChange]:
    """Record and return the `changes` to make. A file that was edited after setup is kept."""
    outdated_changes = []
    for change in changes:
        content = read_file(change.path)
        if content == change.content:
            continue
        if _is_edited(plan.record, change.path, content):
            if plan.record.files[str(change.path)].installed != change.content:
                plan.notes.append(
                    f"{change.path} is outdated, and is kept because it was edited. To get the "
                    "new version, move it away and run setup again."
                )
            continue
        _record_file(plan.record, change.path, content, change.content or b"")
        outdated_changes.append(change)
    return outdated_changes


def _is_edited(record: SetupRecord, path: Path, content: bytes | None) -> bool:
    file = record.files.get(str(path))
    return file is not None and content not in (None, file.installed, file.original)


def _record_file(record: SetupRecord, path: Path, current: bytes | None, installed: bytes) -> None:
    file = record.files.get(str(path))
    original = file.original if file and not _is_edited(record, path, current) else current
    record.files[str(path)] = FileRecord(original, installed)


def _has_transport(record: SetupRecord) -> bool:
    return "nbmilter/unix" in record.postfix_edits.added_services


def plan_undo() -> Plan:
    if (record := load_record()) is None:
        raise ConflictError("setup has changed nothing on this host, so there is nothing to undo")
    plan = Plan(record, removes_transport=_has_transport(record))
    with edit_postfix_copy() as editor:
        editor.revert_edits(record)
        plan.postfix_files = [
            change for change in editor.read_files() if change.content != read_file(change.path)
        ]
    for name, file in record.files.items():
        path, content = Path(name), read_file(Path(name))
        if path.name in FILE_NAMES or content == file.original:
            continue
        is_dovecot_file = "dovecot" in path.parts
        changes = plan.dovecot_files if is_dovecot_file else plan.service_files
        if _is_edited(record, path, content):
            if path == DEFAULT_PATH:
                plan.notes.append(f"{path} is kept, because it was edited.")
                continue
            changes.append(FileChange(path.with_name(f"{path.name}.save"), content))
        changes.append(FileChange(path, file.original))
    actions = {
        "Reload Postfix": True,
        "Reload Dovecot": plan.dovecot_files,
        f"{'Restart' if record.was_running else 'Stop'} nbmilter": True,
        f"Remove {LINK_PATH}": record.created_link,
        f"Remove the user {SERVICE_USER}": record.created_user,
    }
    plan.actions = [action for action, is_needed in actions.items() if is_needed]
    plan.notes.append(
        f"{record.data_directories[0]} is kept, with the training samples and the quarantine. "
        "Quarantined mail can be released only while nbmilter is set up."
    )
    return plan
