"""The output of `explain` for a journal entry: its score as it was recorded on arrival."""

import click

from nbmilter.cli.common import format_local_time, print_json, print_table
from nbmilter.cli.explain_output import print_fields, print_points
from nbmilter.config.root import Settings
from nbmilter.enums import Classification
from nbmilter.schemas import ExplanationOutput, FeatureContributionOutput, NamedPointsOutput
from nbmilter.storage import Store
from nbmilter.storage.journal.lookup import JournalMessage
from nbmilter.storage.journal.records import ScoreDetails
from nbmilter.training.journal_explanation import ArrivalExplanation, explain_arrival
from nbmilter.util.text import sanitize_text


def print_arrival(
    settings: Settings, store: Store, message: JournalMessage, *, as_json: bool, max_count: int
) -> None:
    entry = message.entry
    explanation = explain_arrival(store, message, settings.trusted_verifier)
    if as_json:
        print_json(_build_output(message, explanation))
        return
    score = "not scored" if entry.score is None else f"score {entry.score:.1f}"
    fields = {
        "Message": f"journal id {message.id}, at {format_local_time(entry.time)}",
        "From": entry.format_author() or entry.sender,
        "Subject": entry.subject,
        "Action": f"{entry.action} for {entry.recipients}",
        "Verdict": ", ".join(filter(None, (entry.verdict, score))),
        "Because": entry.reason,
        "Checks": explanation.check_summary,
    }
    print_fields({title: value for title, value in fields.items() if value})
    if details := explanation.details:
        if details.model_score is not None:
            click.echo()
            _print_contributions(explanation, details, max_count)
        print_points(details.checks, details.adjustments, details.model_score, entry.score or 0.0)
    elif entry.score is not None:
        click.echo("\nThis entry has no recorded contributions.")
    if message.content is None:
        advice = message.describe_missing_copy(settings.journal)
    else:
        advice = (
            f"A copy is kept. To correct it, run `nbmilter train --spam {message.id}`, or --ham"
        )
    click.echo(f"\n{sanitize_text(advice)}.")


def _print_contributions(
    explanation: ArrivalExplanation, details: ScoreDetails, max_count: int
) -> None:
    rows = []
    for sign in (1, -1):
        contributions = [item for item in explanation.contributions if sign * item.weight > 0]
        rows += [(item.weight, item.kind, item.text) for item in contributions[:max_count]]
    remainder = details.log_odds - sum(weight for weight, _, _ in rows)
    rows.append((remainder, "", "all other features, and the prior"))
    total = f"log odds, which the model scored {details.model_score:.1f}"
    rows.append((details.log_odds, "total", total))
    print_table(
        ("  Weight", "Kind", "Feature"),
        ((f"{weight:+8.3f}", kind, text) for weight, kind, text in rows),
    )


def _build_output(message: JournalMessage, explanation: ArrivalExplanation) -> ExplanationOutput:
    """`bias` includes the features that were not recorded."""
    entry, details = message.entry, explanation.details or ScoreDetails("NOT_RECORDED")
    return ExplanationOutput(
        name=str(message.id),
        log_odds=details.log_odds,
        score=entry.score or 0.0,
        verdict=Classification(entry.verdict or "ham"),
        rule=details.rule,
        reason=entry.reason,
        contributions=list(map(FeatureContributionOutput.from_object, explanation.contributions)),
        bias=explanation.remainder,
        model_score=details.model_score,
        adjustments=[NamedPointsOutput(*item) for item in details.adjustments],
        checks=[NamedPointsOutput(*item) for item in details.checks],
    )
