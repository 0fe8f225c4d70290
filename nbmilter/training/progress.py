"""The callback through which long operations report their progress to the caller."""

from collections.abc import Iterable
from typing import Protocol


class ProgressTracker(Protocol):
    def __call__[Item](
        self, items: Iterable[Item], description: str, total: int | None, /
    ) -> Iterable[Item]:
        """Yield `items` unchanged. `total` is their count, if it is known."""


def ignore_progress[Item](
    items: Iterable[Item], _description: str, _total: int | None
) -> Iterable[Item]:
    return items
