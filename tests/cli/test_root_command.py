"""The root command: the command table, lazy imports, error output and JSON encoding."""

import json
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from nbmilter.cli import format_error, root_command
from nbmilter.cli.common import format_json_line
from nbmilter.errors import InvalidInputError
from nbmilter.schemas import VocabularyEntryOutput
from tests.support.mail import make_ham

_LIST_MODULES_AT_EXIT = """\
import atexit, sys
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
import nbmilter.__main__
"""


def list_imported_modules(*arguments):
    command = [sys.executable, "-c", _LIST_MODULES_AT_EXIT, *map(str, arguments)]
    process = subprocess.run(command, input=make_ham(), capture_output=True)
    assert b"Traceback" not in process.stderr, process.stderr
    return set(process.stderr.decode().splitlines()[-1].split())


def test_command_names_match_table():
    context = click.Context(root_command)
    names = root_command.list_commands(context)
    assert {"move-store", "serve"} <= set(names)
    assert [root_command.get_command(context, name).name for name in names] == names


@pytest.mark.parametrize("name", ["move_store", "__doc__", "common"])
def test_unknown_command_is_usage_error(name):
    result = CliRunner().invoke(root_command, [name])
    assert result.exit_code == 2 and "No such command" in result.stderr


def test_version_imports_no_subcommand():
    modules = list_imported_modules("--version")
    assert "click" in modules
    assert not modules & {"nbmilter.cli.common", "msgspec", "yaml"}


def test_help_imports_no_large_library():
    modules = list_imported_modules("--help")
    assert "nbmilter.cli.lessons" in modules
    assert not modules & {"numpy", "sqlalchemy", "aiohttp", "imapclient"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "used_module", "unused_module"),
    [
        ("trace", "sqlalchemy", "numpy"),
        ("quarantine list", "sqlalchemy", "numpy"),
        ("score", "numpy", "sqlalchemy"),
        ("train --ham -", "numpy", "imapclient"),
    ],
)
def test_command_imports_only_required_libraries(site, command, used_module, unused_module):
    site.run("status")  # Creates the store.
    modules = list_imported_modules(*command.split(), "--config", site.config)
    assert used_module in modules
    assert not modules & {unused_module, "aiohttp", "aiosmtpd", "alembic"}


def test_error_message_keeps_lines_and_loses_control_characters():
    assert format_error(InvalidInputError("first\x1b[2J\nsecond")) == "first [2J\nsecond"


def test_json_output_escapes_non_ascii_and_surrogates():
    text = "café \x9b \udcff"
    line = format_json_line(VocabularyEntryOutput(None, "word", text))
    assert line.isascii()
    assert json.loads(line) == {"weight": None, "kind": "word", "text": text}
