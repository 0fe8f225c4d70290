"""The state of one quarantine write, shared by its thread and the caller that waits for it."""

import secrets
import time
from dataclasses import dataclass, field

from nbmilter.storage.database import StoreError


def generate_quarantine_id() -> str:
    return f"{int(time.time())}.{secrets.token_hex(6)}"


@dataclass
class PendingWrite:
    quarantine_id: str = field(default_factory=generate_quarantine_id)
    is_cancelled: bool = False
    # Set just before the commit. A commit that reports an error may still have been applied.
    may_be_committed: bool = False
    last_progress_time: float = float("-inf")  # From `time.monotonic`.

    def record_progress(self) -> None:
        """Raise StoreError, which aborts the transaction, if the write has been cancelled."""
        if self.is_cancelled:
            raise StoreError(f"the write of {self.quarantine_id} was cancelled")
        self.last_progress_time = time.monotonic()
