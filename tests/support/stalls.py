"""Context managers that stall a test's own database: it neither responds nor fails."""

import os
import signal
import sqlite3
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psycopg


@contextmanager
def suspend_postgresql(server):
    """Send SIGSTOP to the postmaster and its children."""
    postmaster = int((server.directory / "data/postmaster.pid").read_text().split()[0])
    os.kill(postmaster, signal.SIGSTOP)
    children = Path(f"/proc/{postmaster}/task/{postmaster}/children").read_text().split()

    def signal_children(signal_number):
        for pid in children:
            with suppress(ProcessLookupError):
                os.kill(int(pid), signal_number)

    try:
        signal_children(signal.SIGSTOP)
        yield
    finally:
        signal_children(signal.SIGCONT)
        os.kill(postmaster, signal.SIGCONT)


@contextmanager
def lock_quarantine(settings):
    """Take SQLite's write lock, or on PostgreSQL lock the rows of `held_totals`."""
    if settings.store:
        with psycopg.connect(settings.store) as connection:
            assert connection.execute("SELECT * FROM held_totals FOR UPDATE").fetchall()
            yield
    else:
        with closing(sqlite3.connect(settings.state_dir / "store.sqlite", timeout=30)) as database:
            database.execute("BEGIN IMMEDIATE")
            yield


@contextmanager
def block_commits(url):
    """Block each quarantine write inside its COMMIT, as a lost synchronous standby would.

    Yields a function that returns whether a commit is blocked.
    """
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(
            "CREATE FUNCTION block_commit() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';"
            "CREATE CONSTRAINT TRIGGER block_commit AFTER INSERT ON held_messages "
            "INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION block_commit();"
            "SELECT pg_advisory_lock(1)"
        )
        query = "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted"
        yield lambda: bool(connection.execute(query).fetchall())
