"""The persistent store. Every call blocks, and may raise StoreError or OSError.

The imports are lazy, so that reading `model_file` does not load SQLAlchemy.
"""

import logging

lazy import sqlalchemy as sql

lazy from nbmilter.config.root import Settings
lazy from nbmilter.storage.api_keys import ApiKeyRepository
lazy from nbmilter.storage.bypass_tokens import BypassTokens
lazy from nbmilter.storage.correspondents import CorrespondentRepository
lazy from nbmilter.storage.database import Database
lazy from nbmilter.storage.integrity import (
    LostStoreError,
    check_format_version,
    has_trained_model,
    verify_on_checkout,
)
lazy from nbmilter.storage.journal.entries import Journal
lazy from nbmilter.storage.key_values import KeyValueStore, write_value
lazy from nbmilter.storage.migrations import FORMAT_VERSION, FORMAT_VERSION_KEY
lazy from nbmilter.storage.migrations.runner import upgrade_database
lazy from nbmilter.storage.preferences import PreferenceRepository
lazy from nbmilter.storage.quarantine.digests import DigestRepository
lazy from nbmilter.storage.quarantine.messages import QuarantineRepository
lazy from nbmilter.storage.quarantine.review import QuarantineReview
lazy from nbmilter.storage.quarantine.summaries import SummaryRepository
lazy from nbmilter.storage.quarantine.trash import QuarantineTrash
lazy from nbmilter.storage.retention_clock import RetentionClock
lazy from nbmilter.storage.schema import key_values as key_values_table
lazy from nbmilter.storage.schema import metadata
lazy from nbmilter.storage.training.checkpoints import WatchCheckpoints
lazy from nbmilter.storage.training.models import ModelRepository
lazy from nbmilter.storage.training.personal_verdicts import PersonalVerdictRepository
lazy from nbmilter.storage.training.samples import SampleRepository
lazy from nbmilter.storage.training.validation import ValidationRepository
lazy from nbmilter.util.files import create_private_directory

log = logging.getLogger(__name__)


class Store:
    """Connects on first use. Safe to share between threads, but not across a fork."""

    def __init__(self, settings: Settings) -> None:
        self.database = Database(settings.store, settings.state_dir)
        self.key_values = KeyValueStore(self.database)
        self.api_keys = ApiKeyRepository(self.database)
        self.correspondents = CorrespondentRepository(self.database)
        self.journal = Journal(self.database)
        self.samples = SampleRepository(self.database, settings.trusted_verifier)
        self.preferences = PreferenceRepository(self.database)
        self.personal_verdicts = PersonalVerdictRepository(self.database)
        self.models = ModelRepository(self.database)
        self.bypass_tokens = BypassTokens(self.database)
        self.quarantine = QuarantineRepository(self.database)
        self.retention_clock = RetentionClock(self.database, self.key_values)
        self.validation = ValidationRepository(self.database)
        self.watch_checkpoints = WatchCheckpoints(self.database)
        self.review = QuarantineReview(self.database, self.quarantine, self.journal)
        self.trash = QuarantineTrash(self.database, self.quarantine)
        self.digests = DigestRepository(self.database, self.quarantine)
        self.summaries = SummaryRepository(self.database, self.quarantine)

    def close(self) -> None:
        self.database.close()


def open_store(settings: Settings, *, is_import: bool = False) -> Store:
    """Create the state directory and the tables, or migrate older tables, and check the version.

    Raises LostStoreError if there is a trained model but no tables, unless `is_import` says that
    the caller will load a copy of a store.
    """
    create_private_directory(settings.state_dir)
    store = Store(settings)
    try:
        if _read_format_version(store) is None:
            if not is_import and has_trained_model(settings.model_path):
                raise LostStoreError(settings.model_path)
            _create_tables(store)
        _migrate_if_outdated(store)
        check_format_version(_read_format_version(store), FORMAT_VERSION)
        # Before the caller stores anything with a timestamp from a clock that may be wrong.
        store.retention_clock.load_intervals()
    except BaseException:
        store.close()
        raise
    return store


def connect_store(settings: Settings) -> Store:
    """Return a store for a daemon process. It connects lazily, and verifies each transaction."""
    store = Store(settings)
    # If the database was down when the daemon started, it may still need a migration.
    verify_on_checkout(store.database, FORMAT_VERSION, lambda: open_store(settings).close())
    return store


def _create_tables(store: Store) -> None:
    with store.database.acquire_lock("schema"):
        if _read_format_version(store) is not None:
            return  # Another process created them.
        if not store.database.is_shared:
            with store.database.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        with store.database.begin_transaction() as connection:
            # Format 1 recorded its version in a second transaction, which a crash could omit.
            is_empty = not sql.inspect(connection).has_table(key_values_table.name)
            if is_empty:
                metadata.create_all(connection)
            write_value(connection, FORMAT_VERSION_KEY, FORMAT_VERSION if is_empty else 1)


def _migrate_if_outdated(store: Store) -> None:
    stored_version = _read_format_version(store)
    if stored_version in range(1, FORMAT_VERSION):
        log.info("migrating the store from format %s to %s", stored_version, FORMAT_VERSION)
        with store.database.acquire_lock("schema"):
            upgrade_database(store.database.engine, FORMAT_VERSION)


def _read_format_version(store: Store) -> int | None:
    with store.database.connect() as connection:
        has_tables = sql.inspect(connection).has_table(key_values_table.name)
    return store.key_values.get(FORMAT_VERSION_KEY) if has_tables else None
