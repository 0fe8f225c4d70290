"""One identity for each mailbox: folds letter case and extensions, and follows Postfix's aliases.

The lookup order is that of virtual(5) and local(8).
"""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

from nbmilter.config.alias_tables import LookupTable, UnqueriedKeysError, split_targets
from nbmilter.config.match_lists import MatchList, normalize_domain
from nbmilter.config.postfix_commands import PostfixCommandError
from nbmilter.config.postfix_syntax import split_list
from nbmilter.config.root import Settings
from nbmilter.config.site import load_site_definition, read_postfix_parameters

RELOAD_SECONDS = 60
_MAX_EXPANSION_DEPTH = 20
_MAX_CACHE_ENTRIES = 20_000
_TABLE_PARAMETERS = ("virtual_alias_maps", "alias_maps", "virtual_mailbox_maps")
_PARAMETERS = (*_TABLE_PARAMETERS, "recipient_delimiter", "myorigin", "mydomain", "mydestination")
# Postfix would route a@elsewhere@ours, a%elsewhere@ours and elsewhere!a@ours to another site.
_PLAIN_ADDRESS = re.compile(r"(?![|/:]|\"[|/:])[^@%!<>]+@[^@]+")


class _DomainTable(LookupTable):
    """Maps each domain that one of `match_lists` contains to a non-empty value."""

    def __init__(self, match_lists: list[MatchList]) -> None:
        super().__init__("domains")
        self._match_lists = match_lists
        self.is_listed = all(
            patterns.error or not patterns.unlisted_source
            for match_list in match_lists
            for patterns in match_list.patterns
        )

    def get_value(self, key: str) -> str:
        if self.is_listed and key not in self._values:
            self.query_keys([key])
        return super().get_value(key)

    def query_keys(self, keys: Collection[str]) -> None:
        matches = [match_list.match(keys, may_query=True) for match_list in self._match_lists]
        self._values.update({key: "y" * any(match[key] for match in matches) for key in keys})


class AliasResolver:
    """Without arguments it knows no alias, and folds only letter case and `+extension`."""

    def __init__(
        self,
        settings: Settings | None = None,
        parameters: dict[str, str] | None = None,
        previous: AliasResolver | None = None,
    ) -> None:
        self.settings = settings
        self.parameters = parameters = parameters or {}
        self.loaded_at = time.monotonic()
        previous_tables = previous._tables if previous else {}
        names = [split_list(parameters.get(name, "")) for name in _TABLE_PARAMETERS]
        names[2] = [name for name in names[2] if not name.startswith("static:")]
        self._tables: dict[str, LookupTable] = {
            name: LookupTable(name, previous_tables.get(name)) for group in names for name in group
        }
        self._virtual_aliases, self._local_aliases, self._virtual_mailboxes = (
            [self._tables[name] for name in group] for group in names
        )
        self._has_delimiter = bool(parameters.get("recipient_delimiter"))
        delimiters = re.escape(parameters.get("recipient_delimiter") or "+")
        self._extension = re.compile(rf"(?<=.)[{delimiters}].*", re.DOTALL)
        self._origin = _read_origin(parameters.get("myorigin", ""))
        destinations = MatchList.parse(parameters.get("mydestination", ""))
        self._local_domains = _DomainTable([destinations])
        site_domains = load_site_definition(settings).domains if settings and parameters else []
        self._site_domains = _DomainTable([*site_domains, destinations])
        self._digest_domains = frozenset(settings.digest.domains if settings else ())
        # All domains in `mydestination` have the same users, so one of them names the mailbox.
        candidates = [*sorted(self._digest_domains), parameters.get("mydomain", ""), self._origin]
        is_local = destinations.match(filter(None, candidates), may_query=True)
        self._local_domain = next((name for name in candidates if is_local.get(name)), "")
        self.has_unlisted_tables = not all(
            table.is_listed
            for table in (*self._tables.values(), self._local_domains, self._site_domains)
        )
        self._mailboxes: dict[str, str] = {}

    def refresh(self, _store: object, settings: Settings) -> AliasResolver:
        return load_alias_resolver(settings)

    def resolve_mailbox(self, address: str) -> str:
        """Return the identity of `address`. Never blocks.

        An alias with several targets, or with one outside the site, is its own identity. Tables
        that can't be listed count only after `query_mailboxes`.
        """
        try:
            return self._mailboxes.get(address) or self._cache_mailbox(address)
        except UnqueriedKeysError, PostfixCommandError:
            return self._fold_address(address)

    def is_resolved(self, address: str) -> bool:
        return address in self._mailboxes

    def query_mailboxes(self, addresses: Collection[str]) -> dict[str, str]:
        """Map each of `addresses` to its identity. Blocks while tables are queried."""
        if self.has_unlisted_tables:
            _query_missing_keys(self._cache_mailbox, addresses)
        return {address: self.resolve_mailbox(address) for address in addresses}

    def query_mailbox(self, address: str) -> str:
        return self.query_mailboxes([address])[address]

    def resolve_user_name(self, name: str, delivered_to: Iterable[str] = ()) -> str:
        """Return the identity of a Dovecot or system user, or "" if it is unknown. Blocks.

        A `name` without a domain takes that of the first `delivered_to` address of that user.
        """
        if "@" in name:
            return self.query_mailbox(name)
        for address in delivered_to:
            address = address.strip("<> \t\r\n")
            if self._fold_address(address).rpartition("@")[0] == name.lower():
                return self.query_mailbox(address)
        domains = (self.settings and self.settings.domains) or self._digest_domains
        domain = self._local_domain or (next(iter(domains)) if len(domains) == 1 else "")
        return self.query_mailbox(f"{name}@{domain}") if domain else ""

    def find_primary_domain(self, candidates: Iterable[str]) -> str:
        """Return the first configured domain, or else the first own one of `myorigin`, `mydomain`
        and `candidates`, or else "". Blocks."""
        if self.settings and (domains := self.settings.digest.domains or self.settings.domains):
            return domains[0]
        names = [self._origin, self.parameters.get("mydomain", ""), *candidates]
        addresses = [f"postmaster@{name}" for name in names if name and name != "localhost"]
        _query_missing_keys(self._is_own_address, addresses)
        with suppress(PostfixCommandError):
            return next(filter(self._is_own_address, addresses), "").rpartition("@")[2]
        return ""

    def list_local_addresses(self, mailbox: str) -> list[str]:
        """Return addresses that reach the local readers of `mailbox`, and nobody outside.

        Blocks. Raises PostfixCommandError if a table that the answer depends on is unreadable.
        """

        def select_addresses(address: str) -> list[str]:
            targets = self._expand_fully(address)
            if all(map(self._is_own_address, targets)):
                return [address] if _PLAIN_ADDRESS.fullmatch(address) else []
            return sorted(
                target
                for target in targets
                if all(map(self._is_own_address, {target, *self._expand_fully(target)}))
            )

        _query_missing_keys(select_addresses, [mailbox])
        return select_addresses(mailbox)

    def _cache_mailbox(self, address: str) -> str:
        current = _normalize_address(address)
        for _ in range(_MAX_EXPANSION_DEPTH if self._tables else 0):
            targets = self._expand_once(current)
            if len(targets) != 1 or current in targets:
                break
            (target,) = targets
            if not self._is_own_address(target):
                break
            current = target
        mailbox = self._fold_address(current)
        if mailbox != current and _find_value(self._virtual_mailboxes, current):
            mailbox = current  # Such as mary-jane@, where the delimiter is `-`.
        local_part, _, domain = mailbox.rpartition("@")
        if self._local_domain and self._local_domains.get_value(domain):
            mailbox = f"{local_part}@{self._local_domain}"
        if len(self._mailboxes) >= _MAX_CACHE_ENTRIES:
            self._mailboxes.clear()
        self._mailboxes[address] = mailbox
        return mailbox

    def _fold_address(self, address: str) -> str:
        local_part, separator, domain = _normalize_address(address).rpartition("@")
        return f"{self._extension.sub('', local_part)}{separator}{domain}"

    def _is_own_address(self, address: str) -> bool:
        domain = address.rpartition("@")[2]
        return bool(_PLAIN_ADDRESS.fullmatch(address)) and (
            domain in self._digest_domains or bool(self._site_domains.get_value(domain))
        )

    def _expand_fully(self, address: str) -> set[str]:
        """Return the final targets of `address`, and those that the depth limit left unexpanded."""
        final_targets: set[str] = set()
        visited, pending = {address}, {address}
        for _ in range(_MAX_EXPANSION_DEPTH):
            expansions = {source: self._expand_once(source) for source in pending}
            final_targets.update(name for name, targets in expansions.items() if name in targets)
            pending = set().union(*expansions.values()) - visited
            visited |= pending
        return final_targets | {f"|{target}" for target in pending}

    def _expand_once(self, address: str) -> set[str]:
        """Return the targets of the alias `address`, or `address` itself if it is no alias."""
        if not _PLAIN_ADDRESS.fullmatch(address):
            return {address}
        local_part, _, domain = address.rpartition("@")
        users = [local_part]
        if self._has_delimiter and (user := self._extension.sub("", local_part)) != local_part:
            users.append(user)
        is_local = bool(self._local_domains.get_value(domain))
        keys = [f"{user}@{domain}" for user in users]
        keys += [*(users if is_local or domain == self._origin else ()), f"@{domain}"]
        if value := _find_value(self._virtual_aliases, *keys):
            targets = {
                local_part + target
                if target.startswith("@")
                else _qualify_address(target, self._origin)
                for target in split_targets(value)
            }
            if targets != {address}:
                return targets
        if is_local and (value := _find_value(self._local_aliases, *users)):
            return {
                _qualify_address(target.lstrip("\\"), domain) for target in split_targets(value)
            }
        return {address}


def load_alias_resolver(settings: Settings) -> AliasResolver:
    """Return this process's resolver. Blocks to reload it after RELOAD_SECONDS."""
    global _current_resolver
    with _reload_lock:
        previous = _current_resolver
        is_same_site = previous.settings is settings or previous.settings == settings
        if not is_same_site or time.monotonic() - previous.loaded_at > RELOAD_SECONDS:
            try:
                parameters = read_postfix_parameters(settings, _PARAMETERS)
            except PostfixCommandError:  # Postfix is on another host, or `postconf` timed out.
                parameters = previous.parameters if is_same_site else {}
            _current_resolver = AliasResolver(settings, parameters, previous)
        return _current_resolver


def _query_missing_keys(resolve: Callable[[str], object], addresses: Iterable[str]) -> None:
    """Query the tables, in one batch per table and step, until `resolve` lacks no key."""
    pending = list(addresses)
    while pending:
        missing_keys: defaultdict[LookupTable, set[str]] = defaultdict(set)
        unresolved = []
        for address in pending:
            try:
                with suppress(PostfixCommandError):
                    resolve(address)
            except UnqueriedKeysError as error:
                missing_keys[error.table].update(error.keys)
                unresolved.append(address)
        for table, keys in missing_keys.items():
            table.query_keys(keys)
        pending = unresolved


def _find_value(tables: list[LookupTable], *keys: str) -> str:
    for index, key in enumerate(keys):
        for table in tables:
            try:
                if not (index and table.is_pattern_table) and (value := table.get_value(key)):
                    return value
            except UnqueriedKeysError:
                raise UnqueriedKeysError(table, keys) from None
    return ""


def _normalize_address(address: str) -> str:
    local_part, separator, domain = address.lower().rpartition("@")
    return f"{local_part}@{normalize_domain(domain[:1024])}" if separator else domain


def _qualify_address(target: str, domain: str) -> str:
    return target if "@" in target else f"{target}@{domain}"


def _read_origin(value: str) -> str:
    """Return the domain that `myorigin` names. Debian's Postfix also accepts a file name."""
    with suppress(OSError):
        if value.startswith("/"):
            value = Path(value).read_text(errors="replace").strip()
    return normalize_domain(value)


EMPTY_ALIAS_RESOLVER = AliasResolver()
_current_resolver = EMPTY_ALIAS_RESOLVER
_reload_lock = threading.Lock()
