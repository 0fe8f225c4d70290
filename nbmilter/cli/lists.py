"""The commands `allow`, `deny` and `preferences`."""

from collections.abc import Callable
from typing import BinaryIO

import click

from nbmilter.cli.common import (
    get_invoking_user,
    json_option,
    open_command_store,
    pass_settings,
    print_json,
    print_table,
)
from nbmilter.util.text import sanitize_text
lazy from nbmilter.auth.principal import Principal
lazy from nbmilter.config.root import Settings
lazy from nbmilter.filtering.preference_service import PreferenceService
lazy from nbmilter.filtering.spamassassin_lists import convert_lists
lazy from nbmilter.schemas import ListEntryOutput, PreferencesOutput
lazy from nbmilter.storage.preferences import DigestFrequency, ListName


def _check_recipient(_context: click.Context, _option: object, value: str | None) -> str | None:
    if value == "":  # An unset shell variable must not select the whole site.
        raise click.BadParameter("expected an address or a domain")
    return value


_recipient_option = click.option(
    "--recipient",
    metavar="ADDRESS",
    callback=_check_recipient,
    help="For this recipient, or this recipient domain, only.",
)


def _open_service(settings: Settings) -> PreferenceService:
    principal = Principal.for_administrator(get_invoking_user())
    return PreferenceService(settings, open_command_store(settings), principal)


def _create_list_group(name: ListName, summary: str) -> click.Group:
    group = click.Group(
        name,
        help=f"""{summary}

        ENTRY is an address, a domain with its subdomains, or a client network. A change reaches a
        running daemon within two seconds. Entries in the settings file apply too.

        \b
        Examples:
          sudo nbmilter {name} add shop.example
          sudo nbmilter {name} add news@shop.example --recipient erin@example.org
          sudo nbmilter {name} import - < /etc/spamassassin/local.cf
        """,
    )

    def create_subcommand(verb: str, text: str, example: str) -> Callable[..., click.Command]:
        help_text = f"{text}\n\n\b\nExample:\n  sudo nbmilter {name} {verb} {example}"
        return group.command(verb, help=help_text)

    @create_subcommand(
        "add", f"Add ENTRY to the {name} list, for the site or for --recipient.", "shop.example"
    )
    @click.argument("entry")
    @_recipient_option
    @pass_settings
    def add_entry(
        settings: Settings, entry: str, recipient: str | None, unauthenticated: bool = False
    ) -> None:
        stored = _open_service(settings).add_entry(
            name, entry, recipient or "", is_unauthenticated=unauthenticated
        )
        click.echo(f"Added {stored.pattern} to the {name} list of {stored.scope or 'the site'}.")
        is_network = "/" in stored.pattern and "@" not in stored.pattern
        if name == "allow" and not unauthenticated and not is_network:
            click.echo("It applies to mail that passes DMARC, or aligned DKIM or SPF.")

    @create_subcommand(
        "remove", f"Remove ENTRY from the {name} list of the site or --recipient.", "shop.example"
    )
    @click.argument("entry")
    @_recipient_option
    @pass_settings
    def remove_entry(settings: Settings, entry: str, recipient: str | None) -> None:
        _open_service(settings).remove_entry(name, entry, recipient or "")
        click.echo(f"Removed {entry} from the {name} list of {recipient or 'the site'}.")

    @create_subcommand("list", f"List the stored {name} entries.", "--recipient erin@example.org")
    @_recipient_option
    @json_option
    @pass_settings
    def list_entries(settings: Settings, recipient: str | None, as_json: bool) -> None:
        entries = _open_service(settings).list_entries(name, recipient)
        if as_json:
            for entry in entries:
                print_json(ListEntryOutput.from_object(entry))
        elif rows := [
            (
                entry.pattern + " (unauthenticated)" * entry.is_unauthenticated,
                entry.scope or "the site",
                entry.created_by,
            )
            for entry in entries
        ]:
            print_table(("Entry", "For", "Added by"), rows)
        else:
            click.echo(
                f"The store has no {name} entries{f' for {recipient}' if recipient else ''}."
            )

    @create_subcommand(
        "import",
        f"Add the {name} entries of SpamAssassin's local.cf or user_prefs.",
        "- < /etc/spamassassin/local.cf",
    )
    @click.argument("file", type=click.File("rb"))
    @_recipient_option
    @pass_settings
    def import_entries(
        settings: Settings, file: BinaryIO, recipient: str | None, unauthenticated: bool = False
    ) -> None:
        text = file.read().decode("utf-8-sig", errors="replace")
        result = convert_lists(text, name, recipient or "", is_unauthenticated=unauthenticated)
        entries = _open_service(settings).add_entries(result.entries)
        for warning in result.warnings:
            click.echo(f"Skipped {sanitize_text(warning)}", err=True)
        click.echo(f"Entries imported: {len(entries):,}. Skipped: {len(result.warnings):,}.")

    if name == "allow":
        for command in (add_entry, import_entries):
            click.option(
                "--unauthenticated",
                is_flag=True,
                help="Allow the sender without a DMARC, DKIM or SPF pass. Anyone can forge it.",
            )(command)
    return group


allow_group = _create_list_group("allow", "Manage the senders whose mail is always delivered.")
deny_group = _create_list_group("deny", "Manage the senders whose mail scores 10.0.")


@click.command("preferences")
@click.argument("address")
@click.option(
    "--tag-only/--no-tag-only",
    "is_tag_only",
    default=None,
    help="Whether spam is only flagged, and never quarantined or rejected.",
)
@click.option(
    "--digest",
    "digest_frequency",
    type=click.Choice(["scheduled", "daily", "weekly", "never"]),
    help="How often to send a digest. scheduled is at each of digest.times.",
)
@json_option
@pass_settings
def edit_preferences(
    settings: Settings,
    address: str,
    is_tag_only: bool | None,
    digest_frequency: DigestFrequency | None,
    as_json: bool,
) -> None:
    """Show or change the preferences of the mailbox that ADDRESS delivers to.

    \b
    Example:
      sudo nbmilter preferences erin@example.org --tag-only
    """
    service = _open_service(settings)
    service.update_preferences(address, is_tag_only=is_tag_only, digest_frequency=digest_frequency)
    mailbox, preferences = service.resolve_scope(address), service.get_preferences(address)
    if as_json:
        print_json(
            PreferencesOutput(mailbox, preferences.is_tag_only, preferences.digest_frequency)
        )
    else:
        row = mailbox, "yes" if preferences.is_tag_only else "no", preferences.digest_frequency
        print_table(("Mailbox", "Tag only", "Digest"), [row])
