"""Keeps an error in an optional step from deferring a message, or repeating its delivery."""

import logging
from types import TracebackType

from nbmilter import metrics

log = logging.getLogger(__name__)


class ErrorGuard:
    """A context manager that logs, counts and suppresses any Exception."""

    def __init__(self, step_name: str) -> None:
        self._step_name = step_name

    def __enter__(self) -> None:
        pass

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        if not isinstance(error, Exception):
            return False
        metrics.ERRORS.add("internal")
        log.error("skipped %s after an internal error", self._step_name, exc_info=error)
        return True
