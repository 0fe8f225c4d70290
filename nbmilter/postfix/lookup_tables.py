"""Lists the values that a Postfix lookup table can return. No database or server is contacted."""

import re
from pathlib import Path

from nbmilter.config.postfix_commands import (
    INTERACTIVE_TIMEOUT_SECONDS,
    LISTABLE_TABLE_TYPES,
    PostfixCommandError,
    parse_postmap_output,
    run_postfix_command,
)
from nbmilter.config.postfix_syntax import split_list, strip_braces

# regexp_table(5): any delimiter, then flags. A second pattern may follow after `!`.
_REGEXP_RULE = re.compile(
    r"[!\s]*([^\w\s])(?:\\.|(?!\1)[^\\])*+\1[A-Za-z]*"
    r"(?:!([^\w\s])(?:\\.|(?!\2)[^\\])*+\2[A-Za-z]*)?\s*(?P<value>.*)"
)
_CIDR_RULE = re.compile(r"[!\s]*\S+\s*(?P<value>.*)")
_CONDITION = re.compile(r"(?i)(?:if|endif)\b")


class UnlistableTableError(Exception):
    """The values of a table are unknown. The message gives the cause."""


def list_table_values(table: str) -> list[str]:
    """Return the right-hand sides of `table`, which is written as `type:name`."""
    table_type, _, name = table.partition(":")
    match table_type:
        case "proxy":
            return list_table_values(name)
        case "fail":
            return []
        case "static":
            return [strip_braces(name)]
        case "randmap":
            return _split_braced_list(name)
        case "pipemap":
            return [v for last in _split_braced_list(name)[-1:] for v in list_table_values(last)]
        case "unionmap":
            return [v for member in _split_braced_list(name) for v in list_table_values(member)]
        case "regexp" | "pcre":
            return _list_rule_values(name, _REGEXP_RULE)
        case "cidr":
            return _list_rule_values(name, _CIDR_RULE)
        case _ if table_type in LISTABLE_TABLE_TYPES:
            return _list_with_postmap(table)
    raise UnlistableTableError(f"{table_type} tables cannot be listed")


def _split_braced_list(value: str) -> list[str]:
    return [strip_braces(item) for item in split_list(strip_braces(value))]


def _list_rule_values(name: str, rule_pattern: re.Pattern[str]) -> list[str]:
    rules = _split_braced_list(name) if name.startswith("{") else _read_logical_lines(Path(name))
    # Postfix skips a rule that it cannot parse.
    matches = (rule_pattern.match(rule) for rule in rules if not _CONDITION.match(rule))
    return [match["value"] for match in matches if match]


def _read_logical_lines(path: Path) -> list[str]:
    """Return the lines of `path` without comments, with continuation lines joined."""
    try:
        text = path.read_text(errors="replace")
    except OSError as error:
        raise UnlistableTableError(f"{path} cannot be read: {error.strerror}") from error
    lines = (line for line in text.split("\n") if line.strip()[:1] not in ("", "#"))
    return re.sub(r"\n(?=[ \t])", "", "\n".join(lines)).split("\n")


def _list_with_postmap(table: str) -> list[str]:
    """List the compiled file, which is what Postfix reads even if the source file is newer."""
    try:
        output = run_postfix_command(
            "postmap", "-s", table, timeout_seconds=INTERACTIVE_TIMEOUT_SECONDS
        )
    except PostfixCommandError as error:
        raise UnlistableTableError(str(error)) from error
    return [value for _, value in parse_postmap_output(output)]
