"""Add the table of deleted quarantine recipients that can still be restored."""

import sqlalchemy as sql
from alembic import op


def upgrade() -> None:
    op.create_table(
        "deleted_recipients",
        sql.Column(
            "held_id",
            sql.Text,
            sql.ForeignKey("held_messages.id", ondelete="CASCADE"),
            primary_key=True,
        ),
        sql.Column("address", sql.Text, primary_key=True),
        sql.Column("seen_at", sql.Double),
        sql.Column("is_confirmed", sql.Boolean, nullable=False),
        sql.Column("deletion_id", sql.Text, nullable=False),
        sql.Column("deleted_at", sql.Double, nullable=False),
    )
