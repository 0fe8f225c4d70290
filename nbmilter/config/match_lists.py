"""Postfix's match lists (`mynetworks`, `mydestination`): names, networks, files and lookup tables.

The first matching pattern decides, and `!` negates a pattern. See postconf(5).
"""

import ipaddress
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from nbmilter.config.postfix_commands import (
    LISTABLE_TABLE_TYPES,
    PostfixCommandError,
    parse_postmap_output,
    run_postfix_command,
)
from nbmilter.config.postfix_syntax import split_list

_MAX_FILE_DEPTH = 10
_MAX_LABELS = 16
_TABLE = re.compile(r"(?:proxy:)?(([a-z]\w*):.+)", re.DOTALL)

type IpNetwork = ipaddress.IPv4Network | ipaddress.IPv6Network


def normalize_domain(domain: str) -> str:
    """Return `domain` in lower case and ASCII form, without a trailing dot."""
    domain = domain.casefold().removesuffix(".")
    if not domain.isascii():
        with suppress(UnicodeError):
            return ".".join(label.encode("idna").decode() for label in domain.split("."))
    return domain


@dataclass
class Patterns:
    """Consecutive literal patterns with the same sign, or one source that could not be listed."""

    is_negated: bool = False
    names: set[str] = field(default_factory=set)
    networks: list[IpNetwork] = field(default_factory=list)
    unlisted_source: str = ""
    error: str = ""  # Why `unlisted_source` can't be queried either.

    def contains(self, keys: Sequence[str]) -> bool:
        if not self.names.isdisjoint(keys):
            return True
        if self.networks:
            with suppress(ValueError):
                address = ipaddress.ip_address(keys[0])
                return any(address in network for network in self.networks)
        return False


@dataclass
class MatchList:
    patterns: list[Patterns] = field(default_factory=list)
    # Whether `example.org` matches its subdomains. Otherwise only `.example.org` does.
    matches_subdomains: bool = False

    @classmethod
    def parse(cls, value: str, *, matches_subdomains: bool = False) -> MatchList:
        """Parse a parameter's expanded `value`, and read its files and listable tables."""
        match_list = cls([], matches_subdomains)
        match_list._add_patterns(value, is_negated=False, depth=0)
        return match_list

    @property
    def errors(self) -> list[str]:
        return [f"{each.unlisted_source}: {each.error}" for each in self.patterns if each.error]

    def match(self, names: Iterable[str], *, may_query: bool) -> dict[str, bool | None]:
        """Map each domain or IP address in `names` to whether it matches, or to None if unknown.

        With `may_query`, this blocks while `postmap` queries the tables that can't be listed.
        """
        pending = {name: list(self._generate_keys(name)) for name in names}
        results: dict[str, bool | None] = {}
        unknown_signs: set[bool] = set()  # The results that unreadable sources could have given.
        for patterns in self.patterns:
            if not pending:
                break
            listed: Patterns | None = patterns
            if patterns.unlisted_source:
                keys = {key for name_keys in pending.values() for key in name_keys}
                listed = _query_table(patterns, keys) if may_query else None
            if listed is None:
                unknown_signs.add(not patterns.is_negated)
                continue
            for name in [name for name in pending if listed.contains(pending[name])]:
                del pending[name]
                results[name] = (
                    None if patterns.is_negated in unknown_signs else not patterns.is_negated
                )
        return results | dict.fromkeys(pending, None if True in unknown_signs else False)

    def _generate_keys(self, name: str) -> Iterator[str]:
        yield name
        labels = name.rsplit(".", _MAX_LABELS)
        if ":" not in name and not labels[-1].isdecimal():
            for index in range(1, len(labels)):
                parent = ".".join(labels[index:])
                yield parent if self.matches_subdomains else f".{parent}"

    def _add_patterns(self, value: str, *, is_negated: bool, depth: int) -> None:
        lines = re.sub(r"(?m)(?:^|\s)#.*", "", value).splitlines()
        for signed_pattern in (item for line in lines for item in split_list(line)):
            pattern = signed_pattern.lstrip("!")
            negated = is_negated ^ bool((len(signed_pattern) - len(pattern)) % 2)
            if pattern.startswith("/"):
                self._add_file(pattern, is_negated=negated, depth=depth + 1)
            elif table := _TABLE.fullmatch(pattern):
                self._add_table(table[1], table[2], is_negated=negated)
            else:
                literals = self._get_literals(is_negated=negated)
                try:
                    network = ipaddress.ip_network(re.sub(r"[][]", "", pattern), strict=False)
                    literals.networks.append(network)
                except ValueError:
                    literals.names.add(normalize_domain(pattern))

    def _add_file(self, path: str, *, is_negated: bool, depth: int) -> None:
        try:
            if depth > _MAX_FILE_DEPTH:
                raise OSError(f"files are nested more than {_MAX_FILE_DEPTH} deep")
            text = Path(path).read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            cause = error.strerror or str(error)
            self.patterns.append(Patterns(is_negated, unlisted_source=path, error=cause))
        else:
            self._add_patterns(text, is_negated=is_negated, depth=depth)

    def _add_table(self, table: str, table_type: str, *, is_negated: bool) -> None:
        unlisted = Patterns(is_negated, unlisted_source=table)
        try:
            if table_type in LISTABLE_TABLE_TYPES:
                keys = _parse_keys(run_postfix_command("postmap", "-s", table))
                self._get_literals(is_negated=is_negated).names.update(keys)
                return
            run_postfix_command("postmap", "-q", "nbmilter.invalid", table)
        except PostfixCommandError as error:
            unlisted.error = str(error)
        self.patterns.append(unlisted)

    def _get_literals(self, *, is_negated: bool) -> Patterns:
        last = self.patterns[-1] if self.patterns else None
        if last is None or last.unlisted_source or last.is_negated != is_negated:
            self.patterns.append(Patterns(is_negated))
        return self.patterns[-1]


def _query_table(table: Patterns, keys: Iterable[str]) -> Patterns | None:
    """Return those of `keys` that are in `table`, or None if the query failed."""
    if table.error:
        return None
    stdin = "".join(f"{key}\n" for key in keys)
    try:
        output = run_postfix_command("postmap", "-q", "-", table.unlisted_source, stdin=stdin)
    except PostfixCommandError:
        return None
    return Patterns(names=_parse_keys(output))


def _parse_keys(postmap_output: str) -> set[str]:
    keys = (key for key, _ in parse_postmap_output(postmap_output))
    return {normalize_domain(key) for key in keys if "@" not in key}
