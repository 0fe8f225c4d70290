"""The resources of a worker, from which each message's `FilterJob` is created."""

from concurrent.futures import ThreadPoolExecutor

from nbmilter.checks.factory import CheckerFactory
from nbmilter.config.reloadable import ReloadableSettings
from nbmilter.filtering.attachment_reader import AttachmentReader
from nbmilter.filtering.correspondent_recorder import CorrespondentRecorder
from nbmilter.filtering.directions import DirectionResolver
from nbmilter.filtering.filter_job import FilterJob, ListenerProfile
from nbmilter.filtering.journal_writer import JournalWriter
from nbmilter.filtering.quarantine_writer import QuarantineWriter
from nbmilter.filtering.scanner import Scanner
from nbmilter.filtering.snapshot_refresher import SnapshotRefresher
from nbmilter.mail.envelope import Envelope
from nbmilter.storage import Store
from nbmilter.storage.model_file import get_reloadable_model


class Pipeline:
    """The resources that all messages of a worker share."""

    def __init__(
        self, settings: ReloadableSettings, store: Store, checkers: CheckerFactory | None = None
    ) -> None:
        """Without `checkers`, no sender is checked and no DNS query is made."""
        self.checkers = checkers
        self.settings = settings
        self.store = store
        self.journal_writer = JournalWriter(store)
        self.quarantine_writer = QuarantineWriter(store)
        self.attachment_reader = AttachmentReader()
        self.direction_resolver = DirectionResolver()
        self.correspondent_recorder = CorrespondentRecorder(store, self.direction_resolver)
        self.snapshot_refresher = SnapshotRefresher(settings, store)
        # One thread, so that only one large message is in memory at a time.
        self.large_message_executor = ThreadPoolExecutor(1, "large-mail")
        self._model = get_reloadable_model(settings.current.model_path)
        self._model.get_model()  # Loads it before the first message.

    def create_job(self, envelope: Envelope, listener: ListenerProfile) -> FilterJob:
        """Start a message at MAIL FROM. A later reload or refit does not affect it."""
        snapshot = self.snapshot_refresher.current
        scanner = Scanner(self.settings.current, self._model.get_model(), snapshot)
        return FilterJob(self, scanner, envelope, listener)
