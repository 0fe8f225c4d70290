import sys
from pathlib import Path
lazy from collections import Counter

import click

from nbmilter.cli.common import open_command_store, pass_settings, track_progress
from nbmilter.errors import ConflictError, InvalidInputError, NotFoundError
from nbmilter.util.text import format_count, sanitize_text
lazy from nbmilter.config.root import Settings
lazy from nbmilter.storage import Store
lazy from nbmilter.storage.backup.file_format import MAGIC, encode_backup
lazy from nbmilter.storage.backup.records import dump_store
lazy from nbmilter.util.files import write_durably


@click.command("backup")
@pass_settings
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path))
def create_backup(settings: Settings, file: Path) -> None:
    """Save the lessons, model, quarantine and journal to one file.

    The daemon may keep running. The file contains users' mail, so only its owner may read it.

    \b
    Examples:
      nbmilter backup /var/backups/nbmilter.backup
      nbmilter backup - | gpg --encrypt --recipient backups > nbmilter.backup.gpg
    """
    is_stdout = str(file) == "-"
    if is_stdout and sys.stdout.isatty():
        raise InvalidInputError("a backup is binary. Redirect standard output to a file or a pipe")
    store = open_existing_store(settings)
    model_data = settings.model_path.read_bytes() if settings.model_path.exists() else b""
    chunks = track_progress(encode_backup(model_data, dump_store(store)), "Saving")
    if is_stdout:
        sys.stdout.buffer.writelines(chunks)
        return
    if not file.parent.is_dir():
        raise NotFoundError(f"the directory {file.parent} does not exist")
    if file.exists() and not (file.is_file() and _is_empty_or_backup(file)):
        raise ConflictError(f"{file} already exists, and is not a backup. Choose another name")
    is_state = file.parent.resolve().is_relative_to(settings.state_dir.resolve())
    write_durably(file, chunks, is_state=is_state)
    click.echo(sanitize_text(f"Saved {file} ({file.stat().st_size / 2**20:,.1f} MB)."))


def open_existing_store(settings: Settings) -> Store:
    """Open the store, but raise NotFoundError instead of creating an SQLite file."""
    if not settings.store and not Store(settings).database.sqlite_path.exists():
        raise NotFoundError(f"there is no store in {settings.state_dir}. Check --config")
    return open_command_store(settings)


def format_import_summary(store: Store, row_counts: Counter[str]) -> str:
    """Describe an import into `store`. `row_counts` has the imported rows by table name."""
    return (
        f"{format_count(sum(store.samples.count_samples().values()), 'lesson')}, "
        f"{format_count(row_counts['held_messages'], 'quarantined message')} and "
        f"{format_count(row_counts['journal'], 'journal row')}"
    )


def _is_empty_or_backup(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (b"", MAGIC)
