"""Throttles large messages, so that they add little latency to small ones."""

import asyncio
from functools import lru_cache


async def yield_to_event_loop() -> None:
    """Call before each chunk of a large message. One such chunk runs per event loop iteration."""
    async with _get_lock(asyncio.get_running_loop()):
        await asyncio.sleep(0)


@lru_cache(maxsize=1)
def _get_lock(_loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()
