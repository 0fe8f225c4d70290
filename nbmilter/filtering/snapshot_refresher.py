"""Keeps a process's `Snapshot` up to date, in a thread that no message ever waits for."""

import asyncio
import logging
import threading
from concurrent.futures import Future

from nbmilter import metrics
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.filtering.snapshot import EMPTY_SNAPSHOT, Snapshot
from nbmilter.storage import Store
from nbmilter.storage.database import StoreError

log = logging.getLogger(__name__)

REFRESH_INTERVAL_SECONDS = 0.5
INITIAL_LOAD_TIMEOUT_SECONDS = 5.0


class SnapshotRefresher:
    """While the database fails or stalls, `current` keeps the last state that was read."""

    def __init__(self, settings: ReloadableSettings, store: Store) -> None:
        self.current = EMPTY_SNAPSHOT
        self._settings = settings
        self._store = store
        self._failing_parts: set[str] = set()
        self._loaded_inputs: object = None  # The change token and settings of the last refresh.
        self._initial_load: Future[None] = Future()
        self._stop_event = threading.Event()

    async def start(self) -> None:
        """Start the thread, and wait up to INITIAL_LOAD_TIMEOUT_SECONDS for its first refresh."""
        # A daemon thread, so that a stalled query does not block the process's exit.
        threading.Thread(target=self._run_refresh_loop, name="snapshot", daemon=True).start()
        initial_load = asyncio.wrap_future(self._initial_load)
        await asyncio.wait([initial_load], timeout=INITIAL_LOAD_TIMEOUT_SECONDS)

    def stop(self) -> None:
        self._stop_event.set()

    def refresh_snapshot(self) -> None:
        """Refresh each part once. Blocks. One part's failure does not affect the others."""
        settings = self._settings.current
        inputs = self._store.database.change_detector.read_token(), settings
        is_store_loaded = inputs == self._loaded_inputs and not self._failing_parts
        # Aliases come from Postfix's tables. Every other part depends only on `inputs`.
        for name in ("aliases",) if is_store_loaded else Snapshot.__struct_fields__:
            try:
                self.current = self.current.refresh_part(name, self._store, settings)
            except Exception as error:
                metrics.ERRORS.add("snapshot")
                if name not in self._failing_parts:
                    is_unexpected = not isinstance(error, StoreError | OSError)
                    log.error("keeping the last loaded %s: %s", name, error, exc_info=is_unexpected)
                self._failing_parts.add(name)
            else:
                self._failing_parts.discard(name)
        self._loaded_inputs = inputs

    def _run_refresh_loop(self) -> None:
        self.refresh_snapshot()
        self._initial_load.set_result(None)
        while not self._stop_event.wait(REFRESH_INTERVAL_SECONDS):
            self.refresh_snapshot()
