"""Pages of quarantined messages, selected by the rows of their recipients."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sql

from nbmilter.storage import Store
from nbmilter.storage.quarantine.messages import QuarantinedMessage, normalize_recipient
from nbmilter.storage.schema import held_messages, held_recipients, quarantine_index_by_arrival
from nbmilter.storage.search.terms import SearchQuery, build_tagged_term


@dataclass(frozen=True, kw_only=True)
class QuarantineFilter:
    """One recipient of a message must satisfy both `recipient` and `is_confirmed`, if set."""

    text: str = ""
    recipient: str = ""
    is_confirmed: bool | None = None
    since: float | None = None


def find_quarantined_messages(
    store: Store,
    message_filter: QuarantineFilter,
    domains: Collection[str],
    *,
    below: int | None,
    limit: int,
) -> dict[int, QuarantinedMessage]:
    """Return messages by sort key, newest first. Empty `domains` matches any recipient."""
    query, columns = SearchQuery.parse(message_filter.text), held_recipients.c
    has_recipient = sql.exists().where(columns.held_id == held_messages.c.id)
    if domains:
        query.require_any(*(build_tagged_term("to", domain) for domain in domains))
        suffixes = (columns.address.endswith(f"@{name}", autoescape=True) for name in domains)
        has_recipient = has_recipient.where(sql.or_(*suffixes))
    if address := normalize_recipient(message_filter.recipient):
        query.require_any(build_tagged_term("to", address))
        has_recipient = has_recipient.where(columns.address == address)
    if message_filter.is_confirmed is not None:
        has_recipient = has_recipient.where(columns.is_confirmed == message_filter.is_confirmed)
    conditions: list[sql.ColumnElement[bool]] = [has_recipient]
    if message_filter.since is not None:
        conditions.append(held_messages.c.held_at >= message_filter.since)
    with store.database.connect() as connection:
        matches = quarantine_index_by_arrival.find_rows(
            connection, query, *conditions, below=below, limit=limit
        )
        is_match = held_messages.c.number.in_([number for _, number in matches])
        rows = connection.execute(
            sql.select(held_messages.c.id, held_messages.c.number).where(is_match)
        )
        numbers_by_id = {row.id: row.number for row in rows}
    selection = held_messages.select().where(held_messages.c.id.in_(numbers_by_id))
    messages = store.quarantine.select_messages(selection.order_by(held_messages.c.number.desc()))
    return {numbers_by_id[message.id]: message for message in messages}
