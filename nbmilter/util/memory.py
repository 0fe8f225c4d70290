"""Control of the C allocator and the garbage collector."""

import gc
from collections.abc import Callable
from functools import cache
lazy import ctypes

# Imports allocate about 200,000 containers and almost no garbage, so collections only delay them.
_STARTUP_COLLECTION_THRESHOLD = 300_000
_DEFAULT_COLLECTION_THRESHOLD = gc.get_threshold()[0]
_M_ARENA_MAX = -8  # From <malloc.h>.


def defer_garbage_collection() -> None:
    gc.set_threshold(_STARTUP_COLLECTION_THRESHOLD)


def restore_garbage_collection() -> None:
    gc.set_threshold(_DEFAULT_COLLECTION_THRESHOLD)


def release_free_memory() -> None:
    """Return the heap's free pages to the kernel.

    Once glibc has freed one large block, such as a model, it retains all blocks up to that size.
    """
    _load_glibc_function("malloc_trim")(0)


def limit_malloc_arenas() -> None:
    """Make all threads share one arena. The GIL serializes them, so more only retain memory."""
    _load_glibc_function("mallopt")(_M_ARENA_MAX, 1)


@cache
def _load_glibc_function(name: str) -> Callable[..., object]:
    return getattr(ctypes.CDLL(None), name, lambda *_: None)  # musl has neither function.
