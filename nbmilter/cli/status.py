from contextlib import suppress

import click

from nbmilter.cli.common import (
    get_invoking_user,
    json_option,
    load_command_model,
    open_command_store,
    pass_settings,
    print_json,
)
from nbmilter.cli.monitoring_plugin import PluginCommand, PluginState, check_option, exit_with_state
from nbmilter.errors import UserError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.auth.principal import Principal
lazy from nbmilter.config.root import Settings
lazy from nbmilter.schemas import StatusOutput
lazy from nbmilter.training.service import TrainingService
lazy from nbmilter.training.status import TrainingStatus


@click.command("status", cls=PluginCommand)
@pass_settings
@json_option
@check_option
def show_status(settings: Settings, as_json: bool, is_check: bool) -> None:
    """Show whether the filter is ready, and its estimated accuracy.

    \b
    Examples:
      nbmilter status
      nbmilter status --json | jq .lessons.spam
      nbmilter status --check
    """
    with suppress(UserError):  # The status names the cause.
        load_command_model(settings)
    status = open_training_service(settings).get_status()
    if is_check:
        _exit_with_plugin_state(status)
    elif as_json:
        print_json(StatusOutput.from_object(status))
    else:
        print_status(status)


def open_training_service(settings: Settings) -> TrainingService:
    """Open the store. Whoever can read it from the command line is an administrator."""
    principal = Principal.for_administrator(get_invoking_user())
    return TrainingService(settings, open_command_store(settings), principal)


def print_status(status: TrainingStatus) -> None:
    click.secho(status.headline, bold=True)
    for detail in status.details:
        click.echo(detail)
    for warning in status.warnings:
        click.secho(sanitize_text(warning), fg="yellow")


def _exit_with_plugin_state(status: TrainingStatus) -> None:
    lines = [status.headline, *status.warnings, *status.details]
    state = PluginState.OK if status.is_ready else PluginState.CRITICAL
    if status.is_ready and status.warnings:
        state, lines = PluginState.WARNING, lines[1:]
    performance_data = {
        "ham_lessons": status.sample_counts["ham"],
        "spam_lessons": status.sample_counts["spam"],
        "waiting_batches": len(status.waiting_batches),
        "corrections_7d": status.corrections_last_7_days,
    }
    exit_with_state(state, lines[0], lines[1:], performance_data)
