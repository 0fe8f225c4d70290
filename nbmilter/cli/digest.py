import time
lazy import asyncio

import click

from nbmilter.cli.common import json_option, open_command_store, pass_settings, print_json
from nbmilter.errors import InvalidInputError, UnavailableError
from nbmilter.util.text import format_count
lazy from nbmilter.config.root import Settings
lazy from nbmilter.quarantine.digest import (
    DigestResult,
    get_missing_digest_settings,
    send_digests,
    send_digests_or_links,
)
lazy from nbmilter.quarantine.digest_summary import send_summary
lazy from nbmilter.schemas import DigestOutput
lazy from nbmilter.storage.quarantine.messages import normalize_recipient


@click.command("digest")
@click.argument("recipients", nargs=-1)
@click.option(
    "--summary", "is_summary", is_flag=True, help="Send the postmaster's summary instead."
)
@json_option
@pass_settings
def send_digests_now(
    settings: Settings, recipients: tuple[str, ...], is_summary: bool, as_json: bool
) -> None:
    """Send digests now, to RECIPIENTS or to everyone with newly quarantined mail.

    One of RECIPIENTS with no new mail is sent a fresh link.

    \b
    Example:
      sudo nbmilter digest sales@example.org
    """
    if is_summary and recipients:
        raise InvalidInputError("--summary takes no RECIPIENTS. Set digest.summary_recipient")
    if is_summary:
        result = asyncio.run(send_summary(settings, open_command_store(settings), time.time()))
        results = [result] if result else []
    else:
        results = _send_recipient_digests(settings, recipients)
    for result in results:
        if as_json:
            print_json(DigestOutput.from_object(result))
        elif result.message_count:
            click.echo(
                f"{result.recipient}: listed {format_count(result.message_count, 'message')}"
            )
        else:
            click.echo(f"{result.recipient}: {result.error or 'no new mail; sent a fresh link'}")
    noun = "summary" if is_summary else "digest"
    if failure_count := sum(result.error is not None for result in results):
        raise UnavailableError(f"{format_count(failure_count, noun)} failed")
    if not results and not as_json:
        click.echo(f"No {noun} was due: there is no newly quarantined mail for one.")


def _send_recipient_digests(settings: Settings, recipients: tuple[str, ...]) -> list[DigestResult]:
    if missing_keys := get_missing_digest_settings(settings):
        raise InvalidInputError(f"digests are off. Set {', '.join(missing_keys)}")
    addresses = [normalize_recipient(recipient) for recipient in recipients]
    for address in addresses:
        if "@" not in address or address.rpartition("@")[2] not in settings.digest.domains:
            raise InvalidInputError(f"{address} is not an address in digest.domains")
    store, now = open_command_store(settings), time.time()
    if addresses:
        return asyncio.run(send_digests_or_links(settings, store, now, addresses))
    return asyncio.run(send_digests(settings, store, now))
