"""Add the journal's From header, score details, queue and copies, and fold search terms."""

import sqlalchemy as sql
from alembic import op

from nbmilter.storage.search.terms import normalize_words

_BATCH_SIZE = 1000
_FOLDED_LETTERS = "łøđðħŧıæœþ"


def upgrade() -> None:
    for name in ("from_address", "from_name"):
        op.add_column("journal", sql.Column(name, sql.Text, nullable=False, server_default=""))
    op.add_column("journal", sql.Column("score_details", sql.LargeBinary))
    row_number = sql.BigInteger().with_variant(sql.Integer(), "sqlite")
    op.create_table(
        "journal_queue",
        sql.Column("id", row_number, primary_key=True),
        sql.Column("queued_at", sql.Double, nullable=False),
        sql.Column("entries", sql.LargeBinary, nullable=False),
    )
    op.create_table(
        "journal_copies",
        sql.Column(
            "entry_id",
            row_number,
            sql.ForeignKey("journal.id", ondelete="CASCADE"),
            primary_key=True,
            autoincrement=False,
        ),
        sql.Column("time", sql.Double, nullable=False, index=True),
        sql.Column("start_offset", sql.BigInteger, nullable=False, index=True),
        sql.Column("size", sql.Integer, nullable=False),
        sql.Column("envelope", sql.Text, nullable=False),
        sql.Column("compressed", sql.LargeBinary, nullable=False),
    )
    _fold_terms("journal", "id")
    _fold_terms("held_messages", "number")


def _fold_terms(table_name: str, key_name: str) -> None:
    """Rewrite only the rows that a folded query would no longer match."""
    key, terms = sql.column(key_name, sql.BigInteger), sql.column("terms", sql.Text)
    table, connection, last_key = sql.table(table_name, key, terms), op.get_bind(), 0
    has_letter = sql.or_(*(terms.contains(letter) for letter in _FOLDED_LETTERS))
    query = table.select().where(has_letter).order_by(key).limit(_BATCH_SIZE)
    while rows := connection.execute(query.where(key > last_key)).all():
        for last_key, text in rows:
            # A term with an underscore is a tagged name, which is not folded.
            words = (word if "_" in word else normalize_words(word) for word in text.split(" "))
            connection.execute(table.update().where(key == last_key).values(terms=" ".join(words)))
