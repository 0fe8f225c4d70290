"""Message traces: a message's journal entries, quarantined copies and label events."""

from dataclasses import dataclass, field

from nbmilter.storage import Store
from nbmilter.storage.journal.entries import JournalEntry, JournalFilter
from nbmilter.storage.quarantine.messages import QuarantinedMessage
from nbmilter.storage.schema import held_messages
from nbmilter.storage.search.terms import (
    SearchQuery,
    build_tagged_term,
    normalize_words,
    sanitize_searchable_text,
)
from nbmilter.storage.training.label_events import LabelEvent

_MAX_ENTRIES_PER_MESSAGE = 200

type _MessageKey = tuple[object, ...]


@dataclass
class MessageTrace:
    entries: list[JournalEntry]  # Oldest first.
    entry_ids: list[int]  # In the order of `entries`.
    ids_with_copy: set[int]
    quarantined_messages: list[QuarantinedMessage] = field(default_factory=list)
    label_events: list[LabelEvent] = field(default_factory=list)  # Oldest first.


def find_message_traces(
    store: Store, journal_filter: JournalFilter, *, limit: int
) -> list[MessageTrace]:
    """Return the traces of the last `limit` messages that match, newest first."""
    matches: dict[_MessageKey, dict[int, JournalEntry]] = {}
    below = None
    while len(matches) < limit:
        page = store.journal.find_entries(journal_filter, limit=limit, below=below)
        for row_id, entry in page.items():
            matches.setdefault(_get_message_key(row_id, entry), {})[row_id] = entry
        if len(page) < limit:
            break
        below = min(page)
    return [_build_trace(store, key, rows) for key, rows in list(matches.items())[:limit]]


def _get_message_key(row_id: int, entry: JournalEntry) -> _MessageKey:
    """Return the key that groups a message's entries. A Message-ID alone may not be unique."""
    if entry.message_id:
        return entry.message_id, entry.sender, entry.subject
    return (entry.quarantine_id or row_id,)


def _remove_spaces(subject: str) -> str:
    """A label event has a space for each invisible character, which a journal entry omits."""
    return sanitize_searchable_text(subject).replace(" ", "")


def _build_trace(store: Store, key: _MessageKey, rows: dict[int, JournalEntry]) -> MessageTrace:
    first_entry = next(iter(rows.values()))
    query = SearchQuery()
    if first_entry.message_id:
        query.require_any(build_tagged_term("id", first_entry.message_id))
    elif first_entry.quarantine_id:
        query.groups += ((word,) for word in normalize_words(first_entry.quarantine_id).split())
    if query.groups:
        candidates = store.journal.search_entries(query, limit=_MAX_ENTRIES_PER_MESSAGE).items()
        rows |= {
            row_id: entry for row_id, entry in candidates if _get_message_key(row_id, entry) == key
        }
    row_ids = sorted(rows, key=lambda row_id: (rows[row_id].time, row_id))
    trace = MessageTrace(
        [rows[row_id] for row_id in row_ids],
        row_ids,
        store.journal.copies.select_ids_with_copy(row_ids),
    )
    # A label event stores only a prefix of the subject, which is empty once it is forgotten.
    trace.label_events = [
        event
        for event in reversed(store.samples.find_events_by_message_id(first_entry.message_id))
        if _remove_spaces(first_entry.subject).startswith(_remove_spaces(event.subject))
    ]
    if quarantine_ids := {entry.quarantine_id for entry in trace.entries} - {""}:
        select = held_messages.select().where(held_messages.c.id.in_(quarantine_ids))
        trace.quarantined_messages = store.quarantine.select_messages(select)
    return trace
