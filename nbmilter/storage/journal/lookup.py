"""Look-up of one journal entry and its copy, for `explain`, `train` and the console."""

import re
from typing import NamedTuple

import msgspec

from nbmilter.config.web import JournalSettings
from nbmilter.enums import SCORED_ACTIONS, Action
from nbmilter.errors import InvalidInputError, NotFoundError
from nbmilter.mail.envelope import Envelope
from nbmilter.storage import Store
from nbmilter.storage.journal.entries import JournalFilter
from nbmilter.storage.journal.records import JournalEntry
from nbmilter.storage.schema import held_messages
from nbmilter.util.text import format_duration

_ENTRY_ID = re.compile(r"[0-9]{1,18}")
_QUEUE_OR_MESSAGE_ID = re.compile(r"[0-9A-Za-z]{6,40}|<[^\s<>]{1,900}>")
_MAX_CANDIDATES = 200


class JournalMessage(NamedTuple):
    """A journal entry. `content` and `envelope` are None unless a copy is kept."""

    id: int
    entry: JournalEntry
    content: bytes | None
    envelope: Envelope | None
    is_quarantined: bool

    def describe_missing_copy(self, settings: JournalSettings) -> str:
        """Say why there is no copy, and how to train without one. Backticks delimit commands."""
        entry = self.entry
        if self.is_quarantined:
            return (
                f"The message is in the quarantine. `nbmilter quarantine release "
                f"{entry.quarantine_id}` trains it as ham, and Confirm spam in the console as spam"
            )
        if entry.action not in (Action.DELIVER, Action.FLAG):
            policy = f"copies are of delivered mail only, and this entry is {entry.action}"
        elif settings.copies == "none":
            policy = "`journal.copies` is none"
        else:
            scope = "" if settings.copies == "all" else " that scores from 3.0 to 8.0"
            policy = (
                f"incoming mail{scope} is kept for {format_duration(settings.copy_max_age)}, "
                "within `journal.copy_max_size`, if `journal.copies` allowed it on arrival"
            )
            if scope:
                policy += ". `journal.copies: all` keeps it at any score"
        return (
            f"No copy is kept: {policy}. To train on this message, save it from a recipient's "
            "mailbox, and run `nbmilter train --spam FILE` or `nbmilter train --ham FILE`"
        )


def build_missing_entry_error(entry_id: object) -> NotFoundError:
    return NotFoundError(
        f"the journal has no entry {entry_id}. It may have expired. `nbmilter trace` shows the IDs"
    )


def load_journal_message(store: Store, entry_id: int) -> JournalMessage:
    """Raises NotFoundError if the journal has no entry with `entry_id`."""
    if (entry := store.journal.get_entry(entry_id)) is None:
        raise build_missing_entry_error(entry_id)
    if copy := store.journal.copies.read_copy(entry_id):
        envelope = msgspec.json.decode(copy.envelope, type=Envelope)
        return JournalMessage(entry_id, entry, copy.content, envelope, False)
    query = held_messages.select().where(held_messages.c.id == entry.quarantine_id)
    is_quarantined = bool(entry.quarantine_id and store.quarantine.select_messages(query))
    return JournalMessage(entry_id, entry, None, None, is_quarantined)


def has_id_syntax(text: str) -> bool:
    return bool(_ENTRY_ID.fullmatch(text) or _QUEUE_OR_MESSAGE_ID.fullmatch(text))


def resolve_entry_id(store: Store, text: str) -> int | None:
    """Return the entry that a journal ID, queue ID or Message-ID names, or None if there is none.

    Of one message's entries it prefers one with a copy. Raises InvalidInputError if `text` names
    several messages.
    """
    if _ENTRY_ID.fullmatch(text) and store.journal.get_entry(int(text)):
        return int(text)
    if not _QUEUE_OR_MESSAGE_ID.fullmatch(text) or not any(map(str.isalnum, text)):
        return None
    candidates = store.journal.find_entries(JournalFilter(text), limit=_MAX_CANDIDATES)
    matches = {
        entry_id: entry
        for entry_id, entry in candidates.items()
        if text in (entry.queue_id, entry.message_id) and entry.action in SCORED_ACTIONS
    }
    if len({(entry.message_id, entry.sender, entry.subject) for entry in matches.values()}) > 1:
        raise InvalidInputError(
            f"{text} matches several messages. Use one of the journal IDs "
            f"{', '.join(map(str, list(matches)[:10]))}, which `nbmilter trace` describes"
        )
    return max(store.journal.copies.select_ids_with_copy(list(matches)) or matches, default=None)
