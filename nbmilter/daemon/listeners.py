"""The table of listeners that workers serve.

A new listener needs a settings section with a `listen` address (TCP or a Unix socket) whose key is
in RESTART_REQUIRED_KEYS, a Server subclass, and a row in LISTENERS.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from nbmilter.config.correspondents import SubmissionSettings
from nbmilter.config.listeners import ProxySettings
from nbmilter.config.root import Settings
from nbmilter.config.values import Address
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.servers.base import Server
from nbmilter.servers.connections import ConnectionRegistry
from nbmilter.servers.milter.server import MilterServer, SubmissionServer
from nbmilter.servers.smtp.proxy import create_proxy
from nbmilter.servers.smtp.tls import load_certificate
from nbmilter.servers.spamd.server import SpamdServer


class ListenerSettings(Protocol):
    @property
    def listen(self) -> Address: ...


@dataclass(frozen=True)
class Listener[S: ListenerSettings]:
    # The key of its settings section, as shown in errors and the log.
    name: str
    # Returns its settings section, or None if the listener is disabled.
    get_settings: Callable[[Settings], S | None]
    # Runs in each worker, before it accepts connections.
    create_server: Callable[[S, Pipeline, ConnectionRegistry], Server[S]]
    # Runs in the supervisor, before any socket is opened. Raises UserError to abort startup.
    validate_settings: Callable[[S], None] = lambda _: None
    # Whether the daemon starts without it if its address is unavailable.
    is_optional: Callable[[S], bool] = lambda _: False


def _validate_certificate(settings: ProxySettings) -> None:
    if settings.tls_certificate:
        load_certificate(settings.tls_certificate, settings.tls_key)


LISTENERS: tuple[Listener[Any], ...] = (
    Listener(
        "proxy", lambda settings: settings.effective_proxy, create_proxy, _validate_certificate
    ),
    Listener("milter", lambda settings: settings.milter, MilterServer),
    Listener(
        "submission",
        lambda settings: settings.effective_submission,
        SubmissionServer,
        is_optional=lambda section: section == SubmissionSettings(),
    ),
    Listener("spamd", lambda settings: settings.spamd, SpamdServer),
)


def get_enabled_listeners(settings: Settings) -> list[tuple[Listener[Any], ListenerSettings]]:
    """Return each listener that `settings` enables, with its settings section."""
    return [
        (listener, section)
        for listener in LISTENERS
        if (section := listener.get_settings(settings)) is not None
    ]
