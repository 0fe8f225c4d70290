import sys
from pathlib import Path

import click

from nbmilter.cli.common import config_option, json_option, print_json
from nbmilter.cli.monitoring_plugin import PluginCommand, PluginState, check_option, exit_with_state
from nbmilter.util.text import sanitize_text
lazy from nbmilter.diagnostics.finding import Finding
lazy from nbmilter.diagnostics.runner import run_checks
lazy from nbmilter.schemas import FindingOutput

_COLORS_BY_LEVEL = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command("doctor", cls=PluginCommand)
@config_option
@json_option
@check_option
@click.option(
    "--smtp-service",
    metavar="NAME",
    help="The service in master.cf that receives external mail.  [default: the one on port 25]",
)
def diagnose_installation(
    config: Path | None, as_json: bool, is_check: bool, smtp_service: str | None
) -> None:
    """Check the whole installation, and print a fix for each finding.

    It sends one test message through Postfix, which nbmilter discards. Exits with 1 if it finds
    a problem.

    \b
    Examples:
      sudo nbmilter doctor
      sudo nbmilter doctor --check
    """
    if is_check:
        _exit_with_plugin_state(list(run_checks(config, smtp_service)))
    has_problem = False
    for finding in run_checks(config, smtp_service):
        has_problem |= finding.level == "problem"
        if as_json:
            print_json(FindingOutput.from_object(finding))
            continue
        level = click.style(f"{finding.level:8}", fg=_COLORS_BY_LEVEL[finding.level])
        click.echo(f"{level} {finding.topic:12} {sanitize_text(finding.text)}")
        if finding.fix:
            click.echo(f"{'':21} {sanitize_text(finding.fix)}")
    sys.exit(int(has_problem))


def _exit_with_plugin_state(findings: list[Finding]) -> None:
    problems = [finding for finding in findings if finding.level == "problem"]
    warnings = [finding for finding in findings if finding.level == "warning"]
    performance_data = {"problems": len(problems), "warnings": len(warnings)}
    lines = [f"{each.topic}: {each.text}. {each.fix}" for each in (*problems, *warnings)]
    if not lines:
        exit_with_state(PluginState.OK, f"{len(findings)} checks passed", (), performance_data)
    state = PluginState.CRITICAL if problems else PluginState.WARNING
    exit_with_state(state, lines[0], lines[1:], performance_data)
