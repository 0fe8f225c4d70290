from itertools import islice
from pathlib import Path

import click

from nbmilter.cli.common import (
    get_invoking_user,
    json_option,
    pass_settings,
    print_json,
    track_progress,
)
from nbmilter.cli.imap_options import IMAP_VALUE_OPTIONS, imap_options, parse_sources
from nbmilter.cli.journal_ids import find_entry_id
from nbmilter.cli.status import open_training_service, print_status
from nbmilter.errors import InvalidInputError, NotFoundError, UserError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.config.root import Settings
lazy from nbmilter.mailboxes.imap import ImapSource
lazy from nbmilter.mailboxes.imap_url import ImapUrl
lazy from nbmilter.schemas import ScoreChangeOutput, TrainOutput
lazy from nbmilter.storage.training.label_events import Label
lazy from nbmilter.training.artifacts import ARTIFACT_FIX
lazy from nbmilter.training.ingestion import SampleImporter
lazy from nbmilter.training.model_sync import get_model_config_hash
lazy from nbmilter.training.outcomes import format_outcomes, format_score_change
lazy from nbmilter.training.service import TrainingService

MAX_PRINTED_ERRORS = 20


class InputErrorReporter:
    """Counts and prints skipped and unreadable input, without stopping the import."""

    def __init__(self) -> None:
        self.skipped_count = self.failed_count = 0
        self._reported_errors: set[str] = set()

    def report_error(self, error: UserError) -> None:
        if str(error) in self._reported_errors:  # `init` reads a file to count and to import.
            return
        self._reported_errors.add(str(error))
        self.failed_count += 1
        if self.failed_count <= MAX_PRINTED_ERRORS:
            click.echo(sanitize_text(f"Error: {error}."), err=True)

    def report_skipped(self, reason: str) -> None:
        self.skipped_count += 1
        if self.skipped_count <= MAX_PRINTED_ERRORS:
            click.echo(sanitize_text(f"Skipped: {reason}."), err=True)

    def raise_if_failed(self, consequence: str = "The others were imported") -> None:
        if self.failed_count:
            raise InvalidInputError(
                f"{self.failed_count:,} of the files could not be read. {consequence}"
            )


def print_artifact_warnings(service: TrainingService) -> None:
    if artifacts := service.find_artifacts():
        for artifact in artifacts:
            click.echo(f"Warning: {artifact.format_warning()}", err=True)
        click.echo(ARTIFACT_FIX, err=True)


class LabeledPathsCommand(click.Command):
    """Lets `--ham` and `--spam` each take all paths up to the next of these two options."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        other_options: list[str] = []
        paths_by_label: dict[str, list[str]] = {}
        current_paths: list[str] = []  # Paths before the first label belong to that label.
        arguments = iter(args)
        for argument in arguments:
            name, _, value = argument.partition("=")
            if name in ("--ham", "--spam"):
                current_paths = paths_by_label.setdefault(
                    name[2:], [] if paths_by_label else current_paths
                )
                current_paths += [value] if value else []
            elif argument == "--":
                current_paths += arguments
            elif argument.startswith("-") and argument != "-":
                value_count = int(argument in ("--config", "-c", "--by", *IMAP_VALUE_OPTIONS))
                other_options += [argument, *islice(arguments, value_count)]
            else:
                current_paths.append(argument)
        remaining_arguments = super().parse_args(ctx, other_options)
        if current_paths and not paths_by_label:
            ctx.fail("The paths need a label: --ham or --spam.")
        for label, paths in paths_by_label.items():
            if not paths:
                ctx.fail(f"--{label} needs a path. Write - for standard input.")
            ctx.params[label] = paths
        return remaining_arguments


@click.command("train", cls=LabeledPathsCommand)
@pass_settings
@click.option("--ham", multiple=True, metavar="PATH...", help="Legitimate mail.")
@click.option("--spam", multiple=True, metavar="PATH...", help="Spam.")
@click.option("--correction/--import", default=None, help="Override the choice described above.")
@click.option("--by", metavar="USER", help="Record USER as the submitter.  [default: you]")
@json_option
@imap_options
def train_model(
    settings: Settings,
    ham: list[str],
    spam: list[str],
    correction: bool | None,
    by: str | None,
    as_json: bool,
    imap_source: ImapSource,
) -> None:
    """Train on files, directories, Maildirs, mboxes, IMAP folders or standard input (-).

    Up to 10 single-message files are corrections: the next copy of each gets the corrected
    verdict, and its score before and after is printed. More files, and every directory or mbox,
    are an import, which never overrides a correction.

    In place of a path, a journal ID from `trace`, a queue ID or a <Message-ID> is a correction
    from the copy of a delivered message.

    It returns once the new model is in use. With no paths, it only brings the model up to date.

    \b
    Examples:
      nbmilter train --ham ~/Maildir/.Archive --spam ~/Maildir/.Junk
      nbmilter train --spam missed.eml
      nbmilter train --spam 48213
      nbmilter train --spam imaps://sales@example.org@mail.example.org/Junk
    """
    get_model_config_hash(settings)  # Raises for an invalid word list, before any mail is read.
    arguments: dict[Label, list[str]] = {"ham": ham, "spam": spam}
    entry_ids = {argument: find_entry_id(settings, argument) for argument in (*ham, *spam)}
    sources: dict[Label, list[Path | ImapUrl]] = {
        label: parse_sources(value for value in values if entry_ids[value] is None)
        for label, values in arguments.items()
    }
    imap_source.request_passwords([*sources["ham"], *sources["spam"]])
    service, reporter = open_training_service(settings), InputErrorReporter()
    importer = SampleImporter(
        reporter.report_error, reporter.report_skipped, track_progress, imap_source
    )
    submitter = by or get_invoking_user()
    named_samples = [
        (
            value,
            service.load_journal_sample(entry_id, label, submitter)._replace(
                is_correction=correction is not False
            ),
        )
        for label, values in arguments.items()
        for value in values
        if (entry_id := entry_ids[value]) is not None
    ]
    outcomes, score_changes = importer.import_files(
        service,
        sources,
        submitter,
        is_correction=correction,
        named_samples=named_samples,
    )
    status = service.get_status()
    if as_json:
        print_json(
            TrainOutput(
                outcome_counts={label: dict(counts.items()) for label, counts in outcomes.items()},
                skipped_count=reporter.skipped_count,
                failed_count=reporter.failed_count,
                score_changes=list(map(ScoreChangeOutput.from_object, score_changes)),
                is_ready=status.is_ready,
                sample_counts=dict(status.sample_counts.items()),
            )
        )
    else:
        for label, counts in outcomes.items():
            click.echo(f"{label.capitalize()}: {format_outcomes(counts)}.")
        for change in score_changes:
            scores = format_score_change(change.score_before, change.score_after)
            click.echo(sanitize_text(f"{change.name}: {change.label}, score {scores}"))
        print_status(status)
    if not score_changes:  # Skipped for corrections, since it parses up to 1,000 samples.
        print_artifact_warnings(service)
    reporter.raise_if_failed()
    if outcomes and not any(outcomes.values()):
        raise NotFoundError("no mail was found in the given paths")
