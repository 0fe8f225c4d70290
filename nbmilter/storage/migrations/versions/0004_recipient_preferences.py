"""Add personal verdicts, stored allow and deny entries, and recipient preferences."""

import sqlalchemy as sql
from alembic import op


def upgrade() -> None:
    op.add_column("teachings", sql.Column("mailbox", sql.Text, nullable=False, server_default=""))
    op.create_table(
        "personal_verdicts",
        sql.Column("event_id", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("mailbox", sql.Text, nullable=False, index=True),
        sql.Column("is_spam", sql.Boolean, nullable=False),
        sql.Column("sender", sql.Text, nullable=False),
        sql.Column("authentication", sql.Integer, nullable=False),
        sql.Column("is_subscription", sql.Boolean, nullable=False),
        sql.Column("link_domains_hash", sql.BigInteger, nullable=False),
        sql.Column("sketch", sql.LargeBinary, nullable=False),
        sql.Column("is_active", sql.Boolean, nullable=False),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "list_entries",
        sql.Column("scope", sql.Text, primary_key=True),
        sql.Column("pattern", sql.Text, primary_key=True),
        sql.Column("list_name", sql.Text, nullable=False),
        sql.Column("is_unauthenticated", sql.Boolean, nullable=False),
        sql.Column("created_by", sql.Text, nullable=False),
        sql.Column("created_at", sql.Double, nullable=False),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
    )
    op.create_table(
        "recipient_preferences",
        sql.Column("mailbox", sql.Text, primary_key=True),
        sql.Column("is_tag_only", sql.Boolean, nullable=False),
        sql.Column("digest_frequency", sql.Text, nullable=False),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
    )
