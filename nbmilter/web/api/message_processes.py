"""Low-priority processes that parse submitted messages, so that mail and the console never wait.

A thread would compete for the interpreter lock with the console.
"""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import cache
from typing import Any

from nbmilter.checks.factory import CheckerFactory
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.errors import UnavailableError
from nbmilter.filtering.pipeline import Pipeline
from nbmilter.storage import connect_store

PROCESS_COUNT = 2
NICENESS = 15

# A module-level coroutine function, or a `partial` of one, since it is pickled.
type MessageTask[Result] = Callable[[Pipeline], Coroutine[Any, Any, Result]]

_process_settings: Settings  # Set only in a child process.


class MessageProcessPool:
    """Starts a process when a task finds none idle. A reload or a crash replaces the processes."""

    def __init__(self) -> None:
        self._current: tuple[Settings, ProcessPoolExecutor] | None = None
        # Starting a process blocks until it has read the settings.
        self._starter = ThreadPoolExecutor(1, "api-pool")

    async def run_task[Result](self, settings: Settings, task: MessageTask[Result]) -> Result:
        loop = asyncio.get_running_loop()
        try:
            future = await loop.run_in_executor(self._starter, self._submit_task, settings, task)
            result: Result = await asyncio.wrap_future(future)
        except BrokenProcessPool:
            raise UnavailableError("the process that read the message was terminated") from None
        return result

    def close(self) -> None:
        self._starter.shutdown(cancel_futures=True)
        if self._current:
            self._current[1].kill_workers()

    def _submit_task(self, settings: Settings, task: MessageTask[Any]) -> Any:
        if self._current and self._current[0] is settings:
            try:
                return self._current[1].submit(_run_in_child, task)
            except BrokenProcessPool:
                pass
        if self._current:
            self._current[1].shutdown(wait=False)
        context = multiprocessing.get_context("spawn")
        executor = ProcessPoolExecutor(PROCESS_COUNT, context, _initialize_child, (settings,))
        self._current = settings, executor
        return executor.submit(_run_in_child, task)


def _initialize_child(settings: Settings) -> None:
    global _process_settings
    _process_settings = settings
    os.nice(NICENESS)
    for signal_number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


@cache
def _get_child_state() -> tuple[asyncio.Runner, Pipeline]:
    settings = ReloadableSettings(None, _process_settings)
    return asyncio.Runner(), Pipeline(settings, connect_store(settings.current), CheckerFactory())


def _run_in_child[Result](task: MessageTask[Result]) -> Result:
    runner, pipeline = _get_child_state()
    return runner.run(task(pipeline))
