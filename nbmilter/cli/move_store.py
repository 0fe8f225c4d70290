from contextlib import ExitStack

import click
lazy from msgspec.structs import replace

from nbmilter.cli.backup import format_import_summary, open_existing_store
from nbmilter.cli.common import open_command_store, pass_settings, track_progress
from nbmilter.errors import ConflictError, InvalidInputError
from nbmilter.util.text import format_count
lazy from nbmilter.config.root import Settings
lazy from nbmilter.storage.backup.records import (
    dump_store,
    find_ids_without_files,
    is_in_use,
    load_records,
)
lazy from nbmilter.training.trainer import refit_model
lazy from nbmilter.util.files import lock_file


@click.command("move-store")
@pass_settings
@click.argument("url")
def move_store(settings: Settings, url: str) -> None:
    """Copy an SQLite store into an empty PostgreSQL database.

    Stop the daemon first. The SQLite store and the quarantine's files are not modified.

    \b
    Example:
      nbmilter move-store postgresql://nbmilter@db.example.org/nbmilter
    """
    if settings.store:
        raise ConflictError("`store` is already set in the settings. Set it only after the move")
    if not url.startswith(("postgresql://", "postgres://")):
        raise InvalidInputError("URL must be a postgresql:// URL")
    source, target_settings = open_existing_store(settings), replace(settings, store=url)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_file(settings.state_dir / "daemon.lock", wait=False))
        except BlockingIOError:
            raise ConflictError(
                "stop the daemon first: mail that it quarantines during the move would be omitted"
            ) from None
        if missing_ids := find_ids_without_files(source):
            raise ConflictError(
                f"the quarantine has no file for {format_count(len(missing_ids), 'message')}, such "
                f"as {missing_ids[0]}. If it is in feedback/ham, let the daemon release it first. "
                "Otherwise restore the file, or use `nbmilter quarantine delete`"
            )
        target = open_command_store(target_settings, is_import=True)
        if is_in_use(target):
            raise ConflictError("the database at URL already has nbmilter data. Use an empty one")
        row_counts = load_records(target, track_progress(dump_store(source), "Copying"))
        refit_model(target_settings, target)
    click.echo(f"Copied {format_import_summary(target, row_counts)}.")
    click.echo("Now set `store` to that URL in the settings, and start the daemon.")
