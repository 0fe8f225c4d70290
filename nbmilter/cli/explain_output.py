"""The text output that `explain` shares between a current scan and a recorded one."""

from collections.abc import Mapping, Sequence

import click

from nbmilter.cli.common import print_table
from nbmilter.util.text import sanitize_text

type NamedPoints = Sequence[tuple[str, float, str]]  # Name, points and description.


def print_fields(fields: Mapping[str, str]) -> None:
    for title, value in fields.items():
        click.echo(f"{title + ':':11}{sanitize_text(value, 300)}")


def print_points(
    checks: NamedPoints, adjustments: NamedPoints, model_score: float | None, score: float
) -> None:
    if checks:
        click.echo()
        rows = [(f"{points:8.1f}", name, text) for name, points, text in checks]
        print_table(("  Points", "Failed check", "Meaning"), rows)
    if adjustments:
        click.echo()
        rows = [(f"{model_score or 0.0:8.1f}", "model", "the score of the log odds")]
        rows += [(f"{points:+8.1f}", name, text) for name, points, text in adjustments]
        print_table(("   Score", "From", "Because"), [*rows, (f"{score:8.1f}", "total", "")])
