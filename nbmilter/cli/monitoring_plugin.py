"""`--check`: the output and exit codes of a Nagios plugin, which Icinga and others read too."""

import sys
from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NoReturn

import click

from nbmilter.cli import format_error
from nbmilter.errors import UnavailableError
from nbmilter.util.text import sanitize_text

check_option = click.option(
    "--check",
    "is_check",
    is_flag=True,
    help="Run as a Nagios plugin, and exit with 0 (OK), 1 (WARNING), 2 (CRITICAL) or 3 (UNKNOWN).",
)


class PluginState(IntEnum):
    OK = 0
    WARNING = 1
    CRITICAL = 2
    UNKNOWN = 3


class PluginCommand(click.Command):
    """With `--check`, reports errors as plugin states. Click's exit codes would be misread."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        is_check = "--check" in args and not ctx.resilient_parsing
        try:
            remaining_args = super().parse_args(ctx, args)
            if is_check and ctx.params["as_json"]:
                ctx.fail("--check and --json are mutually exclusive.")
        except click.UsageError as error:
            if is_check:
                exit_with_state(PluginState.UNKNOWN, error.format_message())
            raise
        return remaining_args

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if not ctx.params["is_check"]:
                raise
            is_outage = isinstance(error, UnavailableError)
            summary, *details = (format_error(error) or repr(error)).split("\n")
            exit_with_state(
                PluginState.CRITICAL if is_outage else PluginState.UNKNOWN, summary, details
            )


def exit_with_state(
    state: PluginState,
    summary: str,
    details: Iterable[str] = (),
    performance_data: Mapping[str, int] = frozendict(),
) -> NoReturn:
    first_line = f"NBMILTER {state.name} - {_escape_text(summary)}"
    if performance_data:
        values = (f"{label}={value}" for label, value in performance_data.items())
        first_line += f" | {' '.join(values)}"
    click.echo("\n".join((first_line, *map(_escape_text, details))))
    sys.exit(state.value)


def _escape_text(text: str) -> str:
    return sanitize_text(text).replace("|", "/")  # A "|" starts the performance data.
