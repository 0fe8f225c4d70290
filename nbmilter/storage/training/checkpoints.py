"""Scan checkpoints of the watched folders, so that a restart does not read their mail again."""

from collections.abc import Mapping

from nbmilter.storage.database import Database
from nbmilter.storage.schema import watch_checkpoints


class WatchCheckpoints:
    """Maps each watched folder's key to the timestamp, in nanoseconds, that its scan reached."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def load_all(self) -> dict[str, int]:
        with self._database.connect() as connection:
            rows = connection.execute(watch_checkpoints.select())
            return {row.key: row.nanoseconds for row in rows}

    def save_all(self, checkpoints: Mapping[str, int]) -> None:
        insert = self._database.upsert(watch_checkpoints)
        upsert = insert.on_conflict_do_update(
            index_elements=["key"], set_={"nanoseconds": insert.excluded.nanoseconds}
        )
        if rows := [{"key": key, "nanoseconds": value} for key, value in checkpoints.items()]:
            with self._database.begin_transaction() as connection:
                connection.execute(upsert, rows)
