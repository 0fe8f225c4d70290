"""Generates nbmilter(1) from the commands' help texts at run time, so it is always current."""

import inspect
import re
from collections.abc import Iterator

import click

from nbmilter import __version__
from nbmilter.config.loader import DEFAULT_PATH

_DEFINITION_SECTIONS = {
    "EXIT STATUS": {
        "0": "Success.",
        "1": "The command failed for some or all of its input, or doctor found a problem.",
        "2": "The command line is invalid.",
        "0, 1, 2, 3": "With --check: OK, WARNING, CRITICAL and UNKNOWN.",
    },
    "ENVIRONMENT": {
        "NBMILTER_CONFIG": "The settings file, unless --config is given.",
        "NBMILTER_LOG_FORMAT": "The default of serve --log-format.",
    },
    "FILES": {
        str(DEFAULT_PATH): "The default settings file.",
        "/var/lib/nbmilter": "The default state_dir: model, samples, quarantine and journal.",
    },
}
_ESCAPES = str.maketrans({"\\": r"\e", "-": r"\-", "'": r"\(aq", "`": r"\(ga", '"': r"\(dq"})


@click.command("man")
@click.pass_context
def print_man_page(context: click.Context) -> None:
    """Print the man page, in roff format.

    \b
    Examples:
      nbmilter man | man -l -
      nbmilter man > /usr/local/share/man/man1/nbmilter.1
    """
    click.echo(render_man_page(context.find_root().command), nl=False)


def render_man_page(root_command: click.Command) -> str:
    context = click.Context(root_command, info_name="nbmilter", **root_command.context_settings)
    lines = [
        f'.TH NBMILTER 1 "" "nbmilter {__version__}" "User Commands"',
        ".nh",
        ".ad l",
        ".SH NAME",
        rf"nbmilter \- {_escape_text(root_command.get_short_help_str(80).removesuffix('.'))}",
        ".SH SYNOPSIS",
        *_format_usage(context),
        ".SH DESCRIPTION",
        *_format_help(context),
        ".SH COMMANDS",
        *_format_subcommands(context),
    ]
    for title, definitions in _DEFINITION_SECTIONS.items():
        lines.append(f".SH {title}")
        for term, text in definitions.items():
            lines += _format_definition(term, text)
    lines += [".SH SEE ALSO", ".BR postfix (1),", ".BR postconf (5),", ".BR master (5)"]
    return "\n".join(lines) + "\n"


def _format_subcommands(parent: click.Context) -> Iterator[str]:
    if isinstance(group := parent.command, click.Group):
        for name in group.list_commands(parent):
            if (command := group.get_command(parent, name)) and not command.hidden:
                context = click.Context(command, parent, name)
                yield f".SS {_escape_text(context.command_path)}"
                yield from _format_usage(context)
                yield from _format_help(context)
                yield from _format_subcommands(context)


def _format_usage(context: click.Context) -> list[str]:
    arguments = " ".join(context.command.collect_usage_pieces(context))
    return [rf"\fB{_escape_text(context.command_path)}\fR {_escape_text(arguments)}"]


def _format_help(context: click.Context) -> Iterator[str]:
    command = context.command
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        yield ".PP"
        if paragraph.startswith("\b\n"):  # Click's marker of a preformatted paragraph.
            yield from (".nf", _escape_text(paragraph[2:]), ".fi")
        else:
            yield _escape_text(paragraph)
    for parameter in command.params if context.parent else command.get_params(context):
        if isinstance(parameter, click.Option) and (record := parameter.get_help_record(context)):
            yield from _format_definition(*record)


def _format_definition(term: str, text: str) -> list[str]:
    breakable_term = _escape_text(term).replace("|", r"|\:")  # A list of choices may be long.
    return [".TP", rf"\fB{breakable_term}\fR", _escape_text(text)]


def _escape_text(text: str) -> str:
    escaped = re.sub(r"(?m)^\.", r"\\&.", text.translate(_ESCAPES))
    return re.sub(r"[^\x00-\x7f]", lambda match: rf"\[u{ord(match[0]):04X}]", escaped)
