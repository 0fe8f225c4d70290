"""Postfix's lookup tables for aliases. Each is listed whole, or else queried in batches."""

import re
from collections.abc import Collection
from pathlib import Path

from nbmilter.config.postfix_commands import (
    LISTABLE_TABLE_TYPES,
    PostfixCommandError,
    parse_postmap_output,
    run_postfix_command,
)

_FILE_SUFFIXES = ("", ".db", ".cdb", ".lmdb", ".pag")
_PATTERN_TABLE_TYPES = frozenset({"regexp", "pcre", "tcp"})


class UnqueriedKeysError(Exception):
    """`table.query_keys(keys)` must run before the lookup can be answered."""

    def __init__(self, table: LookupTable, keys: Collection[str]) -> None:
        self.table = table
        self.keys = keys


class LookupTable:
    def __init__(self, name: str, previous: LookupTable | None = None) -> None:
        """List the table `name`, unless its files are unchanged since `previous` was listed."""
        self.name = name.removeprefix("proxy:")
        table_type, _, path = self.name.partition(":")
        self.is_listed = table_type in LISTABLE_TABLE_TYPES
        # Postfix gives these the whole address only, and no partial key such as `@domain`.
        self.is_pattern_table = table_type in _PATTERN_TABLE_TYPES
        self.error = ""
        self._values: dict[str, str] = {}  # An empty value means that the key is absent.
        self._file_version = _read_file_version(path) if self.is_listed else []
        if not self.is_listed:
            return
        if previous and not previous.error and previous._file_version == self._file_version:
            self._values = previous._values
            return
        try:
            self._values = _parse_entries(run_postfix_command("postmap", "-s", self.name))
        except PostfixCommandError as error:
            self.error = str(error)

    def get_value(self, key: str) -> str:
        """Return the value, or "". Raises UnqueriedKeysError, or PostfixCommandError."""
        if (value := self._values.get(key)) is not None:
            return value
        if self.error:
            raise PostfixCommandError(f"can't read the alias table {self.name}: {self.error}")
        if not self.is_listed:
            raise UnqueriedKeysError(self, [key])
        return ""

    def query_keys(self, keys: Collection[str]) -> None:
        """Block while `postmap` looks up `keys`, and cache the results or the error."""
        stdin = "".join(f"{key}\n" for key in keys if key.isprintable())
        try:
            output = run_postfix_command("postmap", "-q", "-", self.name, stdin=stdin)
        except PostfixCommandError as error:
            self.error = str(error)
        else:
            self._values.update(dict.fromkeys(keys, "") | _parse_entries(output))


def split_targets(value: str) -> list[str]:
    """Split the right-hand side of an alias into lowercase addresses, commands and files."""
    return [item.strip("<>") for item in re.findall(r'(?:"[^"]*"|[^\s,])+', value.lower())]


def _parse_entries(output: str) -> dict[str, str]:
    return {key.lower(): value for key, value in parse_postmap_output(output)}


def _read_file_version(path: str) -> list[tuple[int, int]]:
    versions = []
    for suffix in _FILE_SUFFIXES:
        try:
            status = Path(path + suffix).stat()
        except OSError:
            continue
        versions.append((status.st_mtime_ns, status.st_size))
    return versions
