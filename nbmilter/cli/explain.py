import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import click
from msgspec.structs import replace

from nbmilter.cli.common import (
    json_option,
    load_command_model,
    load_command_snapshot,
    open_command_store,
    pass_settings,
    print_json,
    print_table,
)
from nbmilter.cli.explain_output import print_fields, print_points
from nbmilter.cli.journal_ids import find_entry_id
from nbmilter.cli.quarantine import open_quarantine_service
from nbmilter.util.text import format_count
lazy from nbmilter.checks.authentication_results import describe_results
lazy from nbmilter.classifier.explanation import Explanation
lazy from nbmilter.cli.explain_arrival import print_arrival
lazy from nbmilter.config.policy import Thresholds
lazy from nbmilter.config.root import Settings
lazy from nbmilter.filtering.policy import decide_actions
lazy from nbmilter.filtering.scan_result import ScanResult
lazy from nbmilter.filtering.scanner import Scanner
lazy from nbmilter.filtering.thresholds import (
    find_reached_level,
    list_enabled_thresholds,
)
lazy from nbmilter.mail.authentication import get_check_results
lazy from nbmilter.mail.envelope import Envelope, EnvelopeAddress
lazy from nbmilter.mail.spool import Content
lazy from nbmilter.mailboxes.reader import find_messages
lazy from nbmilter.schemas import ExplanationOutput, FeatureContributionOutput, NamedPointsOutput
lazy from nbmilter.storage.journal.lookup import load_journal_message

_QUARANTINE_ID_PATTERN = r"\d+\.[0-9a-f]+"


class _SourceMessage(NamedTuple):
    name: str
    content: Content
    envelope: Envelope | None = None
    recipient: str = ""  # The default for --recipient.
    original_verdict: str = ""


@click.command("explain")
@pass_settings
@json_option
@click.option(
    "--top",
    "max_count",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    help="How many spam features, and ham features, to list. JSON has all of them.",
)
@click.option(
    "--recipient",
    metavar="ADDRESS",
    help="Use this recipient's thresholds, entries and corrections.",
)
@click.argument("source", default="-", metavar="FILE|ID")
def explain_verdict(
    settings: Settings, as_json: bool, max_count: int, recipient: str | None, source: str
) -> None:
    """Show why a message gets its verdict: the deciding rule, and the strongest features.

    For a FILE, a quarantine ID or standard input, it uses the current model and settings.

    For a journal ID from `trace`, a queue ID or a <Message-ID>, it shows the score on arrival. If
    a copy of the message is kept, the current verdict follows.

    \b
    Examples:
      nbmilter explain message.eml
      nbmilter explain 48213
      nbmilter explain 1798909200.3fa81c90be27
    """
    messages = _read_messages(settings, source)
    if (entry_id := find_entry_id(settings, source)) is not None:
        store = open_command_store(settings)
        stored = load_journal_message(store, entry_id)
        print_arrival(settings, store, stored, as_json=as_json, max_count=max_count)
        if as_json or stored.content is None or stored.envelope is None:
            return
        click.echo()
        name, address = (
            "its copy, with the current model and settings",
            stored.envelope.recipients[0].address,
        )
        messages = iter([_SourceMessage(name, stored.content, stored.envelope, address)])
    scanner = Scanner(settings, load_command_model(settings), load_command_snapshot(settings))
    for index, message in enumerate(messages):
        name, content = message.name, message.content
        address = recipient or message.recipient
        path = EnvelopeAddress(address, f"<{address}>")
        envelope = replace(message.envelope, recipients=[path]) if message.envelope else None
        scanner.snapshot.aliases.query_mailbox(address.lower())
        result = scanner.scan(envelope, content, recipients=[path]).get_recipient_result(path)
        thresholds = scanner.get_thresholds(address)
        verdict = result.find_level(thresholds).classification
        note = decide_actions(result, [path], scanner).note
        reason = "; ".join(
            filter(
                None,
                [result.reason, result.allow_note, _describe_threshold(result, thresholds), note],
            )
        )
        model_score, explanation = scanner.explain(result)
        if as_json:
            print_json(
                ExplanationOutput(
                    name=name,
                    log_odds=explanation.log_odds,
                    score=result.score,
                    verdict=verdict,
                    rule=result.rule,
                    reason=reason,
                    contributions=list(
                        map(FeatureContributionOutput.from_object, explanation.contributions)
                    ),
                    bias=explanation.bias,
                    model_score=model_score,
                    adjustments=list(map(NamedPointsOutput.from_object, result.adjustments)),
                    checks=list(map(NamedPointsOutput.from_object, result.checks)),
                )
            )
            continue
        fields = {
            "Message": name,
            "Subject": result.message.subject,
            "Verdict": f"{verdict}, score {result.score:.1f}",
            "Because": reason,
        }
        if results := get_check_results(result.message, settings.trusted_verifier):
            fields["Checks"] = describe_results(results)
        if message.original_verdict:
            fields["Original"] = message.original_verdict
        if index:
            click.echo()
        print_fields(fields)
        if model_score is not None:
            click.echo()
            _print_contributions(explanation, max_count, model_score)
        print_points(result.checks, result.adjustments, model_score, result.score)


def _read_messages(settings: Settings, source: str) -> Iterator[_SourceMessage]:
    if re.fullmatch(_QUARANTINE_ID_PATTERN, source) and not Path(source).exists():
        service = open_quarantine_service(settings)
        content, message = service.read_content(source), service.get_message(source)
        verdict = f"score {message.score:.1f}: {message.reason}"
        yield _SourceMessage(
            source, content, message.envelope, next(iter(message.recipients), ""), verdict
        )
    else:
        yield from (
            _SourceMessage(message.name, message.content)
            for message in find_messages([Path(source)])
        )


def _describe_threshold(result: ScanResult, thresholds: Thresholds) -> str:
    """Name the highest threshold that the score reaches, or else the lowest one."""
    if result.action and result.rule == "RULE":
        return f"its action is {result.action}"
    enabled_thresholds = list_enabled_thresholds(thresholds)
    if name := find_reached_level(result.score, thresholds).name:
        return f"it reaches the {name} threshold, {enabled_thresholds[name]}"
    if not enabled_thresholds:
        return "all thresholds are off"
    if result.reason:
        return ""
    name, threshold = min(enabled_thresholds.items(), key=lambda item: item[1])
    return f"it is below the {name} threshold, {threshold}"


def _print_contributions(explanation: Explanation, max_count: int, score: float) -> None:
    rows: list[tuple[float, str, str]] = []
    for label, sign in (("spam", 1), ("ham", -1)):
        contributions = [item for item in explanation.contributions if sign * item.weight > 0]
        rows += [(item.weight, item.kind, item.text) for item in contributions[:max_count]]
        if omitted := contributions[max_count:]:
            summary = f"{format_count(len(omitted), 'weaker feature')} toward {label}"
            rows.append((sum(item.weight for item in omitted), "", summary))
    if explanation.bias:
        rows.append((explanation.bias, "bias", "the prior, and the words that are absent"))
    rows.append((explanation.log_odds, "total", f"log odds, which the model scores {score:.1f}"))
    print_table(
        ("  Weight", "Kind", "Feature"),
        ((f"{weight:+8.3f}", kind, text) for weight, kind, text in rows),
    )
