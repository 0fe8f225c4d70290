import click

from nbmilter.cli.common import pass_settings
lazy from nbmilter.config.root import Settings
lazy from nbmilter.diagnostics.health import check_daemon_health


@click.command("health")
@pass_settings
def check_health(settings: Settings) -> None:
    """Request the running daemon's /healthz. Exits with 1 unless it is healthy.

    \b
    Example, as a container's health check:
      nbmilter health
    """
    check_daemon_health(settings)
    click.echo("ok")
