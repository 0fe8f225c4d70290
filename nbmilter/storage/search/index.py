"""The index of a table's `terms` column: FTS5 on SQLite, GIN on PostgreSQL.

The database maintains both on insert, so copying a table's rows rebuilds its index.
"""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sql
lazy from sqlalchemy.dialects.postgresql import ARRAY

from nbmilter.storage.search.terms import SearchQuery

# A sort key is the primary key plus a multiple of KEY_STEP, which encodes another sort order.
KEY_STEP = 2**44

# How many rows PostgreSQL scans in key order, in successive attempts, before it uses GIN.
_SCAN_ROW_COUNTS = (600, 6000)
_TERM_ARRAY = "string_to_array(terms, ' ')"


class TermIndex:
    """Finds rows in `key` order, in time proportional to the page size, not the table size."""

    def __init__(self, table: sql.Table, name: str, key: str) -> None:
        """`key` is an SQL expression with `{row}` before each column name."""
        self._table = table
        (self._primary_key,) = table.primary_key
        self._name = name
        self.key = sql.literal_column(f"({key.format(row='')})", sql.BigInteger)
        self._key_template = key
        sql.event.listen(table, "after_create", lambda _, connection, **__: self.create(connection))

    def create(self, connection: sql.Connection) -> None:
        """Create the index of an empty table. `Table.create` calls this."""
        for statement in self._build_ddl()[connection.dialect.name]:
            connection.exec_driver_sql(statement)

    def _build_ddl(self) -> dict[str, list[str]]:
        name, table, key = self._name, self._table.name, self._key_template
        insert_terms = (
            f"INSERT INTO {name} (rowid, terms) VALUES ({key.format(row='new.')}, new.terms);"
        )
        delete_terms = (
            f"INSERT INTO {name} ({name}, rowid, terms) "
            f"VALUES ('delete', {key.format(row='old.')}, old.terms);"
        )
        postgresql = [
            f"CREATE INDEX IF NOT EXISTS {table}_gin ON {table} USING gin ({_TERM_ARRAY})"
        ]
        if key.format(row="") != self._primary_key.name:
            postgresql.append(f"CREATE INDEX {name} ON {table} ({self.key})")
        return {
            "postgresql": postgresql,
            "sqlite": [
                f"CREATE VIRTUAL TABLE {name} USING fts5(terms, content='', detail=none, "
                "columnsize=0, tokenize=\"ascii tokenchars '_'\")",
                # Merging eight segments at a time, not four, makes writes 20% cheaper.
                f"INSERT INTO {name} ({name}, rank) VALUES ('automerge', 8)",
                f"CREATE TRIGGER {name}_add AFTER INSERT ON {table} BEGIN {insert_terms} END",
                f"CREATE TRIGGER {name}_drop AFTER DELETE ON {table} BEGIN {delete_terms} END",
                f"CREATE TRIGGER {name}_change AFTER UPDATE OF terms ON {table} "
                f"BEGIN {delete_terms} {insert_terms} END",
            ],
        }

    def find_rows(
        self,
        connection: sql.Connection,
        query: SearchQuery,
        *conditions: sql.ColumnElement[bool],
        above: int | None = None,
        below: int | None = None,
        limit: int,
        ascending: bool = False,
    ) -> Sequence[tuple[int, int]]:
        """Return (sort key, primary key) of the first `limit` matches, descending by default.

        `above` and `below` are exclusive bounds of the sort key.
        """
        phrases = (self._table.c.terms.like(f"% {phrase} %") for phrase in query.phrases)
        predicates = [*conditions, *phrases]
        groups = list(dict.fromkeys(query.groups))

        def build_bounds(key: sql.ColumnElement[int]) -> list[sql.ColumnElement[bool]]:
            lower = [] if above is None else [key > above]
            return lower if below is None else [*lower, key < below]

        def sort_and_limit(select: sql.Select[Any, Any], count: int) -> sql.Select[Any, Any]:
            key = select.selected_columns[0]
            return select.order_by(key if ascending else key.desc()).limit(count)

        def fetch_page(select: sql.Select[Any, Any]) -> Sequence[tuple[int, int]]:
            result = connection.execute(sort_and_limit(select, limit))
            return [(key, number) for key, number in result]

        rows = sql.select(self.key.label("key"), self._primary_key.label("row_number"))
        rows = rows.where(*build_bounds(self.key))
        if not groups:
            return fetch_page(rows.where(*predicates))
        if connection.dialect.name == "sqlite":
            index = sql.table(
                self._name, sql.column("rowid", sql.BigInteger), sql.column(self._name)
            )
            disjunctions = (" OR ".join(f'"{term}"' for term in group) for group in groups)
            expression = " AND ".join(f"({terms})" for terms in disjunctions)
            return fetch_page(
                sql.select(index.c.rowid, self._primary_key)
                .join_from(index, self._table, self._primary_key == index.c.rowid % KEY_STEP)
                .where(index.c[self._name].match(expression))
                .where(*build_bounds(index.c.rowid), *predicates)
            )
        # GIN is unordered, and the planner cannot distinguish a rare term from an absent one. So
        # scan the first rows in key order, which suffices for common terms, before sorting all
        # matches.
        terms = sql.literal_column(_TERM_ARRAY, ARRAY(sql.Text))
        predicates += (terms.overlap(list(group)) for group in groups)
        evaluated_rows = rows.add_columns(sql.and_(*predicates).label("matches"))
        for scan_row_count in _SCAN_ROW_COUNTS:
            scanned_rows = sort_and_limit(evaluated_rows, scan_row_count).cte()
            page = fetch_page(
                sql.select(scanned_rows.c.key, scanned_rows.c.row_number).where(
                    scanned_rows.c.matches
                )
            )
            if len(page) == limit:
                return page
            if len(page) * 8 < limit:  # At this match rate, a longer scan cannot fill the page.
                break
        matches = rows.where(*predicates).cte().prefix_with("MATERIALIZED")
        return fetch_page(sql.select(matches.c.key, matches.c.row_number))


def insert_many(
    connection: sql.Connection,
    table: sql.Table,
    column_names: Sequence[str],
    rows: list[tuple[Any, ...]],
) -> Sequence[int]:
    """Insert `rows` into a table that has a TermIndex, and return their primary keys in order."""
    if connection.dialect.name != "sqlite":
        insert = table.insert().returning(*table.primary_key, sort_by_parameter_order=True)
        values = [dict(zip(column_names, row, strict=True)) for row in rows]
        return connection.scalars(insert, values).all()
    # FTS5 writes a segment for each statement, so one statement for all the rows halves the cost.
    columns, batch = ", ".join(column_names), f"{table.name}_batch"
    execute = connection.exec_driver_sql
    execute(f"CREATE TEMP TABLE IF NOT EXISTS {batch} ({columns})")
    execute(f"INSERT INTO {batch} VALUES ({', '.join('?' * len(column_names))})", rows)
    insert_select = f"INSERT INTO {table.name} ({columns}) SELECT * FROM {batch} ORDER BY rowid"
    last_key = execute(insert_select).lastrowid
    execute(f"DELETE FROM {batch}")
    return range(last_key - len(rows) + 1, last_key + 1)
