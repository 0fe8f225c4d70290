"""A worker process, which serves the listeners and does nothing else."""

import asyncio
import logging
import socket
import sys

from nbmilter.checks.factory import CheckerFactory
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.daemon.listeners import get_enabled_listeners
from nbmilter.daemon.sockets import BACKLOG
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.servers.connections import ConnectionRegistry
from nbmilter.storage import connect_store

log = logging.getLogger(__name__)

DRAIN_TIMEOUT_SECONDS = 60
_JOURNAL_FLUSH_INTERVAL_SECONDS = 0.5


async def run_worker(
    reloadable_settings: ReloadableSettings,
    sockets: dict[str, socket.socket],
    stop_event: asyncio.Event,
) -> None:
    """Serve `sockets`, keyed by listener name, until `stop_event` is set. Then drain them."""
    # After each system call the loop waits this long for the GIL, if a thread parses large mail.
    sys.setswitchinterval(0.0005)
    settings, loop = reloadable_settings.current, asyncio.get_running_loop()
    pipeline = Pipeline(reloadable_settings, connect_store(settings), CheckerFactory())
    await pipeline.snapshot_refresher.start()
    pipeline.correspondent_recorder.start()
    connections = ConnectionRegistry()
    async with asyncio.TaskGroup() as background_tasks:
        factories = {}
        for listener, section in get_enabled_listeners(settings):
            listener_server = listener.create_server(section, pipeline, connections)
            await listener_server.start()
            background_tasks.create_task(listener_server.run_background_tasks())
            factories[listener.name] = listener_server.create_session
        # uvloop also serves a Unix socket this way, and then does not unlink its file on close.
        servers = [
            await loop.create_server(factories[name], sock=listening_socket, backlog=BACKLOG)
            for name, listening_socket in sockets.items()
        ]
        while not stop_event.is_set():
            await asyncio.sleep(_JOURNAL_FLUSH_INTERVAL_SECONDS)
            await pipeline.journal_writer.flush()
        for server in servers:
            server.close()
        try:
            await asyncio.wait_for(connections.drain(), DRAIN_TIMEOUT_SECONDS)
        except TimeoutError:
            log.warning(
                "aborting the transactions still open after %s s; their senders will retry",
                DRAIN_TIMEOUT_SECONDS,
            )
        await pipeline.journal_writer.flush()
        await pipeline.correspondent_recorder.stop()
        pipeline.snapshot_refresher.stop()
        background_tasks.cancel()
