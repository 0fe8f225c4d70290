"""The error of the last reload, in memory that the supervisor shares with its children."""

import mmap

_MAX_BYTES = 2000
_BUFFER = mmap.mmap(-1, _MAX_BYTES)  # Anonymous and shared, so it must exist before the fork.


def set_reload_error(text: str) -> None:
    """An empty `text` means that the reload succeeded."""
    _BUFFER[:] = text.encode(errors="replace")[:_MAX_BYTES].ljust(_MAX_BYTES, b"\0")


def get_reload_error() -> str:
    return _BUFFER[:].rstrip(b"\0").decode(errors="ignore")
