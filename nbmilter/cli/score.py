import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from nbmilter.cli.common import (
    format_json_line,
    json_option,
    load_command_model,
    pass_settings,
    track_progress,
)
from nbmilter.errors import InvalidInputError, UserError
from nbmilter.util.text import sanitize_text
lazy from nbmilter.config.root import Settings
lazy from nbmilter.filtering.results_key import ResultsKey
lazy from nbmilter.filtering.scan_result import ScanResult
lazy from nbmilter.filtering.scanner import Scanner
lazy from nbmilter.filtering.snapshot import Snapshot
lazy from nbmilter.mailboxes.reader import find_messages, iter_mail_files
lazy from nbmilter.schemas import ScoreOutput
lazy from nbmilter.util.parallel import map_in_order

# More paths than this occupy every core, so checking each for a directory would only cost time.
_MAX_PATHS_TO_EXPAND = 2000


@click.command("score")
@pass_settings
@json_option
@click.argument("paths", nargs=-1, metavar="[PATH]...")
def score_messages(settings: Settings, as_json: bool, paths: tuple[str, ...]) -> None:
    """Score mail in files, directories, Maildirs, mboxes or standard input. Changes nothing.

    Unreadable files are listed at the end, and the exit status is then 1.

    \b
    Examples:
      nbmilter score message.eml
      nbmilter score --json ~/Maildir/.Junk
    """
    # This also imports the scanner before `map_in_order` forks, instead of once in each child.
    snapshot = Snapshot(results_key=ResultsKey.load_on_demand(settings))
    scanner = Scanner(settings, load_command_model(settings), snapshot)

    def format_result(name: str, result: ScanResult) -> str:
        verdict = result.find_level(settings.thresholds).classification
        if as_json:
            return format_json_line(
                ScoreOutput(name, result.log_odds, result.score, verdict, result.rule)
            )
        reason = f"  ({result.reason})" if result.reason else ""
        return f"{result.score:4.1f}  {verdict:6}  {sanitize_text(name + reason)}\n"

    def score_files(files: Sequence[str]) -> Iterator[str | UserError]:
        read_errors: list[UserError] = []
        for name, result in scanner.scan_all(find_messages(files, read_errors.append)):
            yield format_result(name, result)
        yield from read_errors

    errors: list[UserError] = []
    results = map_in_order(score_files, _expand_directories(paths or ["-"], errors.append))
    for result in results if sys.stdout.isatty() else track_progress(results, "Scoring"):
        if isinstance(result, UserError):
            errors.append(result)
        else:
            sys.stdout.write(result)
    if errors:
        raise InvalidInputError("\n".join(sanitize_text(str(error)) for error in errors))


def _expand_directories(
    paths: Sequence[str], on_error: Callable[[UserError], None]
) -> Sequence[str]:
    """Replace each directory with its files, so that they can be divided among the processes."""
    if len(paths) > _MAX_PATHS_TO_EXPAND:
        return paths
    return [
        str(file)
        for path in paths
        for file in (iter_mail_files(Path(path), on_error) if os.path.isdir(path) else [path])  # noqa: PTH112
    ]
