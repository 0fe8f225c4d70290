from pathlib import Path

import click

from nbmilter.cli.common import pass_settings, track_progress
from nbmilter.cli.evaluate import Paths, add_corpus_parameters, count_errors, format_rate
lazy from nbmilter.classifier.evaluation import compute_required_ham_count, find_threshold
lazy from nbmilter.config.root import Settings
lazy from nbmilter.training.evaluation import Replay, replay_messages

MAX_HAM_LOSS_PERCENT = 10


def _parse_ham_loss(_context: click.Context, _option: click.Parameter, text: str) -> float:
    """Convert a percentage such as `0.05%` to a fraction."""
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = 0.0
    if not text.endswith("%") or not 1e-6 <= percent <= MAX_HAM_LOSS_PERCENT:
        raise click.BadParameter(
            f"expected a percentage above 0% and up to {MAX_HAM_LOSS_PERCENT}%, such as 0.05%"
        )
    return percent / 100


@click.command("tune")
@pass_settings
@add_corpus_parameters
@click.option(
    "--ham-loss",
    "max_rate",
    default="0.1%",
    show_default=True,
    callback=_parse_ham_loss,
    metavar="PERCENT",
    help="The maximum false positive rate for flagging. A tenth of it applies to quarantining.",
)
def tune_thresholds(
    settings: Settings, corpus: Path | None, ham: Paths, spam: Paths, max_rate: float
) -> None:
    """Print the YAML thresholds for a maximum false positive rate.

    It replays the same mail as `nbmilter evaluate`, and changes nothing.

    \b
    Example:
      nbmilter tune --ham-loss 0.05%
    """
    replay = replay_messages(settings, corpus, ham, spam, track_progress)
    ham_scores = replay.scores[~replay.is_spam]
    spam_threshold = find_threshold(ham_scores, max_rate)
    quarantine_threshold = find_threshold(ham_scores, max_rate / 10)
    comments = [
        f"From a replay that scored {len(ham_scores):,} ham messages.",
        *replay.notes,
        *_describe_threshold(replay, "spam", spam_threshold, max_rate),
        *_describe_threshold(replay, "quarantine", quarantine_threshold, max_rate / 10),
    ]
    current = settings.thresholds
    thresholds = {
        "unsure": current.unsure and min(current.unsure, spam_threshold or 10.0),
        "spam": spam_threshold,
        "quarantine": current.quarantine and quarantine_threshold,
        "reject": current.reject
        and quarantine_threshold
        and max(current.reject, quarantine_threshold),
    }
    click.echo("\n".join([*(f"# {comment}" for comment in comments), "thresholds:"]))
    for name, threshold in thresholds.items():
        click.echo(f"  {name}: {threshold or 'null'}")


def _describe_threshold(
    replay: Replay, name: str, threshold: float | None, max_rate: float
) -> list[str]:
    """Return the YAML comment lines for the threshold `name`."""
    percentage = f"{100 * max_rate:g}%"
    if threshold is None:
        return [
            f"{name}: no threshold stays within {percentage}, so it is off. "
            "`nbmilter evaluate` lists the ham that scores highest."
        ]
    errors = count_errors(replay, threshold)
    lines = [
        f"{name}: false positives {format_rate(errors.false_positive_rate)}, "
        f"false negatives {format_rate(errors.false_negative_rate)}."
    ]
    if (~replay.is_spam).sum() < (required_count := compute_required_ham_count(max_rate)):
        lines.append(
            f"  This threshold is an estimate: {percentage} requires {required_count:,} ham "
            "messages to confirm."
        )
    return lines
