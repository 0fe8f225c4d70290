import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast, get_args

import click

from nbmilter.cli.common import (
    format_local_time,
    json_option,
    parse_timestamp,
    pass_settings,
    print_json,
    print_limit_notice,
    print_table,
)
from nbmilter.cli.status import open_training_service
from nbmilter.enums import LABEL_SOURCES, Label, LabelEventState
from nbmilter.errors import NotFoundError
from nbmilter.util.text import format_count
lazy from nbmilter.config.root import Settings
lazy from nbmilter.mailboxes.reader import find_messages
lazy from nbmilter.schemas import LabelEventOutput, LabelEventUpdateOutput
lazy from nbmilter.storage.training.label_events import LabelEventFilter
lazy from nbmilter.storage.training.sample_content import TrainingSample
lazy from nbmilter.training.outcomes import format_score_change
lazy from nbmilter.training.service import TrainingService

_DEFAULT_TABLE_ROWS = 50
_JSON_PAGE_SIZE = 1000


def _add_filter_parameters(command: Callable[..., None]) -> Callable[..., None]:
    """Add the parameters that `_build_filter` takes."""
    for decorator in (
        click.option("--waiting", is_flag=True, help="Only those that await approval."),
        click.option("--message-id", metavar="ID", help="Only this Message-ID."),
        click.option(
            "--source", type=click.Choice(LABEL_SOURCES), help="Only those from this source."
        ),
        click.option(
            "--label", type=click.Choice(get_args(Label)), help="Only those with this label."
        ),
        click.option(
            "--since", type=parse_timestamp, metavar="WHEN", help="An age such as 2h, or a time."
        ),
        click.option("--by", "submitter", metavar="USER", help="Only those that USER submitted."),
        click.argument("ids", nargs=-1, type=click.IntRange(1, 2**63 - 1)),
    ):
        command = decorator(command)
    return command


@click.group("lessons")
def lessons_group() -> None:
    """List, undo, accept and delete lessons (training samples).

    \b
    Examples:
      nbmilter lessons list --since 1d
      nbmilter lessons undo --by sales@example.org --since 2h
    """


@lessons_group.command("list")
@pass_settings
@_add_filter_parameters
@click.option("--all", "all_states", is_flag=True, help="Include all states, such as undone.")
@click.option("--limit", type=click.IntRange(0), help="The maximum to list.  [50; all with --json]")
@json_option
def list_events(
    settings: Settings, all_states: bool, limit: int | None, as_json: bool, **options: Any
) -> None:
    """List lessons, newest first.

    \b
    Example:
      nbmilter lessons list --by sales@example.org --since 7d
    """
    service, event_filter = open_training_service(settings), _build_filter(**options)
    states = get_args(LabelEventState) if all_states or event_filter.get("ids") else None
    event_filter.setdefault("states", states or ("accepted", "pending", "waiting", "personal"))
    if as_json:
        remaining_count, before_id = sys.maxsize if limit is None else limit, None
        while page := service.list_events(
            before_id=before_id, limit=min(remaining_count, _JSON_PAGE_SIZE), **event_filter
        ):
            for event in page:
                print_json(LabelEventOutput.from_object(event))
            remaining_count, before_id = remaining_count - len(page), page[-1].id
        return
    limit = _DEFAULT_TABLE_ROWS if limit is None else min(limit, 2**31)
    if not (page := service.list_events(limit=limit + 1, **event_filter)):
        click.echo("No lesson matches.")
        return
    print_table(
        ("ID", "TIME", "LABEL", "BY", "SOURCE", "STATE", "SCORE", "SUBJECT"),
        (
            (
                event.id,
                format_local_time(event.time),
                event.label,
                event.submitter,
                event.source,
                event.state,
                ""
                if event.score_after is None
                else format_score_change(event.score_before, event.score_after),
                event.subject,
            )
            for event in page[:limit]
        ),
    )
    if len(page) > limit:
        print_limit_notice(limit)


@lessons_group.command("undo")
@pass_settings
@_add_filter_parameters
@json_option
def undo_events(settings: Settings, as_json: bool, **options: Any) -> None:
    """Undo lessons, and restore the labels that they replaced.

    \b
    Example:
      nbmilter lessons undo --by sales@example.org --since 2h
    """
    service = open_training_service(settings)
    count = service.undo_events(**_require_filter(**options))
    _refit_and_report(service, "undone", count, as_json)


@lessons_group.command("accept")
@pass_settings
@_add_filter_parameters
@click.option("--undone", is_flag=True, help="Restore undone lessons instead.")
@json_option
def accept_events(settings: Settings, undone: bool, as_json: bool, **options: Any) -> None:
    """Accept lessons that failed batch validation and await approval.

    \b
    Examples:
      nbmilter lessons accept --by sales@example.org
      nbmilter lessons accept --waiting
    """
    service, event_filter = open_training_service(settings), _require_filter(**options)
    if undone:
        event_filter["states"] = ["undone"]
    count = service.accept_events(**event_filter)
    _refit_and_report(service, "accepted", count, as_json)


@lessons_group.command("forget")
@pass_settings
@_add_filter_parameters
@click.option(
    "--file",
    "files",
    multiple=True,
    type=click.Path(path_type=Path, allow_dash=True),
    help="The messages in this file or directory.",
)
@json_option
def forget_samples(
    settings: Settings, files: tuple[Path, ...], as_json: bool, **options: Any
) -> None:
    """Delete messages from the lessons, whoever submitted them. No mailbox scan adds them again.

    \b
    Examples:
      nbmilter lessons forget 4711
      nbmilter lessons forget --file payslip.eml
    """
    service = open_training_service(settings)
    if files:
        fingerprints = {
            TrainingSample.from_content(message.content, "ham", "").fingerprint
            for message in find_messages(files)
        }
        filters = [_build_filter(fingerprint=value, **options) for value in fingerprints]
    else:
        filters = [_require_filter(**options)]
    count = sum(service.forget_samples(**event_filter) for event_filter in filters)
    _refit_and_report(service, "forgotten", count, as_json)


def _build_filter(ids: tuple[int, ...], waiting: bool, **options: Any) -> LabelEventFilter:
    conditions = {name: value for name, value in options.items() if value is not None}
    if ids:
        conditions["ids"] = ids
    if waiting:
        conditions["states"] = ["waiting"]
    return cast("LabelEventFilter", conditions)


def _require_filter(**options: Any) -> LabelEventFilter:
    """Like `_build_filter`, but reject an empty filter, which would match every event."""
    if event_filter := _build_filter(**options):
        return event_filter
    raise click.UsageError("Select lessons by their IDs, or with options such as --by.")


def _refit_and_report(service: TrainingService, outcome: str, count: int, as_json: bool) -> None:
    """`outcome` is the name of a count in LabelEventUpdateOutput."""
    if not count:
        raise NotFoundError(
            f"no lesson that can be {outcome} matches. See `nbmilter lessons list --all`"
        )
    service.refit_model()
    if as_json:
        print_json(
            LabelEventUpdateOutput(
                sample_counts=dict(service.count_samples().items()), **{outcome: count}
            )
        )
    else:
        click.echo(f"{format_count(count, 'lesson')} {outcome}. The new model is in use.")
