import sys
from collections import Counter

import click

from nbmilter.cli.common import (
    json_option,
    pass_settings,
    print_json,
    print_table,
    track_progress,
)
from nbmilter.cli.imap_options import imap_options, parse_sources
from nbmilter.cli.status import open_training_service, print_status
from nbmilter.cli.train import InputErrorReporter, print_artifact_warnings
from nbmilter.errors import InvalidInputError, NotFoundError
from nbmilter.util.text import format_count, sanitize_text
lazy from nbmilter.config.root import Settings
lazy from nbmilter.mailboxes.imap import ImapSource
lazy from nbmilter.schemas import InitDryRunOutput, InitOutput, MailFolderOutput
lazy from nbmilter.training.ingestion import LABELS_BY_ROLE, SampleImporter, SourceFolder
lazy from nbmilter.training.model_sync import get_model_config_hash
lazy from nbmilter.training.outcomes import format_outcomes

MAX_PRINTED_MAILBOXES = 30
MAX_PRINTED_FOLDER_NAMES = 50


@click.command("init")
@pass_settings
@click.argument("mailroots", nargs=-1, required=True, type=click.Path())
@click.option(
    "--yes", "-y", is_flag=True, help="Don't ask for confirmation. Required without a terminal."
)
@click.option(
    "--exclude",
    "excluded_names",
    multiple=True,
    metavar="NAME",
    help="Skip folders with this name or glob pattern.",
)
@click.option("--dry-run", is_flag=True, help="Only show what would be imported.")
@json_option
@imap_options
def import_mailboxes(
    settings: Settings,
    mailroots: tuple[str, ...],
    yes: bool,
    excluded_names: tuple[str, ...],
    dry_run: bool,
    as_json: bool,
    imap_source: ImapSource,
) -> None:
    """Train on existing mailboxes, without modifying them.

    Junk and Spam folders are spam. Sent, Archive, and the read mail of each Inbox and of users' own
    folders are ham. Trash, Drafts and mail that nbmilter has flagged are skipped.

    \b
    Examples:
      nbmilter init /var/vmail
      nbmilter init --dry-run /home /var/mail
      nbmilter init imaps://sales@example.org@mail.example.org
    """
    get_model_config_hash(settings)  # Raises for an invalid word list, before any mail is read.
    reporter = InputErrorReporter()
    importer = SampleImporter(
        reporter.report_error, reporter.report_skipped, track_progress, imap_source
    )
    plan = importer.plan_mailbox_import(
        parse_sources(mailroots), settings.learning.max_lessons, excluded_names
    )
    folders, message_counts, quotas = plan
    if not any(message_counts.values()):
        raise NotFoundError(
            f"found {format_count(len(folders), 'mail folder')}, and no mail to train on. "
            + ("See the errors above. " if reporter.failed_count else "")
            + "For other folders, use `nbmilter train`"
        )
    folder_outputs = [
        MailFolderOutput(str(folder.path), folder.owner, folder.role, message_counts.get(folder, 0))
        for folder in folders
    ]
    if not as_json:
        _print_mailboxes(message_counts, quotas, folders)
    if dry_run:
        if as_json:
            print_json(InitDryRunOutput(folder_outputs))
        reporter.raise_if_failed("Nothing was imported")
        return
    if not yes:
        if not sys.stdin.isatty():
            raise InvalidInputError(
                "standard input is not a terminal, so nothing was imported. Confirm with --yes"
            )
        click.confirm("Train on these?", default=True, abort=True, err=True)

    service = open_training_service(settings)
    outcomes = importer.import_mailboxes(service, plan)
    status = service.get_status()
    if as_json:
        print_json(
            InitOutput(
                folder_outputs,
                dict(outcomes.items()),
                status.is_ready,
                dict(status.sample_counts.items()),
            )
        )
    else:
        click.echo(f"Lessons: {format_outcomes(outcomes)}.\n")
        print_status(status)
        click.echo(
            "\nNext: `nbmilter setup` connects it to Postfix, unless you have done that."
            if status.is_ready
            else "\nNext: add more mail with `nbmilter train --ham PATH --spam PATH`."
        )
    print_artifact_warnings(service)
    reporter.raise_if_failed()


def _print_mailboxes(
    message_counts: dict[SourceFolder, int],
    quotas: dict[SourceFolder, int],
    folders: list[SourceFolder],
) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for folder, message_count in message_counts.items():
        counts[folder.owner, folder.role] += message_count
    owners = sorted({folder.owner for folder in message_counts})
    rows = [[owner, *(counts[owner, role] for role in LABELS_BY_ROLE)] for owner in owners]
    totals = ["total", *(sum(counts[owner, role] for owner in owners) for role in LABELS_BY_ROLE)]
    if (omitted_count := len(rows) - MAX_PRINTED_MAILBOXES) > 0:
        rows[MAX_PRINTED_MAILBOXES:] = [[f"({omitted_count:,} more)", *[""] * len(LABELS_BY_ROLE)]]
    headings = (
        "MAILBOX",
        "READ INBOX (HAM)",
        "SENT (HAM)",
        "ARCHIVE (HAM)",
        "OWN FOLDERS (HAM)",
        "JUNK (SPAM)",
    )
    print_table(headings, [*rows, totals])
    _print_folder_names("Own folders", [folder for folder in quotas if folder.role == "filed"])
    _print_folder_names("Skipped", [folder for folder in folders if folder not in message_counts])
    if (total_quota := sum(quotas.values())) < sum(message_counts.values()):
        click.echo(f"learning.max_lessons allows {total_quota:,}: the newest of each folder.")


def _print_folder_names(heading: str, folders: list[SourceFolder]) -> None:
    names = [name for name, _ in Counter(folder.name for folder in folders).most_common()]
    if (omitted_count := len(names) - MAX_PRINTED_FOLDER_NAMES) > 0:
        names[MAX_PRINTED_FOLDER_NAMES:] = [f"and {omitted_count:,} more"]
    if names:
        click.echo(sanitize_text(f"{heading}: {', '.join(names)}."))
