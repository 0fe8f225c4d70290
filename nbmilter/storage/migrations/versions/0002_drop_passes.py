"""Drop the table `passes`. Bypass tokens are signed, and are not stored."""

from alembic import op


def upgrade() -> None:
    op.drop_table("passes")
