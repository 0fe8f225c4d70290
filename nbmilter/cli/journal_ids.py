"""Command line arguments that name a journal entry instead of a file."""

import os

from nbmilter.cli.common import open_command_store
lazy from nbmilter.config.root import Settings
lazy from nbmilter.storage.journal.lookup import (
    build_missing_entry_error,
    has_id_syntax,
    resolve_entry_id,
)


def find_entry_id(settings: Settings, argument: str) -> int | None:
    """Return the id of the journal entry that `argument` names, or None if it is a path.

    An existing file takes precedence. Raises NotFoundError for a number that names neither.
    """
    if argument == "-" or os.path.lexists(argument) or not has_id_syntax(argument):
        return None
    entry_id = resolve_entry_id(open_command_store(settings), argument)
    if entry_id is None and (argument.isdecimal() or argument.startswith("<")):
        raise build_missing_entry_error(argument)
    return entry_id
