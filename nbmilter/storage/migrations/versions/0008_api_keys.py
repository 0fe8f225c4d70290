"""Add the table of API keys."""

import sqlalchemy as sql
from alembic import op


def upgrade() -> None:
    op.create_table(
        "api_keys",
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("sha256", sql.Text, nullable=False),
        sql.Column("scopes", sql.Text, nullable=False),
        sql.Column("domains", sql.Text, nullable=False),
        sql.Column("created_by", sql.Text, nullable=False),
        sql.Column("created_at", sql.Double, nullable=False),
    )
    op.create_index("api_keys_by_hash", "api_keys", ["sha256"], unique=True)
