"""Edits a temporary copy of main.cf and master.cf with `postconf`, and reverts recorded edits."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from nbmilter.config.postfix_commands import (
    INTERACTIVE_TIMEOUT_SECONDS,
    parse_postconf_output,
    run_postfix_command,
)
from nbmilter.config.postfix_syntax import split_list
from nbmilter.postfix.config_generator import format_option
from nbmilter.postfix.listeners import PostfixListener, has_endpoint
from nbmilter.postfix.report_addresses import remove_report_entries
from nbmilter.setup.record import PostfixEdits, SetupRecord, ValueEdit
from nbmilter.setup.system import FileChange

FILE_NAMES = ("main.cf", "master.cf")


def query_postconf(*arguments: str) -> str:
    return run_postfix_command(
        "postconf", *arguments, timeout_seconds=INTERACTIVE_TIMEOUT_SECONDS
    ).strip()


def get_config_directory() -> Path:
    return Path(query_postconf("-h", "config_directory"))


class PostfixEditor:
    def __init__(self, config_directory: Path, staging_directory: Path) -> None:
        self.edits = PostfixEdits()
        self._config_directory = config_directory
        self._staging_directory = staging_directory
        for path in config_directory.iterdir():
            if path.name in FILE_NAMES:
                self._write_file(path.name, path.read_bytes())
            else:  # For the tables that are named by $config_directory.
                (staging_directory / path.name).symlink_to(path)

    def read_files(self) -> list[FileChange]:
        """Return the content of the copies, with the paths of the real files."""
        return [
            FileChange(self._config_directory / name, (self._staging_directory / name).read_bytes())
            for name in FILE_NAMES
        ]

    def read_effective_values(self) -> set[str]:
        """Return the configuration in a form that ignores comments, order and line breaks."""
        return {line for flag in ("-n", "-P") for line in query_postconf(flag).splitlines()}

    def read_parameter(self, name: str) -> str | None:
        """Return the unexpanded value of `name`, or None if main.cf does not set it."""
        return parse_postconf_output(query_postconf("-n", name)).get(name)

    def read_options(self, service: str) -> dict[str, str]:
        """Return the unexpanded -o options of `service`, which is written as `name/type`."""
        options = parse_postconf_output(query_postconf("-P", service))
        return {name.removeprefix(f"{service}/"): value for name, value in options.items()}

    def restore_paths(self, listener: PostfixListener) -> PostfixListener:
        """Return `listener` with $config_directory expanded to the real directory."""
        paths = str(self._staging_directory), str(self._config_directory)
        parameters = {name: value.replace(*paths) for name, value in listener.parameters.items()}
        return replace(listener, parameters=parameters)

    def set_parameter(self, name: str, value: str) -> None:
        if (original := self.read_parameter(name)) != value:
            self.edits.parameters[name] = ValueEdit(original, value)
            self._edit_config("-e", f"{name}={value}")

    def add_service(self, service: str, line: str) -> None:
        """Add the master.cf entry `line`, unless `service` exists."""
        if not query_postconf("-M", service):
            self.edits.added_services.append(service)
            self._edit_config("-Me", f"{service}={line}")

    def set_options(self, service: str, options: dict[str, str]) -> None:
        current = self.read_options(service)
        changed = {name: value for name, value in options.items() if current.get(name) != value}
        for name, value in changed.items():
            edits = self.edits.options.setdefault(service, {})
            edits.setdefault(name, ValueEdit(current.get(name), value)).installed = value
        self._write_options(service, changed)

    def revert_edits(self, record: SetupRecord) -> dict[str, dict[str, str]]:
        """Remove the edits of `record`, and keep those that others have made since.

        Return the options that others have set on the services that this removes.
        """
        edits, modified_names = record.postfix_edits, set()
        for path, content, _ in self.read_files():
            file = record.files.get(str(path))
            if file and file.original is not None and file.installed == content:
                self._write_file(path.name, file.original)
            else:
                modified_names.add(path.name)
        if "main.cf" in modified_names:
            for name, edit in edits.parameters.items():
                value = _revert_value(self.read_parameter(name), edit, edits.milter_endpoint)
                self._edit_config(*(("-X", name) if value is None else ("-e", f"{name}={value}")))
        return self._revert_services(edits) if "master.cf" in modified_names else {}

    def _revert_services(self, edits: PostfixEdits) -> dict[str, dict[str, str]]:
        custom_options = {}
        for service, option_edits in edits.options.items():
            current = self.read_options(service)
            if service in edits.added_services:
                custom_options[service] = {
                    name: value
                    for name, value in current.items()
                    if name not in option_edits or option_edits[name].installed != value
                }
                self._edit_config("-MX", service)
            elif current:
                values = {
                    name: _revert_value(current.get(name), edit, edits.milter_endpoint)
                    for name, edit in option_edits.items()
                }
                self._edit_config("-PX", *(f"{service}/{name}" for name in values))
                self._write_options(service, {k: v for k, v in values.items() if v is not None})
        return custom_options

    def _write_options(self, service: str, options: dict[str, str]) -> None:
        if options:
            # `postconf -Pe` refuses a value with whitespace, so the whole entry is replaced.
            self._edit_config("-PX", *(f"{service}/{name}" for name in options))
            arguments = (f"-o {format_option(name, value)}" for name, value in options.items())
            line = " ".join((query_postconf("-M", service), *arguments))
            self._edit_config("-Me", f"{service}={line}")

    def _edit_config(self, *arguments: str) -> None:
        query_postconf("-c", str(self._staging_directory), *arguments)
        for name in FILE_NAMES:
            self._backdate_file(name)

    def _write_file(self, name: str, content: bytes) -> None:
        (self._staging_directory / name).write_bytes(content)
        self._backdate_file(name)

    def _backdate_file(self, name: str) -> None:
        """Postfix's programs wait 2 s before they read a file with a current mtime."""
        os.utime(self._staging_directory / name, (0, 0))


@contextmanager
def edit_postfix_copy() -> Iterator[PostfixEditor]:
    """Within this context, every Postfix program reads the copy."""
    config_directory, previous_value = get_config_directory(), os.environ.get("MAIL_CONFIG")
    with tempfile.TemporaryDirectory(prefix="nbmilter-setup-") as name:
        editor = PostfixEditor(config_directory, Path(name))
        os.environ["MAIL_CONFIG"] = name
        try:
            yield editor
        finally:
            del os.environ["MAIL_CONFIG"]
            if previous_value is not None:
                os.environ["MAIL_CONFIG"] = previous_value


def _revert_value(current: str | None, edit: ValueEdit, milter_endpoint: str) -> str | None:
    if current == edit.installed:
        return edit.original
    if current and milter_endpoint and has_endpoint(current, milter_endpoint):
        entries = split_list(current)
        return ", ".join(entry for entry in entries if not has_endpoint(entry, milter_endpoint))
    return current and remove_report_entries(current)
