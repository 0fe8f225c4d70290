"""Searches whose results are checked again in memory, for a caller who sees only part of a row."""

from collections.abc import Callable, Iterator, Mapping
from itertools import islice

from nbmilter.storage.search.terms import SearchQuery

_MIN_BATCH_SIZE = 100


def match_terms(query: SearchQuery, terms: str) -> bool:
    """Return whether a row with `terms`, from `build_search_terms`, would match `query`."""
    term_set = set(terms.split())
    return not any(map(term_set.isdisjoint, query.groups)) and all(
        f" {phrase} " in terms for phrase in query.phrases
    )


def collect_page[Row](
    find_rows: Callable[[int | None, int], Mapping[int, Row]],
    restrict_row: Callable[[Row], Row | None],
    *,
    after: int | None,
    size: int,
) -> tuple[list[Row], int | None]:
    """Return the first `size` rows that `restrict_row` keeps, and the next page's `after`.

    `find_rows(below, limit)` returns rows by key, in descending order. The result does not depend
    on the dropped rows, so it reveals nothing about them.
    """

    def iter_rows(below: int | None) -> Iterator[tuple[int, Row]]:
        while rows := find_rows(below, max(size + 1, _MIN_BATCH_SIZE)):
            for key, row in rows.items():
                if (restricted_row := restrict_row(row)) is not None:
                    yield key, restricted_row
            below = min(rows)

    matches = list(islice(iter_rows(after), size + 1))
    return [row for _, row in matches[:size]], matches[size - 1][0] if matches[size:] else None
