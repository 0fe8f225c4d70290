import click

from nbmilter.cli.common import pass_settings
from nbmilter.errors import ConflictError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.config.listeners import ProxySettings
lazy from nbmilter.config.root import Settings
lazy from nbmilter.postfix.access_actions import QUEUE_ACTIONS, describe_fix, find_queue_actions
lazy from nbmilter.postfix.config_generator import DEFAULT_MESSAGE_SIZE_LIMIT, PostfixConfig
lazy from nbmilter.postfix.listeners import read_listeners
lazy from nbmilter.postfix.postconf import is_chrooted, read_parameters, run_postconf
lazy from nbmilter.postfix.report_addresses import read_report_parameters
lazy from nbmilter.postfix.submission import read_submission_services


@click.command("postfix-config")
@pass_settings
@click.option(
    "--smtp-service",
    default="smtp",
    show_default=True,
    metavar="NAME",
    help="The service in master.cf that receives external mail.",
)
@click.option(
    "--submission-service",
    "submission_names",
    multiple=True,
    metavar="NAME",
    help="A service in master.cf on which users send mail.  [default: those on ports 587 and 465]",
)
@click.option(
    "--message-size-limit",
    type=click.IntRange(0),
    metavar="BYTES",
    help="Postfix's limit, for a front proxy.  [default: from postconf]",
)
@click.option(
    "--nbmilter-address", metavar="IP", help="This host's address, if Postfix is on another host."
)
def print_postfix_config(
    settings: Settings,
    smtp_service: str,
    submission_names: tuple[str, ...],
    message_size_limit: int | None,
    nbmilter_address: str | None,
) -> None:
    """Print the main.cf and master.cf lines for these settings. Changes nothing.

    Fails if the before-queue proxy would cancel access actions such as DISCARD or HOLD.

    \b
    Example:
      nbmilter postfix-config --config nbmilter.yaml
    """
    if message_size_limit is None:
        message_size_limit = int(
            run_postconf("-xh", "message_size_limit") or DEFAULT_MESSAGE_SIZE_LIMIT
        )
    chroot = "y" if is_chrooted(smtp_service) else "n"
    milters = run_postconf("-xh", "smtpd_milters") or ""
    config = PostfixConfig(smtp_service, message_size_limit, nbmilter_address, chroot, milters)
    config.submission_services = read_submission_services(submission_names, milters)
    if settings.report_addresses.labels_by_address:
        config.report_parameters = read_report_parameters()
    config_text = config.render(settings)
    if (proxy := settings.effective_proxy) and proxy.placement in (None, "before-queue"):
        _check_access_actions(proxy, smtp_service)
    click.echo(config_text, nl=False)


def _check_access_actions(proxy: ProxySettings, smtp_service: str) -> None:
    """Raise ConflictError if smtpd_proxy_filter on `smtp_service` may cancel an access action."""
    matches = (listener for listener in read_listeners() if listener.name == smtp_service)
    parameters = next((listener.parameters for listener in matches), None) or read_parameters()
    if not parameters or not proxy.upstream.is_loopback:
        click.echo(
            "# Postfix may be on another machine. If its access tables or policy services return\n"
            f"# {', '.join(QUEUE_ACTIONS)}, use the milter: this proxy cancels them.",
            err=True,
        )
    if lookups := find_queue_actions(parameters, proxy.ignore_access_lookups):
        descriptions = (sanitize_text(lookup.describe()) for lookup in lookups)
        raise ConflictError("\n".join((*descriptions, sanitize_text(describe_fix(lookups)))))
