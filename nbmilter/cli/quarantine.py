import sys
from collections.abc import Callable, Iterable
lazy import asyncio

import click

from nbmilter.cli import format_error
from nbmilter.cli.common import (
    format_local_time,
    get_invoking_user,
    json_option,
    open_command_store,
    parse_timestamp,
    pass_settings,
    print_json,
    print_table,
)
from nbmilter.errors import InvalidInputError, UserError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.auth.principal import Principal
lazy from nbmilter.config.root import Settings
lazy from nbmilter.mail.parser import parse_message
lazy from nbmilter.mail.spool import iter_chunks
lazy from nbmilter.quarantine.service import QuarantineService, describe_deny_entry
lazy from nbmilter.schemas import QuarantinedMessageOutput

recipient_option = click.option(
    "--recipient", "recipients", multiple=True, metavar="ADDRESS", help="Only for this recipient."
)
ids_argument = click.argument("ids", nargs=-1, required=True, metavar="ID...")


@click.group("quarantine")
def quarantine_group() -> None:
    """List, show, release, confirm and delete quarantined mail.

    \b
    Examples:
      nbmilter quarantine list
      nbmilter quarantine release 1798909200.3fa81c90be27
    """


@quarantine_group.command("list")
@pass_settings
@json_option
@recipient_option
@click.option(
    "--since",
    type=parse_timestamp,
    metavar="WHEN",
    help="Only mail quarantined since then: an age such as 2h, or a date and time.",
)
def list_messages(
    settings: Settings, as_json: bool, recipients: tuple[str, ...], since: float | None
) -> None:
    """List quarantined mail, oldest first.

    \b
    Examples:
      nbmilter quarantine list --recipient sales@example.org
      nbmilter quarantine list --since 24h --json
    """
    messages = open_quarantine_service(settings).list_messages(recipients)
    if since is not None:
        messages = (message for message in messages if message.quarantined_at >= since)
    if as_json:
        for message in messages:
            print_json(QuarantinedMessageOutput.from_object(message))
    elif rows := [
        (
            message.id,
            format_local_time(message.quarantined_at),
            message.score,
            message.sender or "<>",
            ", ".join(message.recipients),
            message.subject,
        )
        for message in messages
    ]:
        print_table(("ID", "Time", "Score", "Sender", "Recipients", "Subject"), rows)
    elif since is not None:
        click.echo(f"No mail is quarantined since {format_local_time(since)}.")
    else:
        click.echo("No mail is quarantined.")


@quarantine_group.command("show")
@pass_settings
@click.option("--raw", is_flag=True, help="Write the original bytes, to a file or a pipe.")
@click.argument("quarantine_id", metavar="ID")
def show_message(settings: Settings, raw: bool, quarantine_id: str) -> None:
    """Show a quarantined message's envelope, verdict and text.

    \b
    Example:
      nbmilter quarantine show --raw 1798909200.3fa81c90be27 > message.eml
    """
    service = open_quarantine_service(settings)
    message, content = service.get_message(quarantine_id), service.read_content(quarantine_id)
    if raw:
        if sys.stdout.isatty():
            raise InvalidInputError(
                "--raw output can control a terminal. Redirect it to a file or a pipe"
            )
        sys.stdout.buffer.writelines(iter_chunks(content))
        return
    fields = {
        "Time": format_local_time(message.quarantined_at),
        "Score": f"{message.score} ({message.reason})",
        "Client": message.envelope.client.address or "unknown",
        "Sender": message.sender or "<>",
        "Recipients": ", ".join(message.recipients),
        "From": message.author,
        "Subject": message.subject,
        "Size": f"{message.size:,} bytes",
    }
    for title, value in fields.items():
        click.echo(f"{title + ':':12}{sanitize_text(value)}")
    click.echo()
    for line in parse_message(content).text.splitlines():
        click.echo(sanitize_text(line, len(line)))


@quarantine_group.command("release")
@pass_settings
@recipient_option
@ids_argument
def release_messages(settings: Settings, recipients: tuple[str, ...], ids: tuple[str, ...]) -> None:
    """Deliver quarantined mail, and train on it as ham.

    \b
    Example:
      nbmilter quarantine release 1798909200.3fa81c90be27
    """
    service = open_quarantine_service(settings)

    def release_one(quarantine_id: str) -> str:
        note = sanitize_text(describe_deny_entry(service.get_message(quarantine_id)))
        coroutine = service.release_message(quarantine_id, recipients or None)
        return f"Released {quarantine_id} to {', '.join(asyncio.run(coroutine))}. {note}".rstrip()

    _apply_to_each(ids, release_one)


@quarantine_group.command("confirm")
@pass_settings
@recipient_option
@ids_argument
def confirm_messages(settings: Settings, recipients: tuple[str, ...], ids: tuple[str, ...]) -> None:
    """Confirm quarantined mail as spam, and train on it.

    It leaves the digests, and stays in the quarantine until it expires.

    \b
    Example:
      nbmilter quarantine confirm 1798909200.3fa81c90be27
    """
    service = open_quarantine_service(settings)

    def confirm_one(quarantine_id: str) -> str:
        service.confirm_spam(quarantine_id, recipients or None)
        return f"Confirmed {quarantine_id} as spam."

    _apply_to_each(ids, confirm_one)


@quarantine_group.command("delete")
@pass_settings
@recipient_option
@ids_argument
def delete_messages(settings: Settings, recipients: tuple[str, ...], ids: tuple[str, ...]) -> None:
    """Delete quarantined mail permanently, without training on it.

    \b
    Example:
      nbmilter quarantine delete 1798909200.3fa81c90be27
    """
    service = open_quarantine_service(settings)

    def delete_one(quarantine_id: str) -> str:
        service.delete_message(quarantine_id, recipients or None)
        return f"Deleted {quarantine_id}."

    _apply_to_each(ids, delete_one)


def open_quarantine_service(settings: Settings) -> QuarantineService:
    principal = Principal.for_administrator(get_invoking_user())
    return QuarantineService(settings, open_command_store(settings), principal)


def _apply_to_each(ids: Iterable[str], operation: Callable[[str], str]) -> None:
    """Print the result of `operation` for each ID, and raise all errors together at the end."""
    errors = []
    for quarantine_id in ids:
        try:
            click.echo(operation(quarantine_id))
        except UserError as error:
            errors.append(error)
    if errors:
        raise click.ClickException("\n".join(format_error(error) for error in errors))
