"""The command `api-key`."""

import click
lazy from msgspec.structs import asdict

from nbmilter.cli.common import (
    format_local_time,
    get_invoking_user,
    json_option,
    open_command_store,
    pass_settings,
    print_json,
    print_table,
)
from nbmilter.enums import ApiScope
lazy from nbmilter.auth.api_keys import create_api_key, revoke_api_key
lazy from nbmilter.config.root import Settings
lazy from nbmilter.schemas import ApiKeyOutput, NewApiKeyOutput


@click.group("api-key")
def api_key_group() -> None:
    """Create, list and revoke the keys of the JSON API.

    \b
    Examples:
      sudo nbmilter api-key create panel
      sudo nbmilter api-key create customer-7 --domain example.org --scope quarantine
      sudo nbmilter api-key revoke customer-7
    """


@api_key_group.command("create")
@click.argument("name")
@click.option(
    "--scope",
    "scopes",
    multiple=True,
    type=click.Choice([scope.value for scope in ApiScope]),
    help="Permit only these routes. Repeatable.  [default: all]",
)
@click.option(
    "--domain",
    "domains",
    multiple=True,
    metavar="DOMAIN",
    help="Limit the key to the mail for this domain. Repeatable.  [default: the whole site]",
)
@json_option
@pass_settings
def create_key(
    settings: Settings, name: str, scopes: tuple[str, ...], domains: tuple[str, ...], as_json: bool
) -> None:
    """Print a new key. It is shown only once, because only its hash is stored.

    \b
    Example:
      sudo nbmilter api-key create panel --domain example.org
    """
    store = open_command_store(settings)
    key, secret = create_api_key(store, name, scopes, domains, get_invoking_user())
    if as_json:
        print_json(NewApiKeyOutput(**asdict(key), key=secret))
        return
    click.echo(secret)
    click.echo(
        f"The key {name} is for {', '.join(key.domains) or 'the whole site'}, with the scopes "
        f"{', '.join(key.scopes)}. It can't be shown again.",
        err=True,
    )


@api_key_group.command("list")
@json_option
@pass_settings
def list_keys(settings: Settings, as_json: bool) -> None:
    """List the keys, with their scopes and domains.

    \b
    Example:
      sudo nbmilter api-key list --json
    """
    keys = open_command_store(settings).api_keys.list_keys()
    if as_json:
        for key in keys:
            print_json(ApiKeyOutput.from_object(key))
    elif keys:
        rows = (
            (
                key.name,
                format_local_time(key.created_at),
                ",".join(key.scopes),
                ",".join(key.domains) or "(the whole site)",
            )
            for key in keys
        )
        print_table(("Name", "Created", "Scopes", "Domains"), rows)
    else:
        click.echo("There are no API keys.")


@api_key_group.command("revoke")
@click.argument("name")
@pass_settings
def revoke_key(settings: Settings, name: str) -> None:
    """Delete the key NAME. Its next request is refused.

    \b
    Example:
      sudo nbmilter api-key revoke panel
    """
    revoke_api_key(open_command_store(settings), name)
    click.echo(f"Revoked the key {name}.")
