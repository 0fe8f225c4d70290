from pathlib import Path

import click

from nbmilter.cli.common import config_option
lazy from nbmilter.config.loader import load_settings
lazy from nbmilter.diagnostics.settings_checks import check_settings


@click.command("check")
@config_option
@click.argument("file", required=False, type=click.Path(path_type=Path))
def check_settings_file(config: Path | None, file: Path | None) -> None:
    """Validate a settings file.

    \b
    Example:
      nbmilter check --config nbmilter.yaml && systemctl reload nbmilter
    """
    path = file or config
    for warning in check_settings(load_settings(path)):
        click.echo(f"Warning: {warning.text}. {warning.fix}", err=True)
    click.echo(f"{path} is valid." if path else "There is no settings file: the defaults apply.")
