"""The command line: the root command, and its error handling."""

import atexit
import gc
import os
import re
import sys

import click

from nbmilter import __version__
from nbmilter.cli import commands
from nbmilter.util.memory import defer_garbage_collection
lazy from nbmilter.errors import UserError
lazy from nbmilter.util.text import sanitize_text

_EMPTY_ARGUMENT = re.compile(r"(--[\w-]+=)?")


def format_error(error: Exception) -> str:
    """Return the message of `error`, sanitized for a terminal."""
    lines = (sanitize_text(line) for line in str(error).split("\n"))
    hint = ". Try it with sudo." if isinstance(error, PermissionError) else ""
    return "\n".join(lines) + hint


class RootGroup(click.Group):
    """Dispatches to `commands`, and prints expected errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [name.replace("_", "-") for name in dir(commands) if not name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        is_known = cmd_name in self.list_commands(ctx)
        return getattr(commands, cmd_name.replace("-", "_")) if is_known else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        # An empty path would mean the working directory, and all the mail in it.
        if not ctx.resilient_parsing and any(map(_EMPTY_ARGUMENT.fullmatch, args)):
            ctx.fail("An argument is empty. Is a shell variable unset?")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (UserError, OSError) as error:
            raise click.ClickException(format_error(error)) from error


@click.group("nbmilter", cls=RootGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="nbmilter %(version)s")
def root_command() -> None:
    """A naive Bayes spam filter for Postfix.

    \b
    Examples:
      nbmilter demo                   filter sample mail, with no Postfix
      nbmilter setup                  install the service, and connect Postfix to it
      nbmilter init /var/vmail        train on existing mailboxes
      nbmilter quarantine list        list the quarantined mail
    """


def main() -> None:
    # No command multiplies large matrices, and creating BLAS threads slows every start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # A subject that the terminal's encoding cannot represent must not abort a command.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # Freezing skips the garbage collection of every imported module at interpreter shutdown.
    atexit.register(gc.freeze)
    defer_garbage_collection()
    root_command(prog_name="nbmilter")
