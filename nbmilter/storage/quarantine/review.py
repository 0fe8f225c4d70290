"""Search, spam confirmation and expiry of quarantined messages."""

import time
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

import sqlalchemy as sql

from nbmilter.config.web import QuarantineSettings
from nbmilter.enums import Action
from nbmilter.storage.database import Database
from nbmilter.storage.journal.entries import Journal, JournalEntry
from nbmilter.storage.quarantine.messages import (
    CONFIRMED_TERM,
    UNCONFIRMED_TERM,
    QuarantinedMessage,
    QuarantineRepository,
    is_not_leased,
    lock_unleased_recipients,
    update_state_term,
)
from nbmilter.storage.schema import (
    held_messages,
    held_recipients,
    quarantine_index_by_arrival,
    quarantine_index_by_score,
)
from nbmilter.storage.search.terms import SearchQuery, build_tagged_term
from nbmilter.util.text import format_duration, sanitize_text

SortOrder = Literal["lowest", "highest", "newest"]


class MessagePage(NamedTuple):
    messages: list[QuarantinedMessage]
    next_cursor: int | None  # The `after` argument for the next page.


class RecipientState(NamedTuple):
    """The state of a quarantined message for one recipient."""

    is_confirmed: bool
    expires_at: float | None


def build_journal_entry(
    message: QuarantinedMessage, action: str, reason: str, addresses: Collection[str]
) -> JournalEntry:
    """Return the journal entry that records `action` on `message` for `addresses`."""
    return JournalEntry(
        time=time.time(),
        action=str(action),
        reason=sanitize_text(reason),
        score=message.score,
        queue_id=sanitize_text(message.envelope.queue_id),
        message_id=message.message_id,
        client=sanitize_text(message.envelope.client.address),
        sender=message.sender,
        recipients=", ".join(addresses),
        subject=message.subject,
        quarantine_id=message.id,
    )


class QuarantineReview:
    def __init__(
        self, database: Database, quarantine: QuarantineRepository, journal: Journal
    ) -> None:
        self._database = database
        self._quarantine = quarantine
        self._journal = journal

    def search_messages(
        self, text: str, *, confirmed: bool, order: SortOrder, after: int | None = None, size: int
    ) -> MessagePage:
        search = SearchQuery.parse(text)
        search.require_any(CONFIRMED_TERM if confirmed else UNCONFIRMED_TERM)
        return self._find_page(search, [], order, after, size)

    def search_for_recipient(
        self,
        address: str,
        *,
        confirmed: bool = False,
        after: int | None = None,
        size: int,
        aliases: Collection[str] = (),
    ) -> MessagePage:
        """Return the unconfirmed or confirmed messages for `address` or `aliases`, newest first."""
        columns, addresses = held_recipients.c, sorted({address, *aliases})
        has_recipient = sql.exists().where(
            columns.held_id == held_messages.c.id,
            columns.address.in_(addresses),
            columns.is_confirmed == confirmed,
        )
        search = SearchQuery([tuple(build_tagged_term("to", name) for name in addresses)])
        if not confirmed:  # A message has CONFIRMED_TERM only once all recipients confirmed it.
            search.require_any(UNCONFIRMED_TERM)
        return self._find_page(search, [has_recipient], "newest", after, size)

    def count_for_recipients(self, addresses: Collection[str]) -> Counter[bool]:
        """Return the counts of the messages for `addresses`, by whether they are confirmed."""
        columns = held_recipients.c
        query = sql.select(columns.is_confirmed, sql.func.count(columns.held_id.distinct()))
        query = query.where(columns.address.in_(addresses)).group_by(columns.is_confirmed)
        with self._database.connect() as connection:
            return Counter({row[0]: row[1] for row in connection.execute(query)})

    def list_addresses(self) -> list[str]:
        with self._database.connect() as connection:
            return list(connection.scalars(sql.select(held_recipients.c.address).distinct()))

    def _find_page(
        self,
        search: SearchQuery,
        conditions: list[sql.ColumnElement[bool]],
        order: SortOrder,
        after: int | None,
        size: int,
    ) -> MessagePage:
        index, ascending = (
            quarantine_index_by_arrival if order == "newest" else quarantine_index_by_score,
            order == "highest",
        )
        with self._database.connect() as connection:
            matches = index.find_rows(
                connection,
                search,
                *conditions,
                above=after if ascending else None,
                below=None if ascending else after,
                limit=size + 1,
                ascending=ascending,
            )
        selection = held_messages.c.number.in_([number for _, number in matches[:size]])
        query = held_messages.select().where(selection)
        query = query.order_by(index.key if ascending else index.key.desc())
        return MessagePage(
            self._quarantine.select_messages(query),
            matches[size - 1][0] if matches[size:] else None,
        )

    def get_recipient_states(
        self, message: QuarantinedMessage, settings: QuarantineSettings
    ) -> dict[str, RecipientState]:
        def get_expiry_time(notified_at: float | None) -> float | None:
            will_expire = notified_at is not None or settings.max_age
            return (
                settings.compute_expiry_time(message.quarantined_at, notified_at or 0)
                if will_expire
                else None
            )

        query = held_recipients.select().where(held_recipients.c.held_id == message.id)
        with self._database.connect() as connection:
            rows = connection.execute(query.order_by(held_recipients.c.address))
            return {
                row.address: RecipientState(row.is_confirmed, get_expiry_time(row.seen_at))
                for row in rows
            }

    def confirm_spam(
        self, message: QuarantinedMessage, addresses: Collection[str], *, by: str
    ) -> None:
        """Mark `message` as spam for `addresses`, which restarts their retention period."""
        columns, is_target_message = held_recipients.c, held_messages.c.id == message.id
        unconfirmed = (columns.held_id == message.id) & ~columns.is_confirmed
        update = held_recipients.update().where(unconfirmed, columns.address.in_(addresses))
        update = update.values(is_confirmed=True, seen_at=time.time()).returning(columns.address)
        with self._database.begin_transaction() as connection:
            # Lock the message before its recipients, as a release does, to avoid a deadlock.
            connection.execute(
                sql.select(held_messages.c.id).where(is_target_message).with_for_update()
            )
            if confirmed_addresses := sorted(connection.scalars(update)):
                update_state_term(connection, message.id)
                entry = build_journal_entry(
                    message, Action.CONFIRM, f"by {by}", confirmed_addresses
                )
                self._journal.append_in_transaction(connection, [entry])

    def undo_confirmation(
        self,
        message: QuarantinedMessage,
        addresses: Collection[str],
        *,
        since: float,
        is_notified: bool,
        by: str,
    ) -> None:
        """Undo the confirmations from `since` on. Unless `is_notified`, a digest lists it again."""
        columns = held_recipients.c
        update = held_recipients.update().filter_by(held_id=message.id, is_confirmed=True)
        update = update.where(columns.address.in_(addresses), columns.seen_at >= since)
        update = update.values(is_confirmed=False, seen_at=columns.seen_at if is_notified else None)
        with self._database.begin_transaction() as connection:
            lock_unleased_recipients(connection, message.id, addresses)
            if restored := sorted(connection.scalars(update.returning(columns.address))):
                update_state_term(connection, message.id)
                reason = f"by {by}, no longer confirmed as spam"
                entry = build_journal_entry(message, Action.RESTORE, reason, restored)
                self._journal.append_in_transaction(connection, [entry])

    def expire_messages(self, settings: QuarantineSettings, now: float, *, limit: int) -> int:
        """Remove the expired recipients of up to `limit` messages, and return their count."""
        columns = held_recipients.c
        expired_query = sql.select(columns.held_id, columns.address).where(is_not_leased(now))
        if settings.max_age:
            reason = f"held for {format_duration(settings.max_age)}"
            expired_query = expired_query.join(held_messages).where(
                held_messages.c.held_at < now - settings.max_age
            )
        else:
            reason = f"{format_duration(settings.keep_after_seen)} after it was listed or confirmed"
            expired_query = expired_query.where(columns.seen_at < now - settings.keep_after_seen)
        with self._database.connect() as connection:
            ids = {
                quarantine_id for quarantine_id, _ in connection.execute(expired_query.limit(limit))
            }
        if not ids:
            return 0
        selection = held_messages.select().where(held_messages.c.id.in_(ids))
        messages = self._quarantine.select_messages(selection)
        addresses: dict[str, list[str]] = defaultdict(list)
        with self._database.begin_transaction() as connection:
            # Query again under lock: a release or another host may have changed the rows.
            connection.execute(selection.order_by(held_messages.c.id).with_for_update())
            locked_query = expired_query.where(columns.held_id.in_(ids)).with_for_update(
                of=held_recipients
            )
            for quarantine_id, address in connection.execute(locked_query):
                addresses[quarantine_id].append(address)
            messages = [message for message in messages if message.id in addresses]
            deleted_ids = self._remove_expired(connection, messages, addresses, reason)
        for quarantine_id in deleted_ids:
            self._quarantine.content.remove_file(quarantine_id)
        return sum(map(len, addresses.values()))

    def _remove_expired(
        self,
        connection: sql.Connection,
        messages: Sequence[QuarantinedMessage],
        addresses: dict[str, list[str]],
        reason: str,
    ) -> list[str]:
        remove_rows = self._quarantine.remove_rows
        deleted_ids = [
            message.id
            for message in messages
            if remove_rows(connection, message.id, addresses[message.id])
        ]
        entries = [
            build_journal_entry(message, Action.EXPIRE, reason, addresses[message.id])
            for message in messages
        ]
        self._journal.append_in_transaction(connection, entries)
        return deleted_ids
