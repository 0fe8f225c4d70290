from typing import IO

import click

from nbmilter.cli.backup import format_import_summary
from nbmilter.cli.common import open_command_store, pass_settings, track_progress
from nbmilter.errors import ConflictError
from nbmilter.util.text import format_count, sanitize_text
lazy from nbmilter.classifier.options import MIN_SAMPLES_PER_LABEL
lazy from nbmilter.config.root import Settings
lazy from nbmilter.storage.backup.file_format import read_backup
lazy from nbmilter.storage.backup.records import find_orphaned_files, is_in_use, load_records
lazy from nbmilter.training.trainer import refit_model
lazy from nbmilter.util.files import write_durably


@click.command("restore")
@pass_settings
@click.argument("file", type=click.File("rb"))
@click.option("--replace", is_flag=True, help="Restore into a store that is in use.")
def restore_backup(settings: Settings, file: IO[bytes], replace: bool) -> None:
    """Restore a backup, in one transaction.

    With --replace, the backup's lessons and model replace the current ones, and its quarantined
    messages are added to the quarantine. The current quarantine and journal are kept. The daemon
    may keep running.

    \b
    Example:
      nbmilter restore /var/backups/nbmilter.backup
    """
    model_data, records = read_backup(file, file.name)
    store = open_command_store(settings, is_import=True)
    if not replace and is_in_use(store):
        raise ConflictError("this store is in use. To replace its lessons and model, add --replace")
    row_counts = load_records(store, track_progress(records, "Restoring"), replace=replace)
    if model_data:
        write_durably(settings.model_path, [model_data])
    elif min(store.samples.count_samples().values()) < MIN_SAMPLES_PER_LABEL:
        # `refit_model` would keep the old model file, as it does after the loss of a store.
        settings.model_path.unlink(missing_ok=True)
    click.echo(f"Restored {format_import_summary(store, row_counts)}.")
    if orphaned_paths := find_orphaned_files(store):
        files = format_count(len(orphaned_paths), "quarantine file")
        click.echo(
            f"The store has no recipients for {files}, so no list or digest shows them. "
            "To deliver one, use `sendmail -i ADDRESS < FILE`:",
            err=True,
        )
        for path in orphaned_paths:
            click.echo(sanitize_text(f"  {path}"), err=True)
    refit_model(settings, store)
