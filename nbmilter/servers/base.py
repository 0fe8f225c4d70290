"""The interface through which a worker runs any listener."""

import asyncio
from abc import ABC, abstractmethod

from nbmilter.filtering.pipeline import Pipeline
from nbmilter.servers.connections import ConnectionRegistry


class Server[ListenerSettings](ABC):
    """One listener in one worker. `settings` is its section, which only a restart changes."""

    def __init__(
        self, settings: ListenerSettings, pipeline: Pipeline, connections: ConnectionRegistry
    ) -> None:
        self.settings = settings
        self.pipeline = pipeline
        self.connections = connections

    @abstractmethod
    def create_session(self) -> asyncio.BaseProtocol:
        """Return the protocol instance for a new connection."""

    async def start(self) -> None:  # noqa: B027
        """Do the work that must precede the first connection."""

    async def run_background_tasks(self) -> None:  # noqa: B027
        """Do any periodic work, until cancelled."""
