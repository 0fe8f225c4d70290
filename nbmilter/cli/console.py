import time

import click

from nbmilter.cli.common import (
    get_invoking_user,
    json_option,
    open_command_store,
    pass_settings,
    print_json,
)
lazy from nbmilter.auth.tokens import SIGN_IN_TTL_SECONDS, create_sign_in_link, revoke_all_tokens
lazy from nbmilter.config.root import Settings
lazy from nbmilter.schemas import SignInLinkOutput


@click.command("console")
@click.option("--local", is_flag=True, help="Link to http.listen instead of http.base_url.")
@click.option("--revoke", is_flag=True, help="First revoke all sessions and links.")
@json_option
@pass_settings
def print_sign_in_link(settings: Settings, local: bool, revoke: bool, as_json: bool) -> None:
    """Print a sign-in link for the web console.

    --revoke also revokes the links in digests that have been sent.

    \b
    Examples:
      sudo nbmilter console
      ssh -L 9325:127.0.0.1:9325 mail.example.org    to open it from another machine
    """
    store = open_command_store(settings)
    if revoke:
        revoke_all_tokens(store)
    url = create_sign_in_link(settings, store, get_invoking_user(), local=local)
    if as_json:
        print_json(SignInLinkOutput(url, expires_at=int(time.time()) + SIGN_IN_TTL_SECONDS))
    else:
        click.echo(f"Open this link within {SIGN_IN_TTL_SECONDS // 60} minutes:", err=True)
        click.echo(url)
