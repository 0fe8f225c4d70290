"""Selects the SMTP proxy for `proxy.placement`."""

from nbmilter.config.listeners import ProxySettings
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.servers.base import Server
from nbmilter.servers.connections import ConnectionRegistry
from nbmilter.servers.smtp.filter_proxy import FilterProxy
from nbmilter.servers.smtp.front_proxy import FrontProxy


def create_proxy(
    settings: ProxySettings, pipeline: Pipeline, connections: ConnectionRegistry
) -> Server[ProxySettings]:
    server_class = FrontProxy if settings.placement == "front" else FilterProxy
    return server_class(settings, pipeline, connections)
