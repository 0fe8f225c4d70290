"""The stored state that a scan reads. It is held in memory, so that a scan makes no database call.

To add a part, add a field to `Snapshot` whose default is an empty `SnapshotPart`. The part's module
must import the storage layer lazily, because `score` imports this module.
"""

from typing import Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from nbmilter.config.aliases import EMPTY_ALIAS_RESOLVER, AliasResolver
from nbmilter.config.root import Settings
from nbmilter.filtering.correspondents import Correspondents
from nbmilter.filtering.forwarded_digests import DigestKey
from nbmilter.filtering.personal_verdicts import PersonalVerdicts
from nbmilter.filtering.results_key import ResultsKey
from nbmilter.filtering.stored_lists import StoredLists
lazy from nbmilter.storage import Store


class SnapshotPart(Protocol):
    def refresh(self, store: Store, settings: Settings) -> Self:
        """Return a part that includes the changes since this one was loaded, or `self` if none.

        Runs in a thread, twice a second, and may block or raise. It should read only what changed.
        Scans read `self` concurrently, and the empty default is shared, so it must not be modified.
        """


class Snapshot(Struct, frozen=True):
    """Each field is a `SnapshotPart`."""

    aliases: AliasResolver = EMPTY_ALIAS_RESOLVER
    lists: StoredLists = StoredLists()
    personal_verdicts: PersonalVerdicts = PersonalVerdicts()
    correspondents: Correspondents = Correspondents()
    results_key: ResultsKey = ResultsKey()
    digest_key: DigestKey = DigestKey()

    def refresh_part(self, name: str, store: Store, settings: Settings) -> Snapshot:
        """Return a snapshot in which the field `name` is up to date."""
        part: SnapshotPart = getattr(self, name)
        return replace(self, **{name: part.refresh(store, settings)})


EMPTY_SNAPSHOT = Snapshot()


def load_snapshot(store: Store, settings: Settings, base: Snapshot = EMPTY_SNAPSHOT) -> Snapshot:
    """Return `base` with every part up to date. Blocks, and may raise StoreError."""
    for name in Snapshot.__struct_fields__:
        base = base.refresh_part(name, store, settings)
    return base
