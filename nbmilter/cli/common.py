"""Options, resources and output functions that the commands share."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import wraps
from pathlib import Path
from typing import Any
lazy import getpass
lazy import json
lazy from datetime import datetime

import click
lazy import msgspec
lazy from rich.cells import cell_len, set_cell_size
lazy from rich.console import Console
lazy from rich.progress import track

from nbmilter.config.loader import DEFAULT_PATH, find_settings_file, load_settings
from nbmilter.util.text import sanitize_text
lazy from nbmilter.classifier.model import FeatureVersionError, Model
lazy from nbmilter.config.root import Settings
lazy from nbmilter.config.values import Duration
lazy from nbmilter.filtering.snapshot import EMPTY_SNAPSHOT, Snapshot, load_snapshot
lazy from nbmilter.schemas import Output
lazy from nbmilter.storage import Store, open_store
lazy from nbmilter.storage.model_file import UnusableModelError, load_model
lazy from nbmilter.training.trainer import refit_model

_MAX_CELL_CHARACTERS = 80

config_option = click.option(
    "--config",
    "-c",
    type=click.Path(path_type=Path),
    metavar="FILE",
    callback=lambda _context, _option, path: find_settings_file(path),
    help=f"The settings file.  [default: $NBMILTER_CONFIG, or {DEFAULT_PATH}]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def pass_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--config`, and pass the loaded settings as the command's first argument."""

    @config_option
    @wraps(command)
    def invoke_with_settings(config: Path | None, **options: Any) -> None:
        command(load_settings(config), **options)

    return invoke_with_settings


def open_command_store(settings: Settings, *, is_import: bool = False) -> Store:
    """Open the store, and close it when the current command ends."""
    store = open_store(settings, is_import=is_import)
    click.get_current_context().call_on_close(store.close)
    return store


def load_command_model(settings: Settings) -> Model:
    """Load the model. The first command after an upgrade refits it from the stored samples."""
    try:
        return load_model(settings.model_path)
    except UnusableModelError as error:
        if not isinstance(error.__cause__, FeatureVersionError):
            raise
    click.echo("Refitting the model of another nbmilter version.", err=True)
    with closing(open_store(settings)) as store:
        refit_model(settings, store)
    return load_model(settings.model_path)


def load_command_snapshot(settings: Settings) -> Snapshot:
    """Load the stored state that a scan reads. Creates no store if there is none."""
    if not settings.store and not os.access(settings.state_dir / "store.sqlite", os.R_OK):
        return EMPTY_SNAPSHOT
    return load_snapshot(open_command_store(settings), settings)


def get_invoking_user() -> str:
    """Return the user name to record in label events and journal entries."""
    return os.environ.get("SUDO_USER") or getpass.getuser()


def parse_timestamp(text: str) -> float:
    """Convert an ISO 8601 local time, or an age such as `2h`, to a Unix timestamp."""
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError, OverflowError:
        pass
    try:
        return max(0.0, time.time() - Duration(text))
    except ValueError, OverflowError:
        raise ValueError(
            f"expected an age such as 2h or 7d, or a time such as 2026-03-31T14:00, not {text!r}"
        ) from None


def format_local_time(timestamp: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(timestamp))


def format_json_line(output: Output) -> str:
    # Unlike msgspec's encoder, `json` escapes every non-ASCII character. That covers the C1
    # controls in mail and the surrogates in undecodable file names.
    return json.dumps(msgspec.to_builtins(output)) + "\n"


def print_json(output: Output) -> None:
    sys.stdout.write(format_json_line(output))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. Cells are sanitized, so they may contain text from mail."""
    cells = ([sanitize_text(str(cell), _MAX_CELL_CHARACTERS) for cell in row] for row in rows)
    lines = [headings, *cells]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        click.echo("  ".join(map(set_cell_size, line, widths, strict=False)).rstrip())


def print_limit_notice(limit: int) -> None:
    click.echo(f"These are the last {limit:,}. For more, use --limit.", err=True)


def track_progress[Item](
    items: Iterable[Item], title: str, total: int | None = None
) -> Iterable[Item]:
    """Show a progress bar while `items` is consumed, if standard error is a terminal."""
    if not sys.stderr.isatty():
        return items
    return track(items, title, total=total, console=Console(stderr=True), transient=True)
