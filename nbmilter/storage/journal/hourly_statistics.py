"""Journal counts aggregated by hour, so that charts do not scan the journal."""

from collections.abc import Iterable, Mapping
from operator import add

import msgspec
import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.schema import journal_hours

HOUR = 3600
DAY = 24 * HOUR
SCORE_STEPS = 101  # 0.0 to 10.0, in tenths.

_MATCHES_HOUR = journal_hours.c.start == sql.bindparam("hour")
_LOCK_HOUR = journal_hours.select().where(_MATCHES_HOUR).with_for_update()
_UPDATE_HOUR = journal_hours.update().where(_MATCHES_HOUR)


def _create_empty_histogram() -> list[int]:
    return [0] * SCORE_STEPS


class JournalStatistics(msgspec.Struct):
    """The field names are JSON keys in `journal_hours`."""

    actions: dict[str, int] = {}
    # In shadow mode: "ham spam" counts nbmilter's ham that the other filter classifies as spam.
    verdicts: dict[str, int] = {}
    scores: list[int] = msgspec.field(default_factory=_create_empty_histogram)
    released_scores: list[int] = msgspec.field(default_factory=_create_empty_histogram)

    @classmethod
    def merge_all(cls, items: Iterable[JournalStatistics]) -> JournalStatistics:
        total = cls()
        for statistics in items:
            for sums, counts in (
                (total.actions, statistics.actions),
                (total.verdicts, statistics.verdicts),
            ):
                for name, count in counts.items():
                    sums[name] = sums.get(name, 0) + count
            total.scores = list(map(add, total.scores, statistics.scores, strict=False))
            total.released_scores = list(
                map(add, total.released_scores, statistics.released_scores, strict=False)
            )
        return total


_decode_statistics = msgspec.json.Decoder(JournalStatistics).decode


def floor_to_hour(time: float) -> int:
    return int(time // HOUR) * HOUR


class HourlyStatisticsRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._insert_if_missing = database.upsert(journal_hours).on_conflict_do_nothing()

    def add_counts(
        self,
        connection: sql.Connection,
        statistics_by_hour: Mapping[int, JournalStatistics],
        above: int,
        below: int,
    ) -> None:
        """Add the counts of this transaction's rows, whose ids are between `above` and `below`."""
        # Rows are locked in ascending order, so that writers cannot deadlock.
        for start, statistics in sorted(statistics_by_hour.items()):
            empty_row = {"start": start, "ids_above": above, "ids_below": below, "tally": "{}"}
            connection.execute(self._insert_if_missing, empty_row)
            old_row = connection.execute(_LOCK_HOUR, {"hour": start}).one()
            merged = JournalStatistics.merge_all([_decode_statistics(old_row.tally), statistics])
            new_values = {
                "ids_above": min(above, old_row.ids_above),
                "ids_below": max(below, old_row.ids_below),
                "tally": msgspec.json.encode(merged).decode(),
            }
            connection.execute(_UPDATE_HOUR, {"hour": start, **new_values})

    def read_since(self, time: float) -> dict[int, JournalStatistics]:
        """Return statistics by the start of their hour, from the hour that contains `time`."""
        columns = journal_hours.c
        query = sql.select(columns.start, columns.tally).where(columns.start >= floor_to_hour(time))
        with self._database.connect() as connection:
            return {start: _decode_statistics(text) for start, text in connection.execute(query)}

    def get_id_range(self, since: float | None, until: float | None) -> tuple[int, int]:
        """Return exclusive bounds of the ids of the journal rows from `since` to `until`."""
        columns = journal_hours.c
        query = sql.select(sql.func.min(columns.ids_above), sql.func.max(columns.ids_below))
        if since is not None:
            query = query.where(columns.start >= floor_to_hour(since))
        if until is not None:
            query = query.where(columns.start <= floor_to_hour(until))
        with self._database.connect() as connection:
            above, below = connection.execute(query).one()
        return above or 0, below or 0

    def delete_before(self, time: float) -> None:
        with self._database.begin_transaction() as connection:
            connection.execute(
                journal_hours.delete().where(journal_hours.c.start < floor_to_hour(time))
            )
