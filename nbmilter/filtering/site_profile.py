"""The site's domains and networks, in the form that a scan queries. No I/O."""

from functools import lru_cache

from nbmilter.config.policy import Domain
from nbmilter.config.root import Settings
from nbmilter.config.site import PRIVATE_NETWORKS, SiteDefinition, load_site_definition
from nbmilter.config.values import Network
from nbmilter.filtering.lookalike_domains import LookalikeIndex

_MAX_CACHED_HOSTS = 4096
_DEFAULT_NETWORKS = tuple(map(Network, PRIVATE_NETWORKS.split()))


class SiteProfile:
    def __init__(self, definition: SiteDefinition) -> None:
        self._definition = definition
        self._lookalikes = LookalikeIndex(
            name.lstrip(".")
            for match_list in definition.domains
            for patterns in match_list.patterns
            if not patterns.is_negated
            for name in patterns.names
        )
        self.is_own_domain = lru_cache(_MAX_CACHED_HOSTS)(self._match_domain)
        self.is_lookalike = lru_cache(_MAX_CACHED_HOSTS)(self._lookalikes.is_lookalike)

    def is_external_client(self, address: str) -> bool:
        """False also if only a query of a lookup table could tell."""
        networks = self._definition.internal_networks
        return networks.match([address], may_query=False)[address] is False

    def _match_domain(self, host: str) -> bool:
        return any(each.match([host], may_query=False)[host] for each in self._definition.domains)


@lru_cache(maxsize=4)
def build_configured_profile(
    domains: tuple[Domain, ...] | None, networks: tuple[Network, ...] | None
) -> SiteProfile:
    """Return the profile by the settings alone, without Postfix's defaults."""
    networks = _DEFAULT_NETWORKS if networks is None else networks
    settings = Settings(domains=domains or (), internal_networks=networks)
    return SiteProfile(load_site_definition(settings))
