"""Digest state for each recipient, and the lease that prevents duplicate digests."""

import time
from collections.abc import Collection
from typing import NamedTuple

import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.quarantine.messages import (
    LEASE_SECONDS,
    QuarantinedMessage,
    QuarantineRepository,
)
from nbmilter.storage.schema import digests, held_messages, held_recipients

FIRST_RETRY_SECONDS = 300
_MAX_CLOCK_SKEW_SECONDS = 86400


class RateLimit(NamedTuple):
    """Admits `burst` events at once, and then one every `interval_seconds`."""

    name: str
    interval_seconds: int
    burst: int


class DigestRepository:
    """A digest is identified by its `scheduled_time`, and lists mail quarantined until then."""

    def __init__(self, database: Database, quarantine: QuarantineRepository) -> None:
        self._database = database
        self._quarantine = quarantine

    def list_due_recipients(self, scheduled_time: float, domains: Collection[str]) -> list[str]:
        """Return the recipients in `domains` with unnotified mail whose digest is due."""
        address = held_recipients.c.address
        is_not_due = sql.exists().where(digests.c.address == address, ~_is_due(scheduled_time))
        query = (
            sql.select(address)
            .distinct()
            .join(held_messages)
            .where(*build_unnotified_conditions(scheduled_time), ~is_not_due)
            .where(sql.or_(*(address.endswith(f"@{name}", autoescape=True) for name in domains)))
        )
        with self._database.connect() as connection:
            return sorted(connection.scalars(query))

    def get_last_digest_time(self, address: str) -> float:
        """Return the scheduled time of the last digest if it was sent, or else 0."""
        query = sql.select(digests.c.edition).filter_by(
            address=address, retry_at=None, claimed_at=None
        )
        with self._database.connect() as connection:
            return connection.scalar(query) or 0.0

    def list_failed_mailboxes(self) -> list[str]:
        query = sql.select(digests.c.address).where(digests.c.retry_at.is_not(None))
        with self._database.connect() as connection:
            return list(connection.scalars(query))

    def has_history(self, addresses: Collection[str]) -> bool:
        """Return whether any of `addresses` has quarantined mail, or has had a digest."""
        has_mail = sql.exists().where(held_recipients.c.address.in_(addresses))
        had_digest = sql.exists().where(digests.c.address.in_(addresses))
        with self._database.connect() as connection:
            return bool(connection.scalar(sql.select(has_mail | had_digest)))

    def consume_rate_limit(self, limit: RateLimit, subject: str = "") -> bool:
        """Count one event of `subject` on any host, and return whether `limit` admits it."""
        # The tab keeps the key distinct from mailboxes. `edition` is when the burst is replenished.
        prefix, now, reset_at = f"{limit.name}\t", time.time(), digests.c.edition
        insert = self._database.upsert(digests).values(
            address=prefix + subject, edition=now + limit.interval_seconds
        )
        upsert = insert.on_conflict_do_update(
            index_elements=["address"],
            set_={"edition": reset_at + limit.interval_seconds},
            where=reset_at <= now + (limit.burst - 1) * limit.interval_seconds,
        )
        is_expired = (reset_at <= now) | is_future(reset_at, now)
        with self._database.begin_transaction() as connection:
            connection.execute(
                digests.delete().where(digests.c.address.startswith(prefix), is_expired)
            )
            return connection.execute(upsert.returning(digests.c.address)).first() is not None

    def acquire_lease(self, address: str, scheduled_time: float) -> bool:
        """Return whether this process acquired the lease, and so must send the digest.

        After a crash the messages stay unnotified, so the next scheduled digest lists them.
        """
        lease = {"edition": scheduled_time, "claimed_at": time.time(), "retry_at": None}
        insert = self._database.upsert(digests).values(address=address, **lease)
        insert = insert.on_conflict_do_update(
            index_elements=["address"], set_=lease, where=_is_due(scheduled_time)
        )
        with self._database.begin_transaction() as connection:
            return connection.execute(insert.returning(digests.c.address)).first() is not None

    def list_unnotified_messages(
        self, address: str, scheduled_time: float, *, limit: int, aliases: Collection[str] = ()
    ) -> tuple[list[QuarantinedMessage], int]:
        """Return up to `limit` messages, likely false positives first, and the count of all."""
        unnotified_ids = (
            sql.select(held_recipients.c.held_id)
            .join(held_messages)
            .where(held_recipients.c.address.in_([address, *aliases]))
            .where(*build_unnotified_conditions(scheduled_time))
        )
        is_unnotified = held_messages.c.id.in_(unnotified_ids.correlate(None))
        with self._database.connect() as connection:
            total_count = connection.scalar(sql.select(sql.func.count()).where(is_unnotified))
        messages = self._quarantine.select_messages(
            held_messages.select()
            .where(is_unnotified)
            .order_by(held_messages.c.score, held_messages.c.number.desc())
            .limit(limit)
        )
        return messages, total_count or 0

    def mark_sent(
        self, address: str, quarantine_ids: Collection[str], aliases: Collection[str] = ()
    ) -> None:
        columns = held_recipients.c
        update_recipients = held_recipients.update().where(
            columns.address.in_([address, *aliases]),
            columns.held_id.in_(quarantine_ids),
            columns.seen_at.is_(None),
        )
        with self._database.begin_transaction() as connection:
            connection.execute(update_recipients.values(seen_at=time.time()))
            connection.execute(_build_update(address).values(claimed_at=None))

    def mark_failed(self, address: str, scheduled_time: float) -> None:
        """Release the lease, and schedule a retry with a delay that grows with each failure."""
        now = time.time()
        retry_at = now + max(FIRST_RETRY_SECONDS, (now - scheduled_time) / 4)
        with self._database.begin_transaction() as connection:
            connection.execute(_build_update(address).values(claimed_at=None, retry_at=retry_at))


def _build_update(address: str) -> sql.Update:
    return digests.update().where(digests.c.address == address)


def build_unnotified_conditions(scheduled_time: float) -> tuple[sql.ColumnElement[bool], ...]:
    quarantined_at = held_messages.c.held_at
    return held_recipients.c.seen_at.is_(None), (quarantined_at <= scheduled_time) | is_future(
        quarantined_at, scheduled_time
    )


def is_future(timestamp: sql.Column[float], scheduled_time: float) -> sql.ColumnElement[bool]:
    """Match a `timestamp` that was written before the system clock was set back."""
    return timestamp > max(scheduled_time, time.time()) + _MAX_CLOCK_SKEW_SECONDS


def _is_due(scheduled_time: float) -> sql.ColumnElement[bool]:
    columns, now = digests.c, time.time()
    is_available = columns.claimed_at.is_(None) | (columns.claimed_at < now - LEASE_SECONDS)
    may_retry = columns.retry_at.is_not(None) & (columns.retry_at <= now)
    is_scheduled = (columns.edition < scheduled_time) | may_retry
    return (is_available & is_scheduled) | is_future(columns.edition, scheduled_time)
