"""The message of each training sample, and a feature cache that saves a refit from parsing it."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import sqlalchemy as sql

from nbmilter.mail.check_results import CheckResults
from nbmilter.mail.spool import Content
from nbmilter.storage.database import Database
from nbmilter.storage.schema import sample_features, sample_messages
from nbmilter.storage.training.label_events import QUERY_BATCH_SIZE, Label
lazy from nbmilter.classifier.analysis import analyze_message

# Lazy, so that commands which submit no sample start without numpy.
lazy from nbmilter.classifier.features import FEATURE_VERSION
lazy from nbmilter.classifier.resemblance import build_correction_profile
lazy from nbmilter.mail.attachments.extraction import truncate_with_attachment_content
lazy from nbmilter.mail.fingerprint import compute_fingerprint
lazy from nbmilter.mail.former_filters import restore_original_message
lazy from nbmilter.mail.parser import ParsedMessage, parse_message

_EXTRACTION_BATCH_SIZE = 200


class TrainingSample(NamedTuple):
    """A parsed and labeled message that is ready to be submitted."""

    content: bytes  # Truncated.
    message: ParsedMessage
    fingerprint: str
    label: Label
    submitter: str
    is_correction: bool
    is_sent: bool
    filed_at: float = 0  # When it was moved into a watched folder, or 0 if unknown.
    mailbox: str = ""  # The identity of the recipient whose correction this is.

    @classmethod
    def from_content(
        cls,
        content: Content,
        label: Label,
        submitter: str,
        *,
        is_correction: bool = True,
        is_sent: bool = False,
        check_results: CheckResults | None = None,
    ) -> TrainingSample:
        truncated = truncate_with_attachment_content(restore_original_message(content))
        message = parse_message(truncated)
        message.check_results = check_results
        fingerprint = compute_fingerprint(message)
        return cls(truncated, message, fingerprint, label, submitter, is_correction, is_sent)

    @property
    def is_digest(self) -> bool:
        """Whether this is one of nbmilter's own digests.

        The filter removes a forged digest header, except in shadow mode, where it adds
        X-Nbmilter-Status.
        """
        headers = self.message.headers
        return "x-nbmilter-digest" in headers and "x-nbmilter-status" not in headers

    @property
    def is_flagged_by_nbmilter(self) -> bool:
        headers = self.message.headers
        return any(
            flag.strip().upper() == "YES" for flag in headers.get("x-spam-flag", ())
        ) and any("version=nbmilter" in status for status in headers.get("x-spam-status", ()))


class SampleRows(NamedTuple):
    """One sample's rows for the tables `sample_messages` and `sample_features`."""

    message: dict[str, Any]
    features: dict[str, Any]


def build_sample_rows(sample: TrainingSample, verifier: str | None) -> SampleRows:
    results = sample.message.check_results
    return SampleRows(
        {
            "identity": sample.fingerprint,
            "compressed": zlib.compress(sample.content, 1),
            "check_results": results.encode_json().decode() if results else None,
        },
        _build_features_row(sample.fingerprint, sample.message, verifier),
    )


def build_personal_verdict_row(sample: TrainingSample, verifier: str | None) -> dict[str, Any]:
    is_spam, analysis = sample.label == "spam", analyze_message(sample.message, verifier)
    profile = build_correction_profile(sample.message, analysis, is_spam=is_spam)
    return profile._asdict() | {"mailbox": sample.mailbox, "is_spam": is_spam}


class SampleContentRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def insert_rows(self, connection: sql.Connection, rows: Sequence[SampleRows]) -> None:
        """Insert `rows`. A message's first copy is kept, so an undo restores the same model."""
        if rows:
            for table, table_rows in (
                (sample_messages, [row.message for row in rows]),
                (sample_features, [row.features for row in rows]),
            ):
                insert = self._database.upsert(table).on_conflict_do_nothing()
                connection.execute(insert, table_rows)

    def delete_messages(self, connection: sql.Connection, fingerprints: Iterable[str]) -> None:
        for batch in batched(fingerprints, QUERY_BATCH_SIZE, strict=False):
            connection.execute(
                sample_messages.delete().where(sample_messages.c.identity.in_(batch))
            )

    def read_messages(self, fingerprints: Sequence[str]) -> dict[str, bytes]:
        query = sample_messages.select().where(sample_messages.c.identity.in_(fingerprints))
        with self._database.connect() as connection:
            rows = connection.execute(query)
            return {row.identity: zlib.decompress(row.compressed) for row in rows}

    def read_parsed_messages(self, fingerprints: Sequence[str]) -> dict[str, ParsedMessage]:
        """Return each stored message with the check results that it had on arrival."""
        query = sample_messages.select().where(sample_messages.c.identity.in_(fingerprints))
        with self._database.connect() as connection:
            rows = connection.execute(query).all()
        messages = {}
        for row in rows:
            message = messages[row.identity] = parse_message(zlib.decompress(row.compressed))
            if row.check_results:
                message.check_results = CheckResults.decode_json(row.check_results)
        return messages

    def iter_cached_features(
        self, fingerprints: Iterable[str], verifier: str | None
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the fingerprint and features of each message whose cached features are valid."""
        columns = sample_features.c
        query = sql.select(columns.identity, columns.features).where(
            columns.made_by == _format_extractor_version(verifier)
        )
        with self._database.connect() as connection:
            for batch in batched(fingerprints, QUERY_BATCH_SIZE, strict=False):
                for row in connection.execute(query.where(columns.identity.in_(batch))):
                    yield row.identity, row.features

    def recompute_features(
        self, fingerprints: Iterable[str], verifier: str | None
    ) -> Iterator[tuple[str, bytes]]:
        """Parse the stored messages, update the cache, and yield fingerprint and features."""
        insert = self._database.upsert(sample_features)
        upsert = insert.on_conflict_do_update(
            index_elements=["identity"],
            set_={name: insert.excluded[name] for name in ("made_by", "features")},
        )
        fingerprint_column = sample_messages.c.identity
        for batch in batched(fingerprints, _EXTRACTION_BATCH_SIZE, strict=False):
            rows = {
                fingerprint: _build_features_row(fingerprint, message, verifier)
                for fingerprint, message in self.read_parsed_messages(batch).items()
            }
            # A message may have been deleted since it was read.
            query = sql.select(fingerprint_column).where(fingerprint_column.in_(batch))
            with self._database.begin_transaction() as connection:
                existing = connection.scalars(query.with_for_update())
                if valid_rows := [rows[key] for key in existing if key in rows]:
                    connection.execute(upsert, valid_rows)
            for fingerprint, row in rows.items():
                yield fingerprint, row["features"]


def _format_extractor_version(verifier: str | None) -> str:
    return f"{FEATURE_VERSION} {verifier or ''}"


def _build_features_row(
    fingerprint: str, message: ParsedMessage, verifier: str | None
) -> dict[str, Any]:
    return {
        "identity": fingerprint,
        "made_by": _format_extractor_version(verifier),
        "features": analyze_message(message, verifier).encode(),
    }
