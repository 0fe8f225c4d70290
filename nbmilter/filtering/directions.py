"""Determines for each recipient of an envelope whether the message is inbound or outgoing."""

import logging
import math
import re
import time
from collections import deque
from collections.abc import Collection, Mapping
from enum import Enum, auto
lazy import asyncio
lazy from concurrent.futures import ThreadPoolExecutor

from nbmilter.config.match_lists import MatchList, normalize_domain
from nbmilter.config.root import Settings
from nbmilter.config.site import SiteDefinition, load_site_definition
from nbmilter.filtering.site_profile import SiteProfile
from nbmilter.mail.envelope import Envelope, EnvelopeAddress

log = logging.getLogger(__name__)

REFRESH_SECONDS = 60
LOOKUP_TIMEOUT_SECONDS = 10
_MAX_CACHE_ENTRIES = 10_000
_MAX_SETTINGS_VERSIONS = 2
_QUALIFIED_DOMAIN = re.compile(r"[\w-]{1,63}(?:\.[\w-]{1,63}){1,126}")


class Direction(Enum):
    INBOUND = auto()
    OUTGOING = auto()  # From an internal client to a domain that is not the site's.
    UNKNOWN = auto()  # Possibly outgoing: the site's domains or networks can't be read.


type Directions = Mapping[EnvelopeAddress, Direction]  # A recipient that is absent is inbound.


class _CachedMatcher:
    """Matches names against the union of `match_lists`. A result of None means unknown."""

    def __init__(self, match_lists: list[MatchList], executor: ThreadPoolExecutor) -> None:
        self._match_lists = match_lists
        self._executor = executor
        self._cache: dict[str, bool | None] = {}

    def match_listed(self, name: str) -> bool | None:
        if name not in self._cache:
            self._cache_results(self._match_names([name], may_query=False))
        return self._cache[name]

    async def match_all(self, names: Collection[str]) -> dict[str, bool | None]:
        results = {name: self.match_listed(name) for name in names}
        if unknown := [name for name, result in results.items() if result is None]:
            query = self._executor.submit(self._match_names, unknown, may_query=True)
            try:
                queried = await asyncio.wait_for(asyncio.wrap_future(query), LOOKUP_TIMEOUT_SECONDS)
            except TimeoutError:
                return results
            self._cache_results(queried)
            return results | queried
        return results

    def _match_names(self, names: Collection[str], *, may_query: bool) -> dict[str, bool | None]:
        matches = [match_list.match(names, may_query=may_query) for match_list in self._match_lists]
        results = {name: {match[name] for match in matches} for name in names}
        return {
            name: True if True in values else None if None in values else False
            for name, values in results.items()
        }

    def _cache_results(self, results: dict[str, bool | None]) -> None:
        if len(self._cache) >= _MAX_CACHE_ENTRIES:
            self._cache.clear()
        self._cache |= results


class DirectionResolver:
    """Keeps a cached site definition for each of the most recent `Settings` objects.

    After a reload, messages in progress still use the previous settings.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(2, "postfix-lookup")
        self._caches: deque[_SiteCache] = deque(maxlen=_MAX_SETTINGS_VERSIONS)

    async def resolve_directions(self, envelope: Envelope, settings: Settings) -> Directions:
        # A known login is governed by `filter_own_users`.
        if envelope.client.login or not envelope.client.address:
            return {}
        return await self.get_site_cache(settings).resolve_directions(envelope)

    def get_site_profile(self, settings: Settings) -> SiteProfile | None:
        """Return the profile that `resolve_directions` loaded last, if any."""
        return next((cache.profile for cache in self._caches if cache.settings is settings), None)

    async def match_own_domains(
        self, domains: Collection[str], settings: Settings
    ) -> dict[str, bool | None]:
        """Return whether each of `domains` is the site's own, or None if that is unknown."""
        return await self.get_site_cache(settings).match_own_domains(domains)

    def get_site_cache(self, settings: Settings) -> _SiteCache:
        for cache in self._caches:
            if cache.settings is settings:
                return cache
        logged_errors = self._caches[0].logged_errors if self._caches else []
        cache = _SiteCache(settings, self._executor, logged_errors)
        self._caches.appendleft(cache)
        return cache


class _SiteCache:
    """A snapshot of the site definition for `settings`, which is refreshed in the background."""

    def __init__(
        self, settings: Settings, executor: ThreadPoolExecutor, logged_errors: list[str]
    ) -> None:
        self.settings = settings
        self.logged_errors = logged_errors
        self.profile: SiteProfile | None = None
        self._executor = executor
        self._loaded_at = -math.inf
        self._load_task: asyncio.Task[None] | None = None
        self._site: SiteDefinition
        self._domains: _CachedMatcher
        self._networks: _CachedMatcher

    async def resolve_directions(self, envelope: Envelope) -> Directions:
        client = envelope.client
        if self._get_age_seconds() > REFRESH_SECONDS:
            await self._refresh_snapshot()
        site, domains, networks = self._site, self._domains, self._networks
        if networks.match_listed(client.address) is False and not site.relays_after_login:
            return {}
        recipient_domains = {
            recipient: domain
            for recipient in envelope.recipients
            if (domain := extract_domain(recipient.address))
        }
        is_own = await domains.match_all(set(recipient_domains.values()))
        if all(is_own.values()):
            return {}
        is_internal = (await networks.match_all([client.address]))[client.address]
        directions = {}
        for recipient, domain in recipient_domains.items():
            if is_own[domain] is False and (is_internal or site.relays_after_login):
                directions[recipient] = Direction.OUTGOING
            elif not is_own[domain] and is_internal is not False:
                directions[recipient] = Direction.UNKNOWN
        return directions

    async def match_own_domains(self, domains: Collection[str]) -> dict[str, bool | None]:
        if self._get_age_seconds() > REFRESH_SECONDS:
            await self._refresh_snapshot()
        return await self._domains.match_all(domains)

    async def match_internal_client(self, address: str) -> bool | None:
        """Return whether `address` is in `internal_networks`, or None if that is unknown."""
        if not address:
            return False
        if self._get_age_seconds() > REFRESH_SECONDS:
            await self._refresh_snapshot()
        is_internal = (await self._networks.match_all([address]))[address]
        return None if is_internal and self._site.has_assumed_networks else is_internal

    def __contains__(self, address: object) -> bool:
        """Return whether `address` is known to be internal, without a table query."""
        if self._loaded_at < 0 or self._site.has_assumed_networks:
            return False
        return self._networks.match_listed(str(address)) is True

    def is_assumed_internal(self, address: str) -> bool:
        """Return whether `address` may be internal, although it is not known to be."""
        if not address:
            return True
        return self._networks.match_listed(address) is not False and address not in self

    def is_known_inbound(self, client_address: str, recipient: EnvelopeAddress) -> bool:
        """Return whether the mail is inbound for `recipient`, as far as is known without I/O."""
        if self._loaded_at < 0:
            return False
        if (
            not self._site.relays_after_login
            and self._networks.match_listed(client_address) is False
        ):
            return True
        return self._domains.match_listed(extract_domain(recipient.address)) is True

    def _get_age_seconds(self) -> float:
        return time.monotonic() - self._loaded_at

    async def _refresh_snapshot(self) -> None:
        """Start a reload, and wait for it only if the snapshot is too old to use meanwhile."""
        if self._load_task is None or self._load_task.done():
            self._load_task = asyncio.create_task(self._load_snapshot())
        if self._get_age_seconds() > 2 * REFRESH_SECONDS:
            await asyncio.shield(self._load_task)

    async def _load_snapshot(self) -> None:
        loop = asyncio.get_running_loop()
        site = await loop.run_in_executor(self._executor, load_site_definition, self.settings)
        self.profile = await loop.run_in_executor(self._executor, SiteProfile, site)
        if site.errors and site.errors != self.logged_errors:
            log.warning("%s", describe_site_errors(site.errors))
        self._site, self.logged_errors = site, site.errors
        self._domains = _CachedMatcher(site.domains, self._executor)
        self._networks = _CachedMatcher([site.internal_networks], self._executor)
        self._loaded_at = time.monotonic()


def describe_site_errors(errors: list[str]) -> str:
    return (
        f"can't read the defaults of `domains` and `internal_networks` ({'; '.join(errors)}), so "
        "outgoing mail may be flagged, and spam from an internal client may not be quarantined"
    )


def extract_domain(address: str) -> str:
    """Return "" unless the domain is fully qualified: Postfix may deliver other forms locally."""
    _, separator, domain = address.rpartition("@")
    domain = normalize_domain(domain[:1024])
    return domain if separator and _QUALIFIED_DOMAIN.fullmatch(domain) else ""
