"""Create the tables of format 1, into which a backup of that format is loaded."""

import sqlalchemy as sql
from alembic import op

from nbmilter.storage.schema import RowNumber
from nbmilter.storage.search.index import KEY_STEP, TermIndex


def upgrade() -> None:
    metadata = sql.MetaData()
    sql.Table(
        "facts",
        metadata,
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("value", sql.Text, nullable=False),
    )
    journal = sql.Table(
        "journal",
        metadata,
        sql.Column("id", RowNumber, primary_key=True),
        sql.Column("time", sql.Double, nullable=False),
        sql.Column("action", sql.Text, nullable=False),
        sql.Column("reason", sql.Text, nullable=False),
        sql.Column("score", sql.Double),
        sql.Column("queue_id", sql.Text, nullable=False),
        sql.Column("message_id", sql.Text, nullable=False),
        sql.Column("client", sql.Text, nullable=False),
        sql.Column("sender", sql.Text, nullable=False),
        sql.Column("recipients", sql.Text, nullable=False),
        sql.Column("subject", sql.Text, nullable=False),
        sql.Column("quarantine_id", sql.Text, nullable=False),
        sql.Column("verdict", sql.Text, nullable=False),
        sql.Column("other_verdict", sql.Text, nullable=False),
        sql.Column("terms", sql.Text, nullable=False),
    )
    TermIndex(journal, "journal_terms", key="{row}id")
    sql.Table(
        "journal_hours",
        metadata,
        sql.Column("start", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("ids_above", sql.BigInteger, nullable=False),
        sql.Column("ids_below", sql.BigInteger, nullable=False),
        sql.Column("tally", sql.Text, nullable=False),
    )
    held_messages = sql.Table(
        "held_messages",
        metadata,
        sql.Column("number", RowNumber, primary_key=True),
        sql.Column("id", sql.Text, nullable=False, unique=True),
        sql.Column("held_at", sql.Double, nullable=False),
        sql.Column("door", sql.Text, nullable=False),
        sql.Column("score", sql.Double, nullable=False),
        sql.Column("reason", sql.Text, nullable=False),
        sql.Column("sender", sql.Text, nullable=False),
        sql.Column("author", sql.Text, nullable=False),
        sql.Column("subject", sql.Text, nullable=False),
        sql.Column("message_id", sql.Text, nullable=False),
        sql.Column("size", sql.BigInteger, nullable=False),
        sql.Column("sha256", sql.Text, nullable=False, index=True),
        sql.Column("envelope", sql.Text, nullable=False),
        sql.Column("terms", sql.Text, nullable=False),
        sql.Index("held_by_time", "held_at", "id"),
    )
    TermIndex(held_messages, "held_terms", key="{row}number")
    TermIndex(
        held_messages,
        "held_terms_by_doubt",
        key=f"CAST(round(100 - 10 * {{row}}score) AS BIGINT) * {KEY_STEP} + {{row}}number",
    )
    sql.Table(
        "held_recipients",
        metadata,
        sql.Column(
            "held_id", sql.ForeignKey(held_messages.c.id, ondelete="CASCADE"), primary_key=True
        ),
        sql.Column("address", sql.Text, primary_key=True),
        sql.Column("claim", sql.Text),
        sql.Column("claimed_at", sql.Double),
        sql.Column("seen_at", sql.Double),
        sql.Column("is_confirmed", sql.Boolean, nullable=False),
        sql.Index("held_by_address", "address"),
        sql.Index("held_by_seen", "seen_at", "address"),
    )
    sql.Table(
        "held_chunks",
        metadata,
        sql.Column(
            "held_id",
            sql.Text,
            sql.ForeignKey("held_messages.id", ondelete="CASCADE"),
            primary_key=True,
        ),
        sql.Column("position", sql.Integer, primary_key=True),
        sql.Column("data", sql.LargeBinary, nullable=False),
    )
    sql.Table(
        "held_totals",
        metadata,
        sql.Column("id", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("messages", sql.BigInteger, nullable=False),
        sql.Column("bytes", sql.BigInteger, nullable=False),
    )
    sql.Table(
        "digests",
        metadata,
        sql.Column("address", sql.Text, primary_key=True),
        sql.Column("edition", sql.Double, nullable=False),
        sql.Column("claimed_at", sql.Double),
        sql.Column("retry_at", sql.Double),
    )
    sql.Table(
        "teachings",
        metadata,
        sql.Column("id", RowNumber, primary_key=True),
        sql.Column("time", sql.Double, nullable=False),
        sql.Column("identity", sql.Text, nullable=False, index=True),
        sql.Column("label", sql.Text, nullable=False),
        sql.Column("teacher", sql.Text, nullable=False),
        sql.Column("source", sql.Text, nullable=False),
        sql.Column("state", sql.Text, nullable=False),
        sql.Column("reason", sql.Text, nullable=False),
        sql.Column("subject", sql.Text, nullable=False),
        sql.Column("message_id", sql.Text, nullable=False, index=True),
        sql.Column("is_correction", sql.Boolean, nullable=False),
        sql.Column("is_sent", sql.Boolean, nullable=False),
        sql.Column("is_guarded", sql.Boolean, nullable=False),
        sql.Column("needs_receipt", sql.Boolean, nullable=False, index=True),
        sql.Column("score_before", sql.Double),
        sql.Column("score_after", sql.Double),
        sql.Index("teachings_by_state", "state", "id"),
        sql.Index("teachings_by_teacher", "teacher", "id"),
        sql.Index("teachings_by_source", "source", "id"),
        sql.Index("corrections_by_time", "is_correction", "time"),
    )
    sql.Table(
        "teaching_totals",
        metadata,
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("value", sql.BigInteger, nullable=False),
    )
    lesson_messages = sql.Table(
        "lesson_messages",
        metadata,
        sql.Column("identity", sql.Text, primary_key=True),
        sql.Column("compressed", sql.LargeBinary, nullable=False),
    )
    sql.Table(
        "lesson_features",
        metadata,
        sql.Column(
            "identity",
            sql.ForeignKey(lesson_messages.c.identity, ondelete="CASCADE"),
            primary_key=True,
        ),
        sql.Column("made_by", sql.Text, nullable=False),
        sql.Column("features", sql.LargeBinary, nullable=False),
    )
    sql.Table(
        "models",
        metadata,
        sql.Column("recipe", sql.Text, primary_key=True),
        sql.Column("revision", sql.BigInteger, nullable=False),
        sql.Column("sha256", sql.Text, nullable=False),
        sql.Column("fitted_at", sql.Double, nullable=False),
        sql.Column("data", sql.LargeBinary),
    )
    sql.Table(
        "watch_marks",
        metadata,
        sql.Column("key", sql.Text, primary_key=True),
        sql.Column("nanoseconds", sql.BigInteger, nullable=False),
    )
    sql.Table(
        "passes",
        metadata,
        sql.Column("secret", sql.Text, primary_key=True),
        sql.Column("expires_at", sql.Double, nullable=False),
    )
    metadata.create_all(op.get_bind())
