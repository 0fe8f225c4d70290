"""The IMAP options and source arguments that `init` and `train` share."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import click

from nbmilter.errors import InvalidInputError
from nbmilter.mailboxes.imap_url import ImapAccount, ImapUrl, is_imap_url, parse_imap_url
lazy from nbmilter.mailboxes.imap import ImapSource

IMAP_VALUE_OPTIONS = ("--password-file", "--master-user", "--ca-file")
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def imap_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the IMAP options to `command`, which gets them as the ImapSource `imap_source`."""

    @click.option(
        "--password-file",
        type=_EXISTING_FILE,
        help="IMAP: read the password from the first line of this file, instead of prompting.",
    )
    @click.option("--master-user", metavar="USER", help="IMAP: log in as this Dovecot master user.")
    @click.option("--ca-file", type=_EXISTING_FILE, help="IMAP: trust only these PEM certificates.")
    @wraps(command)
    def run_command(
        *args: Any,
        password_file: Path | None,
        master_user: str | None,
        ca_file: Path | None,
        **kwargs: Any,
    ) -> None:
        @cache
        def read_password_file(path: Path) -> str:
            try:
                password = path.read_text(encoding="utf-8-sig").partition("\n")[0]
            except UnicodeError:
                raise InvalidInputError(f"{path} is not UTF-8 text") from None
            if not password:
                raise InvalidInputError(f"the first line of {path} is empty, expected a password")
            return password

        @cache
        def get_password(account: ImapAccount) -> str:
            if password_file:
                return read_password_file(password_file)
            if not sys.stdin.isatty():
                raise InvalidInputError(
                    f"{account} needs --password-file, because standard input is not a terminal"
                )
            return str(click.prompt(f"Password for {account}", hide_input=True, err=True))

        command(*args, imap_source=ImapSource(get_password, master_user, ca_file), **kwargs)

    return run_command


def parse_sources(arguments: Iterable[str]) -> list[Path | ImapUrl]:
    return [
        parse_imap_url(argument) if is_imap_url(argument) else Path(argument)
        for argument in arguments
    ]
