"""The services process: the HTTP server and the scheduler, isolated from the mail workers."""

import asyncio
import socket
from functools import partial

from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.daemon.monitoring import create_collectors, get_health_errors
from nbmilter.daemon.scheduler import run_scheduler
from nbmilter.metrics.exposition import render_metrics
from nbmilter.storage import connect_store
from nbmilter.storage.monitor import StoreMonitor
from nbmilter.web.server import run_http_server


async def run_services(
    reloadable_settings: ReloadableSettings, http_socket: socket.socket, stop_event: asyncio.Event
) -> None:
    store = connect_store(reloadable_settings.current)
    monitor = StoreMonitor(store)
    http_server = run_http_server(
        reloadable_settings,
        store,
        http_socket,
        metrics=partial(render_metrics, create_collectors(reloadable_settings, monitor)),
        health=partial(get_health_errors, monitor),
    )
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(http_server)
        tasks.create_task(run_scheduler(reloadable_settings, store))
        await stop_event.wait()
        tasks.cancel()
