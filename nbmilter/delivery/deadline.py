"""A timeout that is cheap to restart, because SMTP restarts one for every command."""

import asyncio
from collections.abc import Callable


class Deadline:
    def __init__(self, timeout_seconds: float, on_expiry: Callable[[], object]) -> None:
        self._timeout_seconds = timeout_seconds
        self._on_expiry = on_expiry
        self._loop = asyncio.get_running_loop()
        self._expires_at: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def restart(self) -> None:
        self._expires_at = self._loop.time() + self._timeout_seconds
        if self._timer is None:
            self._timer = self._loop.call_later(self._timeout_seconds, self._check_expiry)

    def pause(self) -> None:
        self._expires_at = None

    def cancel(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check_expiry(self) -> None:
        self._timer = None
        if self._expires_at is None:
            return
        if (remaining_seconds := self._expires_at - self._loop.time()) > 0:
            self._timer = self._loop.call_later(remaining_seconds, self._check_expiry)
        else:
            self._on_expiry()
