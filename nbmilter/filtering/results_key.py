"""The part of the snapshot that holds the key of X-Nbmilter-Checks."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import cache
from typing import Self

from msgspec import Struct

from nbmilter.config.root import Settings
lazy from nbmilter.storage import Store
lazy from nbmilter.storage.database import StoreError
lazy from nbmilter.storage.results_key import read_results_key


class ResultsKey(Struct, frozen=True):
    # A function, so that `score` opens the store only for a message that needs the key.
    get_value: Callable[[], bytes] = bytes

    @classmethod
    def load_on_demand(cls, settings: Settings) -> Self:
        return cls(cache(lambda: load_results_key(settings)))

    @property
    def value(self) -> bytes:
        return self.get_value()

    def refresh(self, store: Store, settings: Settings) -> Self:
        if self.value or not (value := read_results_key(store.key_values)):
            return self
        return type(self)(lambda: value)


def load_results_key(settings: Settings) -> bytes:
    """Return the key, or b"" if there is no readable store. Creates and migrates nothing."""
    if not settings.store and not os.access(settings.state_dir / "store.sqlite", os.R_OK):
        return b""
    try:
        with closing(Store(settings)) as store:
            return read_results_key(store.key_values)
    except StoreError:
        return b""
