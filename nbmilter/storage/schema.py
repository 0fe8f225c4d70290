"""Every table and index of the store. A change here needs a file in migrations/versions/.

A table's `info` may have these flags:

- "derived": it can be recomputed or is short-lived, so backups omit it.
- "training": `restore --replace` replaces its rows with the backup's.
"""

import sqlalchemy as sql

from nbmilter.storage.search.index import KEY_STEP, TermIndex

metadata = sql.MetaData()

# SQLite autoincrements only a column that is declared as INTEGER.
RowNumber = sql.BigInteger().with_variant(sql.Integer(), "sqlite")

key_values = sql.Table(
    "facts",
    metadata,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("value", sql.Text, nullable=False),  # JSON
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
    sql.Column("check_results", sql.Text),  # CheckResults, as JSON.
    sql.Column("from_address", sql.Text, nullable=False, server_default=""),
    sql.Column("from_name", sql.Text, nullable=False, server_default=""),
    sql.Column("score_details", sql.LargeBinary),  # ScoreDetails, as MessagePack.
)

journal_search_index = TermIndex(journal, "journal_terms", key="{row}id")

# Batches of entries that workers have stored, until they are moved into `journal`.
journal_queue = sql.Table(
    "journal_queue",
    metadata,
    sql.Column("id", RowNumber, primary_key=True),
    sql.Column("queued_at", sql.Double, nullable=False),
    sql.Column("entries", sql.LargeBinary, nullable=False),  # QueuedEntry list, as MessagePack.
)

# Copies of delivered mail. Backups omit them, so that they do not outlive `journal.copy_max_age`.
journal_copies = sql.Table(
    "journal_copies",
    metadata,
    sql.Column(
        "entry_id",
        RowNumber,
        sql.ForeignKey(journal.c.id, ondelete="CASCADE"),
        primary_key=True,
        autoincrement=False,
    ),
    sql.Column("time", sql.Double, nullable=False, index=True),
    # The sum of `size` over all earlier copies, so that the size limit needs no table scan.
    sql.Column("start_offset", sql.BigInteger, nullable=False, index=True),
    sql.Column("size", sql.Integer, nullable=False),
    sql.Column("envelope", sql.Text, nullable=False),  # JSON
    sql.Column("compressed", sql.LargeBinary, nullable=False),
    info={"derived": True},
)

journal_hours = sql.Table(
    "journal_hours",
    metadata,
    sql.Column("start", sql.BigInteger, primary_key=True, autoincrement=False),
    # Exclusive bounds of the ids of this hour's journal rows. They replace an index on `time`.
    sql.Column("ids_above", sql.BigInteger, nullable=False),
    sql.Column("ids_below", sql.BigInteger, nullable=False),
    sql.Column("tally", sql.Text, nullable=False),  # JournalStatistics, as JSON.
)

# Quarantined messages.
held_messages = sql.Table(
    "held_messages",
    metadata,
    sql.Column("number", RowNumber, primary_key=True),  # TermIndex requires an integer key.
    sql.Column("id", sql.Text, nullable=False, unique=True),
    sql.Column("held_at", sql.Double, nullable=False),
    sql.Column("door", sql.Text, nullable=False),  # The listener that received it.
    sql.Column("score", sql.Double, nullable=False),
    sql.Column("reason", sql.Text, nullable=False),
    sql.Column("sender", sql.Text, nullable=False),
    sql.Column("author", sql.Text, nullable=False),
    sql.Column("subject", sql.Text, nullable=False),
    sql.Column("message_id", sql.Text, nullable=False),
    sql.Column("size", sql.BigInteger, nullable=False),
    sql.Column("sha256", sql.Text, nullable=False, index=True),
    sql.Column("envelope", sql.Text, nullable=False),  # JSON
    sql.Column("terms", sql.Text, nullable=False),
    sql.Index("held_by_time", "held_at", "id"),
)

quarantine_index_by_arrival = TermIndex(held_messages, "held_terms", key="{row}number")

quarantine_index_by_score = TermIndex(
    held_messages,
    "held_terms_by_doubt",
    key=f"CAST(round(100 - 10 * {{row}}score) AS BIGINT) * {KEY_STEP} + {{row}}number",
)

held_recipients = sql.Table(
    "held_recipients",
    metadata,
    sql.Column("held_id", sql.ForeignKey(held_messages.c.id, ondelete="CASCADE"), primary_key=True),
    sql.Column("address", sql.Text, primary_key=True),  # From `normalize_recipient`.
    sql.Column("claim", sql.Text),  # The lease token, while a release is in progress.
    sql.Column("claimed_at", sql.Double),
    # When a digest listed it, or when it was confirmed as spam. Retention starts then.
    sql.Column("seen_at", sql.Double),
    sql.Column("is_confirmed", sql.Boolean, nullable=False, default=False),
    sql.Index("held_by_address", "address"),
    sql.Index("held_by_seen", "seen_at", "address"),
)

# Rows that were deleted from `held_recipients`, while they can be restored.
deleted_recipients = sql.Table(
    "deleted_recipients",
    metadata,
    sql.Column("held_id", sql.ForeignKey(held_messages.c.id, ondelete="CASCADE"), primary_key=True),
    sql.Column("address", sql.Text, primary_key=True),
    sql.Column("seen_at", sql.Double),
    sql.Column("is_confirmed", sql.Boolean, nullable=False),
    sql.Column("deletion_id", sql.Text, nullable=False),  # Shared by the rows of one request.
    sql.Column("deleted_at", sql.Double, nullable=False),
)

# The content of quarantined messages, on PostgreSQL only.
held_chunks = sql.Table(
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

# One row with the quarantine's message count and storage use.
held_totals = sql.Table(
    "held_totals",
    metadata,
    sql.Column("id", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("messages", sql.BigInteger, nullable=False),
    sql.Column("bytes", sql.BigInteger, nullable=False),
)

digests = sql.Table(
    "digests",
    metadata,
    sql.Column("address", sql.Text, primary_key=True),
    sql.Column("edition", sql.Double, nullable=False),  # The scheduled time of the last digest.
    sql.Column("claimed_at", sql.Double),  # The start of the lease, while it is being sent.
    sql.Column("retry_at", sql.Double),  # Set after a delivery failure.
)

label_events = sql.Table(
    "teachings",
    metadata,
    sql.Column("id", RowNumber, primary_key=True),
    sql.Column("time", sql.Double, nullable=False),
    sql.Column("identity", sql.Text, nullable=False, index=True),  # The fingerprint.
    sql.Column("label", sql.Text, nullable=False),
    sql.Column("teacher", sql.Text, nullable=False),  # The submitter.
    sql.Column("source", sql.Text, nullable=False),
    sql.Column("state", sql.Text, nullable=False),
    sql.Column("reason", sql.Text, nullable=False, default=""),
    sql.Column("subject", sql.Text, nullable=False),
    sql.Column("message_id", sql.Text, nullable=False, index=True),
    sql.Column("is_correction", sql.Boolean, nullable=False),
    sql.Column("is_sent", sql.Boolean, nullable=False),
    sql.Column("is_guarded", sql.Boolean, nullable=False),  # Subject to batch validation.
    sql.Column("needs_receipt", sql.Boolean, nullable=False, index=True),  # Lacks `score_after`.
    sql.Column("score_before", sql.Double),
    sql.Column("score_after", sql.Double),
    # The identity of the recipient whose correction this is. Empty for all other events.
    sql.Column("mailbox", sql.Text, nullable=False, server_default=""),
    sql.Index("teachings_by_state", "state", "id"),
    sql.Index("teachings_by_teacher", "teacher", "id"),
    sql.Index("teachings_by_source", "source", "id"),
    sql.Index("corrections_by_time", "is_correction", "time"),
    info={"training": True},
)

# Counters, such as "accepted ham", and "revision", which every change increments.
label_event_totals = sql.Table(
    "teaching_totals",
    metadata,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("value", sql.BigInteger, nullable=False),
    info={"training": True},
)

sample_messages = sql.Table(
    "lesson_messages",
    metadata,
    sql.Column("identity", sql.Text, primary_key=True),
    sql.Column("compressed", sql.LargeBinary, nullable=False),
    sql.Column("check_results", sql.Text),  # CheckResults, as JSON.
    info={"training": True},
)

sample_features = sql.Table(
    "lesson_features",
    metadata,
    sql.Column(
        "identity", sql.ForeignKey(sample_messages.c.identity, ondelete="CASCADE"), primary_key=True
    ),
    sql.Column("made_by", sql.Text, nullable=False),  # The feature version and the authserv-id.
    sql.Column("features", sql.LargeBinary, nullable=False),
    info={"training": True, "derived": True},
)

models = sql.Table(
    "models",
    metadata,
    # The model configuration hash. Hosts that differ in version or settings use different rows.
    sql.Column("recipe", sql.Text, primary_key=True),
    sql.Column("revision", sql.BigInteger, nullable=False),
    sql.Column("sha256", sql.Text, nullable=False),
    sql.Column("fitted_at", sql.Double, nullable=False),
    sql.Column("data", sql.LargeBinary),
    info={"training": True, "derived": True},
)

# The timestamp up to which each watched mail folder has been read.
watch_checkpoints = sql.Table(
    "watch_marks",
    metadata,
    sql.Column("key", sql.Text, primary_key=True),
    sql.Column("nanoseconds", sql.BigInteger, nullable=False),
    info={"training": True},
)

# Whom users write to, and their Message-IDs. See `correspondent_hashes.py`.
correspondent_hashes = sql.Table(
    "correspondent_hashes",
    metadata,
    sql.Column("hash", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("is_message_id", sql.Boolean, nullable=False),
    sql.Column("sent_at", sql.Double, nullable=False),  # Of the latest message with this hash.
    sql.Column("revision", sql.BigInteger, nullable=False),  # Of the inserting transaction.
    sql.Index("correspondents_by_revision", "revision", "hash"),
    sql.Index("correspondents_by_age", "is_message_id", "sent_at"),
)

# What a scan needs of each recipient's correction.
personal_verdicts = sql.Table(
    "personal_verdicts",
    metadata,
    sql.Column("event_id", sql.BigInteger, primary_key=True, autoincrement=False),
    sql.Column("mailbox", sql.Text, nullable=False, index=True),
    sql.Column("is_spam", sql.Boolean, nullable=False),
    sql.Column("sender", sql.Text, nullable=False),  # The address or the list that it applies to.
    sql.Column("authentication", sql.Integer, nullable=False),
    sql.Column("is_subscription", sql.Boolean, nullable=False),
    sql.Column("link_domains_hash", sql.BigInteger, nullable=False),
    sql.Column("sketch", sql.LargeBinary, nullable=False),  # Empty for a short text.
    sql.Column("is_active", sql.Boolean, nullable=False),
    sql.Column("revision", sql.BigInteger, nullable=False, index=True),  # Of the label events.
    info={"training": True},
)

list_entries = sql.Table(
    "list_entries",
    metadata,
    sql.Column("scope", sql.Text, primary_key=True),
    sql.Column("pattern", sql.Text, primary_key=True),
    sql.Column("list_name", sql.Text, nullable=False),  # Empty for a removed entry.
    sql.Column("is_unauthenticated", sql.Boolean, nullable=False),
    sql.Column("created_by", sql.Text, nullable=False),
    sql.Column("created_at", sql.Double, nullable=False),
    sql.Column("revision", sql.BigInteger, nullable=False, index=True),
)

recipient_preferences = sql.Table(
    "recipient_preferences",
    metadata,
    sql.Column("mailbox", sql.Text, primary_key=True),
    sql.Column("is_tag_only", sql.Boolean, nullable=False),
    sql.Column("digest_frequency", sql.Text, nullable=False),
    sql.Column("revision", sql.BigInteger, nullable=False, index=True),
)

api_keys = sql.Table(
    "api_keys",
    metadata,
    sql.Column("name", sql.Text, primary_key=True),
    sql.Column("sha256", sql.Text, nullable=False),  # Of the secret.
    sql.Column("scopes", sql.Text, nullable=False),  # Space-separated, as is `domains`.
    sql.Column("domains", sql.Text, nullable=False),
    sql.Column("created_by", sql.Text, nullable=False),
    sql.Column("created_at", sql.Double, nullable=False),
    sql.Index("api_keys_by_hash", "sha256", unique=True),
)
