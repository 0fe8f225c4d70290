"""Add the table of correspondents' keyed hashes."""

import sqlalchemy as sql
from alembic import op


def upgrade() -> None:
    op.create_table(
        "correspondent_hashes",
        sql.Column("hash", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("is_message_id", sql.Boolean, nullable=False),
        sql.Column("sent_at", sql.Double, nullable=False),
        sql.Column("revision", sql.BigInteger, nullable=False),
    )
    op.create_index("correspondents_by_revision", "correspondent_hashes", ["revision", "hash"])
    op.create_index("correspondents_by_age", "correspondent_hashes", ["is_message_id", "sent_at"])
