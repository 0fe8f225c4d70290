"""Store the results of the sender checks with each journal row and training sample."""

import sqlalchemy as sql
from alembic import op


def upgrade() -> None:
    for table in ("journal", "lesson_messages"):
        op.add_column(table, sql.Column("check_results", sql.Text))
