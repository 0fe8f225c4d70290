"""The runtime of each child process: signal handling, settings reloads and heartbeats."""

import asyncio
import logging
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import uvloop

from nbmilter.config.loader import SettingsError
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.metrics.definitions import HEARTBEAT, SHARED_TABLE
from nbmilter.util.memory import release_free_memory, restore_garbage_collection

log = logging.getLogger(__name__)

# A typical settings file is parsed within this time, and so applies to the next message.
_RELOAD_WAIT_SECONDS = 0.05
_EXIT_TIMEOUT_SECONDS = 5
_HEARTBEAT_INTERVAL_SECONDS = 1

HANDLED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

# A child's main coroutine function. It returns once its argument, the stop event, is set.
type ChildMain = Callable[[asyncio.Event], Coroutine[None, None, None]]


def run_child(
    main: ChildMain,
    reloadable_settings: ReloadableSettings,
    row_index: int,
    unused_sockets: Iterable[socket.socket],
) -> None:
    """Close `unused_sockets` and run `main`, with metrics in the shared row at `row_index`."""
    signal.set_wakeup_fd(-1)
    restore_garbage_collection()
    for listening_socket in unused_sockets:
        listening_socket.close()
    SHARED_TABLE.select_row(row_index)
    uvloop.run(_run_main(main, reloadable_settings, row_index))


class _SettingsReloader:
    """Reloads in a thread, because a file with long lists takes seconds to parse."""

    def __init__(self, reloadable_settings: ReloadableSettings) -> None:
        self._settings = reloadable_settings
        self._executor = ThreadPoolExecutor(1, "reload")
        self._latest_reload: Future[None] | None = None

    def start_reload(self) -> None:
        if self._latest_reload:
            self._latest_reload.cancel()  # If it is still queued, the new one replaces it.
        self._latest_reload = self._executor.submit(self._reload_settings)
        wait([self._latest_reload], _RELOAD_WAIT_SECONDS)

    def _reload_settings(self) -> None:
        try:
            self._settings.reload()
        except SettingsError:
            pass  # The supervisor logs it.
        except Exception:
            log.exception("reloading %s failed", self._settings.path)


async def _run_main(
    main: ChildMain, reloadable_settings: ReloadableSettings, row_index: int
) -> None:
    loop, stop_event = asyncio.get_running_loop(), asyncio.Event()

    def send_heartbeat() -> None:
        HEARTBEAT.record_timestamp(row_index)
        release_free_memory()
        loop.call_later(_HEARTBEAT_INTERVAL_SECONDS, send_heartbeat)

    loop.add_signal_handler(signal.SIGTERM, stop_event.set)
    loop.add_signal_handler(signal.SIGINT, stop_event.set)
    loop.add_signal_handler(signal.SIGHUP, _SettingsReloader(reloadable_settings).start_reload)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)
    # An orphan would keep the ports bound. Exiting loses no message that was answered with 250.
    supervisor = multiprocessing.parent_process()
    assert supervisor
    loop.add_reader(supervisor.sentinel, os._exit, 1)
    send_heartbeat()
    try:
        await main(stop_event)
    finally:
        # Python joins executor threads at exit, and one may be blocked in a stalled database.
        exit_status = int(not stop_event.is_set())
        exit_timer = threading.Timer(_EXIT_TIMEOUT_SECONDS, os._exit, [exit_status])
        exit_timer.daemon = True
        exit_timer.start()
