from pathlib import Path
lazy import logging

import click

from nbmilter.cli.common import config_option
from nbmilter.errors import UserError
lazy from nbmilter.config.loader import load_settings
lazy from nbmilter.config.reloadable import ReloadableSettings
lazy from nbmilter.daemon.log_formats import configure_logging
lazy from nbmilter.daemon.supervisor import run_daemon


@click.command("serve")
@config_option
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    envvar="NBMILTER_LOG_FORMAT",
    help="The format of the log on standard error.  [default: $NBMILTER_LOG_FORMAT, or text]",
)
def start_daemon(config: Path | None, log_format: str) -> None:
    """Run the filter daemon in the foreground.

    SIGHUP reloads the settings. SIGTERM completes the messages in progress, and then stops it.

    \b
    Example:
      nbmilter serve --config nbmilter.yaml
    """
    configure_logging(log_format)
    try:
        run_daemon(ReloadableSettings(config, load_settings(config)))
    except (UserError, OSError) as error:
        if log_format != "json":
            raise
        logging.getLogger(__name__).error("%s", error)
        raise click.exceptions.Exit(1) from error
