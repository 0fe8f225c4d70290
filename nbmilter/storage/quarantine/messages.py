"""Quarantined messages: their envelope, score and remaining recipients."""

import hashlib
import json
import secrets
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import msgspec
import sqlalchemy as sql
from msgspec.structs import replace

from nbmilter.errors import ConflictError, NotFoundError
from nbmilter.mail.envelope import Envelope
from nbmilter.mail.spool import Content, iter_chunks
from nbmilter.storage.database import Database
from nbmilter.storage.quarantine.content import DatabaseContent, MaildirContent
from nbmilter.storage.quarantine.pending_write import PendingWrite, generate_quarantine_id
from nbmilter.storage.quarantine.usage import (
    add_usage,
    estimate_storage_bytes,
    read_usage,
    recount_usage,
)
from nbmilter.storage.schema import (
    deleted_recipients,
    held_chunks,
    held_messages,
    held_recipients,
)
from nbmilter.storage.search.terms import build_search_terms, sanitize_searchable_text
from nbmilter.util.text import sanitize_text
lazy from nbmilter.mail.parser import ParsedMessage

# Exceeds the maximum duration of a release, so an older lease belongs to a terminated process.
LEASE_SECONDS = 600
MAX_ALIASES_PER_QUERY = 5000  # A catch-all mailbox can have any number.
# The search terms of a message contain exactly one of these.
UNCONFIRMED_TERM, CONFIRMED_TERM = "is_to_review", "is_confirmed"
_DELETED_TERM = "is_deleted"

# False for a message that is deleted for all recipients, but can still be restored.
_HAS_RECIPIENTS = sql.exists().where(held_recipients.c.held_id == held_messages.c.id)
_INSERT_MESSAGE, _INSERT_RECIPIENTS = held_messages.insert(), held_recipients.insert()


class QuarantineFullError(Exception):
    """Storing the message would exceed `quarantine.max_size`."""


class NotQuarantinedError(NotFoundError):
    def __init__(self, quarantine_id: str) -> None:
        super().__init__(f"{quarantine_id} is not in the quarantine. It may be released or deleted")


class ReleaseInProgressError(ConflictError):
    def __init__(self, quarantine_id: str) -> None:
        super().__init__(f"{quarantine_id} is already being released")


class QuarantinedMessage(msgspec.Struct, frozen=True):
    """Text fields are sanitized. `envelope` is exactly as it was received."""

    id: str
    quarantined_at: float
    listener: str  # proxy or milter
    score: float
    reason: str
    sender: str  # The envelope sender.
    author: str  # The From header.
    subject: str
    message_id: str
    size: int
    envelope: Envelope
    recipients: list[str]  # Normalized addresses for which it is still quarantined.


def normalize_recipient(address: str) -> str:
    """Return `address` in lowercase, with unprintable characters escaped.

    Replacing them with spaces would map different mailboxes to the same key.
    """
    if not address.isprintable():
        address = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in address)
    return sanitize_text(address.lower())


def restrict_recipients(message: QuarantinedMessage, addresses: list[str]) -> QuarantinedMessage:
    """Return a copy of `message` that lists only `addresses`, in its envelope too."""
    selected = set(addresses)
    envelope_recipients = [
        recipient
        for recipient in message.envelope.recipients
        if normalize_recipient(recipient.address) in selected
    ]
    envelope = replace(message.envelope, recipients=envelope_recipients)
    return replace(message, envelope=envelope, recipients=addresses)


def is_not_leased(now: float) -> sql.ColumnElement[bool]:
    columns = held_recipients.c
    return columns.claim.is_(None) | (columns.claimed_at < now - LEASE_SECONDS)


def lock_unleased_recipients(
    connection: sql.Connection, quarantine_id: str, addresses: Collection[str]
) -> None:
    """Lock the message, and then the rows of `addresses`.

    Raises NotQuarantinedError if there is no such row, and ReleaseInProgressError if one is leased.
    """
    connection.execute(sql.select(held_messages.c.id).filter_by(id=quarantine_id).with_for_update())
    columns = held_recipients.c
    query = sql.select(is_not_leased(time.time())).where(
        columns.held_id == quarantine_id, columns.address.in_(addresses)
    )
    if not (unleased_flags := list(connection.scalars(query.with_for_update()))):
        raise NotQuarantinedError(quarantine_id)
    if not all(unleased_flags):
        raise ReleaseInProgressError(quarantine_id)


def update_state_term(connection: sql.Connection, quarantine_id: str) -> None:
    """Set the message's state term from its rows in `held_recipients`."""
    query = sql.select(held_recipients.c.is_confirmed).filter_by(held_id=quarantine_id).distinct()
    if confirmed_flags := set(connection.scalars(query)):
        expected_term = CONFIRMED_TERM if all(confirmed_flags) else UNCONFIRMED_TERM
    else:
        expected_term = _DELETED_TERM
    terms: sql.ColumnElement[str] = held_messages.c.terms
    for term in (UNCONFIRMED_TERM, CONFIRMED_TERM, _DELETED_TERM):
        terms = sql.func.replace(terms, f" {term} ", f" {expected_term} ")
    update = held_messages.update().filter_by(id=quarantine_id)
    connection.execute(update.where(held_messages.c.terms != terms).values(terms=terms))


def compute_sha256(content: Content) -> str:
    digest = hashlib.sha256()
    for chunk in iter_chunks(content):
        digest.update(chunk)
    return digest.hexdigest()


def build_quarantine_rows(
    content: Content,
    parsed_message: ParsedMessage,
    envelope: Envelope,
    listener: str,
    score: float,
    reason: str,
    quarantine_id: str = "",
) -> tuple[dict[str, Any], list[dict[str, str]]]:
    """Return the row for `held_messages`, and the rows for `held_recipients`."""
    now = time.time()
    quarantine_id = quarantine_id or generate_quarantine_id()
    author = (
        f"{parsed_message.sender_name[:300]} <{parsed_message.sender_address}>"
        if parsed_message.sender_name
        else None
    )
    row: dict[str, Any] = {
        "id": quarantine_id,
        "held_at": now,
        "door": listener,
        "score": score,
        "reason": sanitize_text(reason),
        "sender": sanitize_text(envelope.sender.address),
        "author": sanitize_text(author or parsed_message.sender_address),
        "subject": sanitize_searchable_text(parsed_message.subject),
        "message_id": sanitize_text(parsed_message.message_id),
        "size": len(content),
        "sha256": compute_sha256(content),
        "envelope": json.dumps(msgspec.to_builtins(envelope)),
    }
    addresses = {normalize_recipient(recipient.address) for recipient in envelope.recipients}
    row["terms"] = f" {UNCONFIRMED_TERM}" + build_search_terms(
        senders={envelope.sender.address[:1000], parsed_message.sender_address[:1000]},
        recipients=addresses,
        subject=row["subject"],
        message_id=sanitize_text(parsed_message.message_id),
        client=envelope.client.address,
        other_text=sanitize_text(f"{quarantine_id} {envelope.queue_id}"),
        sender_name=sanitize_searchable_text(parsed_message.sender_name),
    )
    return row, [{"held_id": quarantine_id, "address": address} for address in addresses]


def _decode_row(row: sql.RowMapping, recipients: list[str]) -> QuarantinedMessage:
    return QuarantinedMessage(
        id=row["id"],
        quarantined_at=row["held_at"],
        listener=row["door"],
        score=row["score"],
        reason=row["reason"],
        sender=row["sender"],
        author=row["author"],
        subject=row["subject"],
        message_id=row["message_id"],
        size=row["size"],
        # msgspec's JSON decoder rejects the surrogates of an 8-bit address.
        envelope=msgspec.convert(json.loads(row["envelope"]), Envelope),
        recipients=recipients,
    )


class QuarantineRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        # While true, each write first calls `get_usage`, which recounts the usage if needed.
        self._may_be_full = True
        self.content = (
            DatabaseContent(database)
            if database.is_shared
            else MaildirContent(database.state_dir / "quarantine")
        )

    def add_message(
        self,
        content: Content,
        parsed_message: ParsedMessage,
        envelope: Envelope,
        *,
        listener: str,
        score: float,
        reason: str,
        max_bytes: int,
        pending: PendingWrite | None = None,
    ) -> str:
        """Durably store the message for the recipients of `envelope`, and return its id.

        Raises QuarantineFullError if usage would exceed `max_bytes`. Another thread can cancel the
        write through `pending`, until its commit begins.
        """
        pending = pending or PendingWrite()
        quarantine_id = pending.quarantine_id
        row, recipients = build_quarantine_rows(
            content, parsed_message, envelope, listener, score, reason, quarantine_id
        )
        storage_bytes = estimate_storage_bytes(len(content), len(row["envelope"]))
        if self._may_be_full and self.get_usage()[1] + storage_bytes > max_bytes:
            raise QuarantineFullError  # Avoids writing a file that would be removed again.
        # Content first: a crash in between leaves an orphaned file, never a row without content.
        self.content.write_file(quarantine_id, content)
        try:
            with self._database.begin_transaction() as connection:
                connection.execute(_INSERT_MESSAGE, row)
                connection.execute(_INSERT_RECIPIENTS, recipients)
                self.content.write_chunks(
                    connection, quarantine_id, content, pending.record_progress
                )
                self._may_be_full = is_full = add_usage(connection, 1, storage_bytes) > max_bytes
                if is_full:
                    raise QuarantineFullError
                # The usage row is locked here, so `roll_back` waits for a write that passed this.
                pending.record_progress()
                pending.may_be_committed = True
        finally:
            if not pending.may_be_committed:
                self.content.remove_file(quarantine_id)
        return quarantine_id

    def wait_until_writable(self) -> None:
        """Acquire the locks that `add_message` needs, and commit no change."""
        with self._database.begin_transaction() as connection:
            for table in (held_messages, held_recipients, held_chunks):
                connection.execute(table.delete().where(sql.false()))
            add_usage(connection, 0, 0)

    def roll_back(self, quarantine_id: str) -> None:
        """Delete whatever a cancelled write stored, even if its commit is still in progress."""
        self.wait_until_writable()
        self.remove_message(quarantine_id)
        self.content.remove_file(quarantine_id)

    def get_usage(self) -> tuple[int, int]:
        """Return the message count, and the bytes that count toward `quarantine.max_size`."""
        with self._database.connect() as connection:
            if usage := read_usage(connection):
                return usage
        with self._database.begin_transaction() as connection:
            return read_usage(connection) or recount_usage(connection)

    def get_message(self, quarantine_id: str) -> QuarantinedMessage:
        query = held_messages.select().where(held_messages.c.id == sanitize_text(quarantine_id))
        if messages := self.select_messages(query.where(_HAS_RECIPIENTS)):
            return messages[0]
        raise NotQuarantinedError(quarantine_id)

    def read_content(self, quarantine_id: str) -> Content:
        """Return the original bytes of the message."""
        content = self.content.read(self.get_message(quarantine_id).id)
        if content is None:
            raise ConflictError(f"the file of {quarantine_id} has been moved out of the quarantine")
        return content

    def find_by_content(self, content: Content) -> list[QuarantinedMessage]:
        """Return the quarantined messages whose bytes equal `content`."""
        query = held_messages.select().where(held_messages.c.sha256 == compute_sha256(content))
        return self.select_messages(query.where(_HAS_RECIPIENTS))

    def iter_messages(self) -> Iterator[QuarantinedMessage]:
        """Yield all messages, oldest first."""
        order = held_messages.c.held_at, held_messages.c.id
        query = first_page = (
            held_messages.select().where(_HAS_RECIPIENTS).order_by(*order).limit(500)
        )
        while page := self.select_messages(query):
            yield from page
            query = first_page.where(sql.tuple_(*order) > (page[-1].quarantined_at, page[-1].id))

    def select_messages(self, query: sql.Select[Any]) -> list[QuarantinedMessage]:
        """Run `query` on `held_messages`, and return the messages in result order."""
        with self._database.connect() as connection:
            rows = connection.execute(query).mappings().all()
            recipients: dict[str, list[str]] = {row["id"]: [] for row in rows}
            for quarantine_id, address in connection.execute(
                sql.select(held_recipients.c.held_id, held_recipients.c.address)
                .where(held_recipients.c.held_id.in_(recipients))
                .order_by(held_recipients.c.held_id, held_recipients.c.address)
            ):
                recipients[quarantine_id].append(address)
        return [_decode_row(row, recipients[row["id"]]) for row in rows]

    def acquire_lease(
        self, quarantine_id: str, addresses: Collection[str]
    ) -> tuple[str, list[str]]:
        """Lease `addresses` for one release. Return the lease id and the addresses acquired."""
        lease_id, now = secrets.token_hex(16), time.time()
        columns = held_recipients.c
        update = (
            held_recipients.update()
            .where(
                columns.held_id == quarantine_id, columns.address.in_(addresses), is_not_leased(now)
            )
            .values(claim=lease_id, claimed_at=now)
        )
        with self._database.begin_transaction() as connection:
            return lease_id, list(connection.scalars(update.returning(columns.address)))

    def find_leased_recipients(self, quarantine_ids: Collection[str]) -> set[tuple[str, str]]:
        """Return the quarantine id and the address of each release that is in progress."""
        columns = held_recipients.c
        query = sql.select(columns.held_id, columns.address).where(
            columns.held_id.in_(quarantine_ids), ~is_not_leased(time.time())
        )
        with self._database.connect() as connection:
            return {(row.held_id, row.address) for row in connection.execute(query)}

    def release_lease(self, quarantine_id: str, lease_id: str) -> None:
        columns = held_recipients.c
        update = held_recipients.update().where(
            columns.held_id == quarantine_id, columns.claim == lease_id
        )
        with self._database.begin_transaction() as connection:
            connection.execute(update.values(claim=None, claimed_at=None))

    def remove_message(self, quarantine_id: str, addresses: Sequence[str] | None = None) -> None:
        """Remove the recipients `addresses`, or all recipients if it is None.

        The message is deleted with its last recipient.
        """
        with self._database.begin_transaction() as connection:
            is_deleted = self.remove_rows(connection, quarantine_id, addresses)
        if is_deleted:
            self.content.remove_file(quarantine_id)

    def delete_unleased(self, quarantine_id: str, addresses: Sequence[str]) -> None:
        """Like `remove_message`, but raises as `lock_unleased_recipients` does."""
        with self._database.begin_transaction() as connection:
            lock_unleased_recipients(connection, quarantine_id, addresses)
            is_deleted = self.remove_rows(connection, quarantine_id, addresses)
        if is_deleted:
            self.content.remove_file(quarantine_id)

    def remove_rows(
        self, connection: sql.Connection, quarantine_id: str, addresses: Sequence[str] | None
    ) -> bool:
        """Return whether the message row was deleted. If so, remove its file after the commit."""
        is_target_message = held_messages.c.id == quarantine_id
        is_target_recipient = held_recipients.c.held_id == quarantine_id
        # Without the row lock, two concurrent releases could each see a remaining recipient.
        sizes_query = sql.select(held_messages.c.size, sql.func.length(held_messages.c.envelope))
        sizes = connection.execute(sizes_query.where(is_target_message).with_for_update()).first()
        if sizes is None:
            return False
        if addresses is not None:
            is_selected = held_recipients.c.address.in_(addresses)
            connection.execute(held_recipients.delete().where(is_target_recipient, is_selected))
            is_restorable = sql.exists().where(deleted_recipients.c.held_id == quarantine_id)
            is_retained = sql.exists().where(is_target_recipient) | is_restorable
            if connection.scalar(sql.select(is_retained)):
                update_state_term(connection, quarantine_id)
                return False
        connection.execute(held_messages.delete().where(is_target_message))
        add_usage(connection, -1, -estimate_storage_bytes(*sizes))
        return True
