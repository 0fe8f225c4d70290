"""Bounded caches of parsed text and of check results, whose number and size senders control."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable

MAX_CACHED_LENGTH = 1024
MAX_CACHED_RECORDS = 1024
MAX_CACHED_RESULTS = 4096


def cache_parser[Text: (str, bytes), T](parse: Callable[[Text], T]) -> Callable[[Text], T]:
    """Memoize `parse` for texts of at most MAX_CACHED_LENGTH characters, to bound the memory."""
    parse_cached = functools.lru_cache(maxsize=MAX_CACHED_RECORDS)(parse)

    def parse_text(text: Text) -> T:
        return parse_cached(text) if len(text) <= MAX_CACHED_LENGTH else parse(text)

    return parse_text


class ResultCache[T]:
    """The last MAX_CACHED_RESULTS results that were stored, each until its expiry time."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._entries: OrderedDict[Hashable, tuple[T, float]] = OrderedDict()

    def get_result(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return entry[0] if entry and entry[1] > self._clock() else None

    def store_result(self, key: Hashable, result: T, expiry_time: float) -> None:
        if expiry_time > self._clock():
            self._entries[key] = result, expiry_time
            if len(self._entries) > MAX_CACHED_RESULTS:
                self._entries.popitem(last=False)
