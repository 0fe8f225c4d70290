import click

from nbmilter.cli.common import (
    format_local_time,
    json_option,
    open_command_store,
    parse_timestamp,
    pass_settings,
    print_json,
    print_table,
)
from nbmilter.util.text import format_count
lazy from nbmilter.config.root import Settings
lazy from nbmilter.schemas import ComparisonOutput, JournalEntryOutput
lazy from nbmilter.storage.journal.entries import DISAGREEMENTS, JournalFilter
lazy from nbmilter.storage.journal.hourly_statistics import JournalStatistics, floor_to_hour


@click.command("compare")
@click.option(
    "--since", type=parse_timestamp, default="7d", metavar="WHEN", help="An age or a date. [7d]"
)
@click.option(
    "--limit", type=click.IntRange(0, 10_000), default=50, help="The maximum to list. [50]"
)
@json_option
@pass_settings
def compare_verdicts(settings: Settings, since: float, limit: int, as_json: bool) -> None:
    """Show where shadow mode disagrees with your current filter.

    \b
    Example:
      nbmilter compare --since 2d
    """
    journal, since = open_command_store(settings).journal, floor_to_hour(since)
    hourly_statistics = journal.read_statistics(since)
    # Each key is nbmilter's verdict followed by the other filter's.
    counts = JournalStatistics.merge_all(hourly_statistics.values()).verdicts
    entries = journal.find_entries(JournalFilter(since=since, verdicts=DISAGREEMENTS), limit=limit)
    comparison = ComparisonOutput(
        since=since,
        both_ham=counts.get("ham ham", 0),
        both_spam=counts.get("spam spam", 0),
        only_nbmilter_spam=counts.get("spam ham", 0),
        only_other_spam=counts.get("ham spam", 0),
        disagreements=[JournalEntryOutput.from_object(entry) for entry in entries.values()],
    )
    if as_json:
        print_json(comparison)
    elif message_count := sum(counts.values()):
        _print_comparison(comparison, message_count)
    else:
        click.echo(
            f"No mail since {format_local_time(since)} has both verdicts. That requires "
            "`mode: shadow`, a trained model, and another filter that marks mail before nbmilter."
        )


def _print_comparison(comparison: ComparisonOutput, message_count: int) -> None:
    since = format_local_time(comparison.since)
    click.echo(f"{format_count(message_count, 'message')} since {since}:")
    for title, count in (
        ("Both say ham", comparison.both_ham),
        ("Both say spam", comparison.both_spam),
        ("Only nbmilter says spam", comparison.only_nbmilter_spam),
        ("Only the other filter says spam", comparison.only_other_spam),
    ):
        click.echo(f"  {title:<32}{count:>10,}  {count / message_count:>7.2%}")
    if comparison.disagreements:
        click.echo("\nThe latest disagreements:")
        print_table(
            ("Time", "Score", "nbmilter", "Other", "Sender", "Subject"),
            (
                (
                    format_local_time(entry.time),
                    entry.score,
                    entry.verdict,
                    entry.other_verdict,
                    entry.sender,
                    entry.subject,
                )
                for entry in comparison.disagreements
            ),
        )
