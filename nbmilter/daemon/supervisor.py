"""The main process: it opens the sockets, forks the children, and replaces any that exit or hang.

It has no threads and no event loop, so forking from it is safe.
"""

import gc
import logging
import multiprocessing
import os
import resource
import signal
import socket
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from nbmilter import __version__, metrics
from nbmilter.checks.factory import preload_check_modules
from nbmilter.config.loader import SettingsError
from nbmilter.config.reload_error import set_reload_error
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.config.root import Settings
from nbmilter.daemon import systemd
from nbmilter.daemon.child import HANDLED_SIGNALS, ChildMain, run_child
from nbmilter.daemon.listeners import get_enabled_listeners
from nbmilter.daemon.sockets import open_listening_sockets
from nbmilter.daemon.training_jobs import has_valid_model, prepare_training
from nbmilter.daemon.worker import DRAIN_TIMEOUT_SECONDS, run_worker
from nbmilter.errors import ConflictError, UserError
from nbmilter.metrics.definitions import HEARTBEAT, SHARED_TABLE
from nbmilter.storage import open_store
from nbmilter.storage.database import StoreError
from nbmilter.storage.integrity import StoreVersionError
from nbmilter.storage.model_file import get_reloadable_model
from nbmilter.storage.results_key import create_results_key
from nbmilter.util.files import create_private_directory, lock_file
from nbmilter.util.memory import limit_malloc_arenas, release_free_memory
from nbmilter.util.parallel import get_default_process_count
lazy from nbmilter.daemon.services import run_services

log = logging.getLogger(__name__)

HEARTBEAT_TIMEOUT_SECONDS = 60
_MIN_RESTART_INTERVAL_SECONDS = 1
# The children of a killed supervisor hold the lock until they detect its exit.
_LOCK_TIMEOUT_SECONDS = 3


@dataclass
class _Child:
    name: str
    main: ChildMain
    row_index: int  # In SHARED_TABLE, where the supervisor has row 0.
    sockets: list[socket.socket]
    process: BaseProcess | None = None
    started_at: float = float("-inf")


def run_daemon(
    reloadable_settings: ReloadableSettings,
    *,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT_SECONDS,
) -> None:
    """Run until SIGTERM or SIGINT. Raises UserError if the daemon can't start.

    A child that sends no heartbeat for `heartbeat_timeout` seconds is killed and replaced.
    """
    settings = reloadable_settings.current
    # SIGHUP stays pending until the main loop runs, so a reload can't terminate a slow startup.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    _raise_descriptor_limit()
    limit_malloc_arenas()
    create_private_directory(settings.state_dir)
    with ExitStack() as stack:
        _lock_state_directory(stack, settings)
        listeners = get_enabled_listeners(settings)
        for listener, section in listeners:
            listener.validate_settings(section)
        _prepare_state(settings)
        if settings.checks.enabled:
            preload_check_modules()
        children = _define_children(reloadable_settings)
        SHARED_TABLE.allocate_rows(1 + len(children))
        log.info(
            "nbmilter %s is ready: %s, HTTP on %s",
            __version__,
            ", ".join(f"{listener.name} on {section.listen}" for listener, section in listeners),
            settings.http.listen,
        )
        _Supervisor(reloadable_settings, children, heartbeat_timeout).run()


def _define_children(reloadable_settings: ReloadableSettings) -> list[_Child]:
    """Open all listening sockets, and assign them to the services process and the workers."""
    settings = reloadable_settings.current
    worker_count = settings.workers or get_default_process_count()
    (http_socket,) = open_listening_sockets(settings.http.listen, "http.listen")
    sockets_by_listener = {}
    for listener, section in get_enabled_listeners(settings):
        try:
            sockets_by_listener[listener.name] = open_listening_sockets(
                section.listen, f"{listener.name}.listen", worker_count
            )
        except UserError as error:
            if not listener.is_optional(section):
                raise
            log.warning("%s. Starting without that listener", error)

    # Imports after the fork would write to, and so copy, much of the supervisor's heap.
    _import_http_server()
    services_main = partial(run_services, reloadable_settings, http_socket)
    children = [_Child("services", services_main, 1, [http_socket])]
    for index in range(worker_count):
        worker_sockets = {name: sockets[index] for name, sockets in sockets_by_listener.items()}
        main = partial(run_worker, reloadable_settings, worker_sockets)
        children.append(_Child(f"worker {index + 1}", main, index + 2, [*worker_sockets.values()]))
    return children


def _import_http_server() -> None:
    """Import aiohttp without its client, which takes 5 MB, mostly for CA certificates.

    The two modules re-export the whole library. This makes only their own imports lazy.
    """
    previous_mode, previous_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, *_: importer in ("aiohttp", "aiohttp.web"))
    sys.set_lazy_imports("all")
    try:
        import_module("aiohttp.web")
    finally:
        sys.set_lazy_imports(previous_mode)
        sys.set_lazy_imports_filter(previous_filter)


class _Supervisor:
    def __init__(
        self,
        reloadable_settings: ReloadableSettings,
        children: list[_Child],
        heartbeat_timeout: float,
    ) -> None:
        self._settings = reloadable_settings
        self._children = children
        self._heartbeat_timeout = heartbeat_timeout

    def run(self) -> None:
        signal_reader, signal_writer = socket.socketpair()
        signal_writer.setblocking(False)
        signal.set_wakeup_fd(signal_writer.fileno())
        for signal_number in HANDLED_SIGNALS:
            signal.signal(signal_number, lambda *_: None)
        gc.freeze()  # Garbage collection in the children then leaves copy-on-write pages shared.
        try:
            self._restart_failed_children()
            systemd.send_notification("READY=1")
            while True:
                sentinels = [child.process.sentinel for child in self._children if child.process]
                if signal_reader in wait([signal_reader, *sentinels], timeout=1):
                    if set(signal_reader.recv(100)) != {signal.SIGHUP}:
                        break
                    self._reload_settings()
                self._restart_failed_children()
                release_free_memory()
                systemd.send_notification("WATCHDOG=1")
        finally:
            self._stop_children()

    def _restart_failed_children(self) -> None:
        """Start each child that has exited, has hung or was never started."""
        # A worker that is forked while the model file is corrupt or missing inherits this copy.
        get_reloadable_model(self._settings.current.model_path).get_model()
        for child in self._children:
            if process := child.process:
                if HEARTBEAT.get_age_seconds(child.row_index) > self._heartbeat_timeout:
                    log.error(
                        "%s has hung: no heartbeat for %s s", child.name, self._heartbeat_timeout
                    )
                    process.kill()
                    process.join(5)
                if process.is_alive():
                    continue
                log.error("%s exited with status %s, and is replaced", child.name, process.exitcode)
                metrics.ERRORS.add("worker")
                process.close()
                child.process = None
            if time.monotonic() - child.started_at >= _MIN_RESTART_INTERVAL_SECONDS:
                self._start_child(child)

    def _start_child(self, child: _Child) -> None:
        HEARTBEAT.record_timestamp(child.row_index)
        child.started_at = time.monotonic()
        unused_sockets = self._get_sockets().difference(child.sockets)
        process = multiprocessing.get_context("fork").Process(
            target=run_child,
            args=(child.main, self._settings, child.row_index, unused_sockets),
            name=child.name,
        )
        # Blocked until the child has installed its own handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, HANDLED_SIGNALS)
        try:
            process.start()
            child.process = process
        except OSError as error:
            log.error("can't start %s: %s", child.name, error)
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, HANDLED_SIGNALS)

    def _reload_settings(self) -> None:
        try:
            restart_keys = self._settings.reload()
        except SettingsError as error:
            metrics.RELOAD_FAILED.set(True)
            set_reload_error(str(error))
            log.error("reload failed, so the previous settings still apply: %s", error)
            return
        metrics.RELOAD_FAILED.set(False)
        set_reload_error("")
        self._signal_children(signal.SIGHUP)
        log.info("reloaded the settings")
        if restart_keys:
            log.warning("changes to %s take effect only at a restart", ", ".join(restart_keys))

    def _stop_children(self) -> None:
        systemd.send_notification("STOPPING=1")
        log.info("stopping after the open transactions complete")
        for listening_socket in self._get_sockets():
            listening_socket.close()  # Otherwise new clients would wait in its backlog.
        self._signal_children(signal.SIGTERM)
        deadline = time.monotonic() + DRAIN_TIMEOUT_SECONDS + 10
        for child in self._children:
            if child.process:
                child.process.join(max(0, deadline - time.monotonic()))
                child.process.kill()

    def _get_sockets(self) -> set[socket.socket]:
        return {listening_socket for child in self._children for listening_socket in child.sockets}

    def _signal_children(self, signal_number: int) -> None:
        for child in self._children:
            if child.process and child.process.is_alive() and child.process.pid:
                os.kill(child.process.pid, signal_number)


def _lock_state_directory(stack: ExitStack, settings: Settings) -> None:
    retrying = Retrying(
        retry=retry_if_exception_type(BlockingIOError),
        stop=stop_after_delay(_LOCK_TIMEOUT_SECONDS),
        wait=wait_fixed(0.02),
        reraise=True,
    )
    lock_path = settings.state_dir / "daemon.lock"
    try:
        retrying(lambda: stack.enter_context(lock_file(lock_path, wait=False)))
    except BlockingIOError:
        raise ConflictError(
            f"another nbmilter is already serving from {settings.state_dir}"
        ) from None


def _prepare_state(settings: Settings) -> None:
    try:
        store = open_store(settings)
        try:
            prepare_training(settings, store)
            store.bypass_tokens.synchronize_key()
            create_results_key(store.key_values)
        finally:
            store.close()
    except (StoreError, OSError) as error:
        if isinstance(error, StoreVersionError) or not has_valid_model(settings):
            raise
        log.error("starting with the existing model; mail to quarantine is deferred: %s", error)


def _raise_descriptor_limit() -> None:
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        new_limit = max(soft_limit, min(hard_limit, 65536))
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
