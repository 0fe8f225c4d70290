from collections.abc import Callable
from pathlib import Path
lazy from importlib.util import find_spec

import click

from nbmilter.cli.common import json_option, pass_settings, print_json, print_table, track_progress
from nbmilter.errors import InvalidInputError, NotFoundError, UnavailableError
lazy from nbmilter.classifier.evaluation import compute_one_minus_auc, estimate_rate
lazy from nbmilter.classifier.model import ErrorCounts
lazy from nbmilter.config.root import Settings
lazy from nbmilter.schemas import (
    ErrorCountsOutput,
    EvaluationOutput,
    MisclassificationOutput,
    RateOutput,
    ThresholdErrorsOutput,
)
lazy from nbmilter.training.estimates import describe_error_counts
lazy from nbmilter.training.evaluation import Replay, replay_messages
lazy from nbmilter.training.evaluation_plot import save_plot

PLOT_SUFFIXES = (".png", ".svg", ".pdf")

type Paths = tuple[Path, ...]


def add_corpus_parameters(command: Callable[..., None]) -> Callable[..., None]:
    """Add the CORPUS argument and the `--ham` and `--spam` options."""
    path_type = click.Path(path_type=Path)
    for label in ("spam", "ham"):
        help_text = f"A file, directory, Maildir or mbox of {label}. May be repeated."
        command = click.option(f"--{label}", multiple=True, type=path_type, help=help_text)(command)
    return click.argument("corpus", required=False, type=path_type)(command)


@click.command("evaluate")
@pass_settings
@json_option
@add_corpus_parameters
@click.option(
    "--mistakes",
    "max_error_count",
    type=click.IntRange(0),
    default=5,
    show_default=True,
    help="How many of the worst false positives, and false negatives, to list.",
)
@click.option(
    "--plot",
    "plot_path",
    type=click.Path(path_type=Path, dir_okay=False),
    is_flag=False,
    flag_value="evaluation.png",
    help="Plot the scores and the error trade-off, as .png, .svg or .pdf.  "
    "[without a name: evaluation.png]",
)
def evaluate_accuracy(
    settings: Settings,
    as_json: bool,
    corpus: Path | None,
    ham: Paths,
    spam: Paths,
    max_error_count: int,
    plot_path: Path | None,
) -> None:
    """Measure accuracy, by replaying the lessons or other mail in time order. Changes nothing.

    Each twentieth of the mail is scored by a model of the mail before it. CORPUS is a directory
    with an `index` of `ham FILE` and `spam FILE` lines in delivery order.

    \b
    Examples:
      nbmilter evaluate
      nbmilter evaluate --ham ~/Maildir --spam ~/Maildir/.Junk --plot errors.png
    """
    if plot_path:
        _validate_plot_path(plot_path)
    replay = replay_messages(settings, corpus, ham, spam, track_progress)
    is_spam = replay.is_spam
    configured_thresholds = {
        name: getattr(settings.thresholds, name) for name in ("spam", "quarantine", "reject")
    }
    thresholds = sorted({*map(float, range(3, 11)), *filter(None, configured_thresholds.values())})
    spam_threshold = configured_thresholds["spam"] or 10.0
    known_senders, new_senders = (
        ErrorCounts.tally(is_spam[is_selected], replay.scores[is_selected] >= spam_threshold)
        for is_selected in (replay.is_known_sender, ~replay.is_known_sender)
    )
    evaluation = EvaluationOutput(
        ham_count=int((~is_spam).sum()),
        spam_count=int(is_spam.sum()),
        one_minus_auc=RateOutput(
            *map(float, compute_one_minus_auc(replay.log_odds[~is_spam], replay.log_odds[is_spam]))
        ),
        thresholds=[count_errors(replay, threshold) for threshold in thresholds],
        misclassifications=_find_worst_errors(replay, spam_threshold, max_error_count),
        notes=replay.notes,
        known_senders=ErrorCountsOutput.from_object(known_senders),
        new_senders=ErrorCountsOutput.from_object(new_senders),
    )
    if plot_path:
        save_plot(replay, settings.thresholds, plot_path)
    if as_json:
        print_json(evaluation)
        return
    _print_evaluation(evaluation, configured_thresholds)
    click.echo(f"\nAt the spam threshold, {spam_threshold}:")
    click.echo("\n".join(describe_error_counts(known_senders, new_senders)))
    if plot_path:
        click.echo(f"\nWrote {plot_path}.")


def count_errors(replay: Replay, threshold: float) -> ThresholdErrorsOutput:
    ham_scores, spam_scores = replay.scores[~replay.is_spam], replay.scores[replay.is_spam]
    false_positive_count = int((ham_scores >= threshold).sum())
    false_negative_count = int((spam_scores < threshold).sum())
    return ThresholdErrorsOutput(
        threshold,
        false_positive_count,
        RateOutput(*map(float, estimate_rate(false_positive_count, len(ham_scores)))),
        false_negative_count,
        RateOutput(*map(float, estimate_rate(false_negative_count, len(spam_scores)))),
    )


def format_rate(rate: RateOutput) -> str:
    value, low, high = (
        f"{100 * fraction:.{3 if fraction < 0.01 else 1}f}"
        for fraction in (rate.value, rate.low, rate.high)
    )
    return f"{value}% ({low} to {high})"


def _validate_plot_path(path: Path) -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise InvalidInputError(f"--plot {path} must end in one of {', '.join(PLOT_SUFFIXES)}")
    if not path.parent.is_dir():
        raise NotFoundError(f"the directory {path.parent} for --plot does not exist")
    if find_spec("matplotlib") is None:
        raise UnavailableError("--plot needs matplotlib: pip install 'nbmilter[plot]'")


def _find_worst_errors(
    replay: Replay, threshold: float, max_count: int
) -> list[MisclassificationOutput]:
    """Return the `max_count` worst false positives, then the `max_count` worst false negatives."""
    results = zip(replay.scores.tolist(), replay.log_odds.tolist(), replay.messages, strict=True)
    errors = [
        MisclassificationOutput(
            "spam" if message.example.is_spam else "ham", score, message.name, message.subject
        )
        for score, _, message in sorted(results, key=lambda result: result[:2])
        if (score >= threshold) != message.example.is_spam
    ]
    false_positives = [error for error in reversed(errors) if error.label == "ham"]
    false_negatives = [error for error in errors if error.label == "spam"]
    return false_positives[:max_count] + false_negatives[:max_count]


def _print_evaluation(
    evaluation: EvaluationOutput, configured_thresholds: dict[str, float | None]
) -> None:
    click.echo(
        f"Scored {evaluation.ham_count:,} ham and {evaluation.spam_count:,} spam, "
        "each before training on it."
    )
    click.echo("\n".join([*evaluation.notes, "In parentheses: 95% confidence intervals."]))
    click.echo(f"\n1-AUC: {format_rate(evaluation.one_minus_auc)}\n")
    print_table(
        ("Threshold", "False positives", "", "False negatives", "", "Setting"),
        (
            (
                row.threshold,
                f"{row.false_positive_count:,}",
                format_rate(row.false_positive_rate),
                f"{row.false_negative_count:,}",
                format_rate(row.false_negative_rate),
                ", ".join(
                    name for name, value in configured_thresholds.items() if value == row.threshold
                ),
            )
            for row in evaluation.thresholds
        ),
    )
    if errors := evaluation.misclassifications:
        click.echo("\nThe worst mistakes. Check their labels first:")
        print_table(
            ("Label", "Score", "Message", "Subject"),
            ((error.label, error.score, error.name, error.subject) for error in errors),
        )
