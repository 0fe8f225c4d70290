from typing import Any

import click

from nbmilter.cli.common import (
    format_local_time,
    json_option,
    open_command_store,
    parse_timestamp,
    pass_settings,
    print_json,
    print_limit_notice,
)
from nbmilter.enums import ACTION_VALUES, SCORED_ACTIONS
from nbmilter.errors import NotFoundError
from nbmilter.util.text import format_duration, sanitize_text
lazy from nbmilter.checks.authentication_results import describe_results
lazy from nbmilter.config.root import Settings
lazy from nbmilter.mail.check_results import CheckResults
lazy from nbmilter.schemas import (
    JournalEntryOutput,
    LabelEventOutput,
    MessageTraceOutput,
    QuarantineReferenceOutput,
)
lazy from nbmilter.storage.journal.entries import JournalFilter
lazy from nbmilter.storage.journal.traces import MessageTrace, find_message_traces


@click.command("trace")
@click.argument("words", nargs=-1)
@click.option(
    "--since", type=parse_timestamp, metavar="WHEN", help="An age such as 2h, or a date and time."
)
@click.option("--until", type=parse_timestamp, metavar="WHEN", help="Only entries before this.")
@click.option("--action", type=click.Choice(ACTION_VALUES), help="Only messages with this action.")
@click.option("--min-score", type=click.FloatRange(0, 10), metavar="SCORE", help="Minimum score.")
@click.option("--max-score", type=click.FloatRange(0, 10), metavar="SCORE", help="Maximum score.")
@click.option(
    "--limit", type=click.IntRange(1, 10_000), default=10, help="The maximum to list. [10]"
)
@json_option
@pass_settings
def trace_messages(
    settings: Settings, words: tuple[str, ...], limit: int, as_json: bool, **options: Any
) -> None:
    """Show what happened to a message. Exits with 1 if none matches.

    WORDS may be a queue ID, a Message-ID, a quarantine ID, an address, a client's IP address, or
    words of the subject, the From name or the reason. from: and to: take an address, or a domain
    with its subdomains. from: also takes a name. `explain` and `train` take a journal id.

    \b
    Examples:
      nbmilter trace 4Zk1Qm2xLbz9sT3
      nbmilter trace from:billing@shop.example to:example.org --since 2d
      nbmilter trace invoice --action quarantined --max-score 8.5
    """
    conditions = {name: value for name, value in options.items() if value is not None}
    journal_filter = JournalFilter(" ".join(words), **conditions)
    traces = find_message_traces(open_command_store(settings), journal_filter, limit=limit + 1)
    if not traces:
        max_age = format_duration(settings.journal.max_age)
        raise NotFoundError(
            f"no message in the journal matches. It goes back {max_age}, "
            "and has no mail that Postfix rejected before nbmilter received it"
        )
    for trace in reversed(traces[:limit]):
        if as_json:
            print_json(_build_output(trace))
        else:
            _print_trace(trace)
    if len(traces) > limit:
        print_limit_notice(limit)


def _build_output(trace: MessageTrace) -> MessageTraceOutput:
    first_entry = trace.entries[0]
    return MessageTraceOutput(
        first_entry.message_id,
        first_entry.sender,
        first_entry.subject,
        list(map(JournalEntryOutput.from_object, trace.entries)),
        list(map(QuarantineReferenceOutput.from_object, trace.quarantined_messages)),
        list(map(LabelEventOutput.from_object, trace.label_events)),
        _describe_checks(trace),
        trace.entry_ids,
        sorted(trace.ids_with_copy),
    )


def _describe_checks(trace: MessageTrace) -> str:
    """Describe the check results of the last delivery attempt that has any."""
    for entry in reversed(trace.entries):
        if entry.check_results:
            return describe_results(CheckResults.decode_json(entry.check_results))
    return ""


def _print_trace(trace: MessageTrace) -> None:
    first_entry = trace.entries[0]
    click.secho(sanitize_text(first_entry.subject) or "(no subject)", bold=True)
    client = f", sent by {first_entry.client}" if first_entry.client else ""
    lines = [f"From <{first_entry.sender}>{client}"]
    if first_entry.from_name or first_entry.from_address not in ("", first_entry.sender):
        lines.append(f"From header {first_entry.format_author()}")
    if first_entry.message_id:
        lines.append(f"Message-ID {first_entry.message_id}")
    if checks := _describe_checks(trace):
        lines.append(f"Checks {checks}")
    for entry_id, entry in zip(trace.entry_ids, trace.entries, strict=True):
        details = (
            "" if entry.score is None else f"score {entry.score:.1f}",
            entry.reason,
            entry.queue_id and f"queue id {entry.queue_id}",
            entry.other_verdict and f"the other filter said {entry.other_verdict}",
            f"journal id {entry_id}" if entry.action in SCORED_ACTIONS else "",
            "copy kept" if entry_id in trace.ids_with_copy else "",
        )
        lines.append(
            f"{format_local_time(entry.time)}  {entry.action} for {entry.recipients}: "
            + ", ".join(filter(None, details))
        )
    for event in trace.label_events:
        lines.append(
            f"{format_local_time(event.time)}  labeled {event.label} by {event.submitter}: "
            f"{event.source}, lesson {event.id}, {event.state}"
        )
    for message in trace.quarantined_messages:
        lines.append(f"Still quarantined for {', '.join(message.recipients)}. To deliver it:")
        lines.append(f"  nbmilter quarantine release {message.id}")
    click.echo("".join(f"  {sanitize_text(line, 4000)}\n" for line in lines))
