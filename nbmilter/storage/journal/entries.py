"""The journal: a row for each received message, and for each later quarantine action."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sql
from msgspec.structs import astuple

from nbmilter.enums import SCORED_ACTIONS, Action
from nbmilter.errors import InvalidInputError
from nbmilter.storage.database import Database, StoreError
from nbmilter.storage.journal.copies import CopyRepository, build_copy_row
from nbmilter.storage.journal.hourly_statistics import (
    HourlyStatisticsRepository,
    JournalStatistics,
    floor_to_hour,
)
from nbmilter.storage.journal.queue import JournalQueue
from nbmilter.storage.journal.records import JournalEntry as JournalEntry
from nbmilter.storage.journal.records import QueuedEntry
from nbmilter.storage.schema import journal, journal_search_index
from nbmilter.storage.search.index import insert_many
from nbmilter.storage.search.matching import match_terms
from nbmilter.storage.search.terms import (
    SearchQuery,
    build_search_terms,
    build_tagged_term,
    normalize_words,
)

DISAGREEMENTS = ("spam ham", "ham spam")  # nbmilter's verdict, then the other filter's.
_MAX_READER_INDEXING_STEPS = 20

_SELECT_MAX_ID = sql.select(sql.func.coalesce(sql.func.max(journal.c.id), 0))


@dataclass(frozen=True)
class JournalFilter:
    """Conditions on journal entries. An entry must satisfy all that are set."""

    text: str = ""
    action: str = ""
    since: float | None = None
    until: float | None = None
    min_score: float | None = None
    max_score: float | None = None
    verdicts: tuple[str, ...] = ()  # Any of these keys of `JournalStatistics.verdicts`.
    # Any of these. It matches by search terms, which similar domains may share.
    recipient_domains: frozenset[str] = frozenset()

    def matches_text(self, entry: JournalEntry) -> bool:
        return match_terms(SearchQuery.parse(self.text), _build_entry_terms(entry))


class _PreparedRows(NamedTuple):
    """Computed before the transaction, because quarantine writes wait for SQLite's write lock."""

    entries: list[tuple[object, ...]]
    copies: dict[int, dict[str, Any]]  # By index in `entries`.
    statistics_by_hour: dict[int, JournalStatistics]


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.hourly_statistics = HourlyStatisticsRepository(database)
        self.copies = CopyRepository(database)
        self.queue = JournalQueue(database)

    def append_entries(self, entries: Sequence[JournalEntry]) -> None:
        self._try_indexing()
        with self._database.begin_transaction() as connection:
            self.append_in_transaction(connection, entries)

    def append_in_transaction(
        self, connection: sql.Connection, entries: Sequence[JournalEntry]
    ) -> None:
        """Append `entries` in the open transaction of `connection`."""
        items = [QueuedEntry(entry, not _is_repeated(connection, entry)) for entry in entries]
        self._insert_rows(connection, _prepare_rows(items))

    def index_queued_entries(self) -> bool:
        """Move the queue's oldest batches into the journal, and return whether more remain.

        Any number of processes may call it: each batch moves once, in one transaction.
        """
        head = self.queue.read_head()
        if head.keys:
            rows = _prepare_rows(head.entries)
            with self._database.begin_transaction() as connection:
                if not self.queue.remove_head(connection, head):
                    connection.rollback()
                    return True
                self._insert_rows(connection, rows)
        return not head.is_whole_queue

    def _try_indexing(self) -> None:
        """Index the queue for a reader, who still gets the indexed rows if writing fails."""
        with suppress(StoreError):
            for _ in range(_MAX_READER_INDEXING_STEPS):
                if not self.index_queued_entries():
                    return

    def _insert_rows(self, connection: sql.Connection, rows: _PreparedRows) -> None:
        if not rows.entries:
            return
        above = connection.execute(_SELECT_MAX_ID).scalar_one()
        column_names = (*JournalEntry.__struct_fields__, "terms")
        ids = insert_many(connection, journal, column_names, rows.entries)
        self.hourly_statistics.add_counts(connection, rows.statistics_by_hour, above, max(ids) + 1)
        if rows.copies:
            copies = {ids[index]: row for index, row in rows.copies.items()}
            self.copies.insert_rows(connection, copies)

    def read_statistics(self, since: float) -> dict[int, JournalStatistics]:
        """Return statistics by the start of their hour, including those of queued entries."""
        self._try_indexing()
        return self.hourly_statistics.read_since(since)

    def get_entry(self, entry_id: int) -> JournalEntry | None:
        entries = self.search_entries(
            SearchQuery(), above=entry_id - 1, below=entry_id + 1, limit=1
        )
        return entries.get(entry_id)

    def find_entries(
        self, journal_filter: JournalFilter, *, limit: int, below: int | None = None
    ) -> dict[int, JournalEntry]:
        """Return entries by id, newest first. For the next page, pass the last id as `below`."""
        self._try_indexing()
        query, above = SearchQuery.parse(journal_filter.text), None
        conditions: list[sql.ColumnElement[bool]] = []
        action = build_tagged_term("action", journal_filter.action) if journal_filter.action else ""
        if domains := journal_filter.recipient_domains:
            query.require_any(*(build_tagged_term("to", domain) for domain in domains))
        if journal_filter.verdicts:
            query.require_any(
                *(build_tagged_term("verdicts", pair) for pair in journal_filter.verdicts)
            )
        if journal_filter.min_score is not None or journal_filter.max_score is not None:
            min_score = journal_filter.min_score or 0
            max_score = 10 if journal_filter.max_score is None else journal_filter.max_score
            if min_score > max_score:
                raise InvalidInputError(
                    f"the minimum score {min_score:g} is above the maximum {max_score:g}"
                )
            # One term combines action and score: intersecting two common terms that rarely occur
            # together would read both posting lists in full.
            integer_scores = range(int(min_score), int(max_score) + 1)
            query.require_any(
                *(f"{action or 'score'}_{integer_score}" for integer_score in integer_scores)
            )
            conditions.append(journal.c.score.between(min_score, max_score))
        elif action:
            query.require_any(action)
        if journal_filter.since is not None:
            conditions.append(journal.c.time >= journal_filter.since)
        if journal_filter.until is not None:
            conditions.append(journal.c.time < journal_filter.until)
        if journal_filter.since is not None or journal_filter.until is not None:
            above, end = self.hourly_statistics.get_id_range(
                journal_filter.since, journal_filter.until
            )
            below = end if below is None else min(below, end)
        return self.search_entries(query, *conditions, above=above, below=below, limit=limit)

    def search_entries(
        self,
        query: SearchQuery,
        *conditions: sql.ColumnElement[bool],
        above: int | None = None,
        below: int | None = None,
        limit: int,
    ) -> dict[int, JournalEntry]:
        fields = JournalEntry.__struct_fields__
        with self._database.connect() as connection:
            matches = journal_search_index.find_rows(
                connection, query, *conditions, above=above, below=below, limit=limit
            )
            rows = connection.execute(
                sql.select(journal.c.id, *journal.c[fields])
                .where(journal.c.id.in_([number for _, number in matches]))
                .order_by(journal.c.id.desc())
            )
            return {row[0]: JournalEntry(**dict(zip(fields, row[1:], strict=True))) for row in rows}

    def delete_before(self, time: float, *, limit: int) -> int:
        """Delete up to `limit` rows that are older than `time`, and return their count."""
        _, below = self.hourly_statistics.get_id_range(None, time)
        expired_ids = sql.select(journal.c.id).where(journal.c.id < below, journal.c.time < time)
        with self._database.connect() as connection:
            ids = connection.scalars(expired_ids.order_by(journal.c.id).limit(limit)).all()
        if ids:
            condition = journal.c.id.between(ids[0], ids[-1]) & (journal.c.time < time)
            with self._database.begin_transaction() as connection:
                connection.execute(journal.delete().where(condition))
        return len(ids)


def _format_verdict_pair(entry: JournalEntry) -> str:
    # Unsure mail is delivered unflagged, so it counts as ham.
    return f"{'spam' if entry.verdict == 'spam' else 'ham'} {entry.other_verdict}"


def _is_repeated(connection: sql.Connection, entry: JournalEntry) -> bool:
    """Return whether `entry` releases or confirms a message that another recipient already has."""
    if not entry.quarantine_id or entry.action not in (Action.RELEASE, Action.CONFIRM):
        return False
    query = SearchQuery([(word,) for word in normalize_words(entry.quarantine_id).split()])
    is_same = (journal.c.quarantine_id == entry.quarantine_id) & (journal.c.action == entry.action)
    return bool(journal_search_index.find_rows(connection, query, is_same, limit=1))


def _prepare_rows(items: Sequence[QueuedEntry]) -> _PreparedRows:
    return _PreparedRows(
        [(*astuple(item.entry), _build_entry_terms(item.entry)) for item in items],
        {
            index: build_copy_row(item.copy, item.entry.time)
            for index, item in enumerate(items)
            if item.copy
        },
        _compute_hourly_statistics(items),
    )


def _build_entry_terms(entry: JournalEntry) -> str:
    terms = build_search_terms(
        senders=dict.fromkeys(filter(None, (entry.sender, entry.from_address))),
        sender_name=entry.from_name,
        recipients=entry.recipients.split(", "),
        subject=entry.subject,
        message_id=entry.message_id,
        client=entry.client,
        other_text=f"{entry.reason} {entry.queue_id} {entry.quarantine_id}",
    )
    if entry.score is not None:
        integer_score = int(entry.score)
        terms += f"score_{integer_score} action_{entry.action}_{integer_score} "
        if entry.other_verdict and entry.action in SCORED_ACTIONS:
            terms += build_tagged_term("verdicts", _format_verdict_pair(entry)) + " "
    return f"{terms}action_{entry.action} "


def _compute_hourly_statistics(items: Sequence[QueuedEntry]) -> dict[int, JournalStatistics]:
    statistics_by_hour: dict[int, JournalStatistics] = defaultdict(JournalStatistics)
    for item in items:
        entry = item.entry
        # An hour needs a row for its id range, even if it counts no entry.
        statistics = statistics_by_hour[floor_to_hour(entry.time)]
        if not item.is_counted:
            continue
        statistics.actions[entry.action] = statistics.actions.get(entry.action, 0) + 1
        if entry.score is None:
            continue
        bucket = round(entry.score * 10)
        if entry.action == Action.RELEASE:
            statistics.released_scores[bucket] += 1
        elif entry.action in SCORED_ACTIONS:
            statistics.scores[bucket] += 1
            if entry.other_verdict:
                pair = _format_verdict_pair(entry)
                statistics.verdicts[pair] = statistics.verdicts.get(pair, 0) + 1
    return statistics_by_hour
