"""Creates the checker that the settings describe."""

from collections.abc import Callable
from importlib import import_module

from nbmilter.checks.resolver import Resolver
from nbmilter.config.checks import CheckSettings
lazy from nbmilter.checks.checker import Checker
lazy from nbmilter.checks.transport import AresTransport


def preload_check_modules() -> None:
    """Resolve the lazy imports, so that processes that are forked later share their memory."""
    import_module("nbmilter.checks.checker")
    import_module("nbmilter.checks.transport")


def create_resolver(server: str | None) -> Resolver:
    return Resolver(AresTransport(server))


class CheckerFactory:
    """Keeps each resolver, and its cache, across reloads. Use it after any fork, in one loop."""

    def __init__(self, create: Callable[[str | None], Resolver] = create_resolver) -> None:
        self._create_resolver = create
        # A replaced resolver stays open, because messages in progress still use it.
        self._resolvers: dict[str | None, Resolver] = {}
        self._current: tuple[CheckSettings, Checker] | None = None

    def get_checker(self, settings: CheckSettings) -> Checker:
        if self._current is None or self._current[0] is not settings:
            server = str(settings.resolver) if settings.resolver else None
            if server not in self._resolvers:
                self._resolvers[server] = self._create_resolver(server)
            dns_lists = [entry.create_list() for entry in settings.dnsbl]
            checker = Checker(self._resolvers[server], (), dns_lists, settings.timeout)
            self._current = settings, checker
        return self._current[1]

    def close(self) -> None:
        for resolver in self._resolvers.values():
            resolver.close()
