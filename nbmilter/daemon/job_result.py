"""The value that one run of a job returns to the scheduler."""

from typing import NamedTuple


class JobResult(NamedTuple):
    delay_seconds: float  # Until the next run.
    error: str | None = None  # A partial failure, such as one unreadable file among many.
