"""The inputs of each fitted model and, in a shared store, the serialized model itself."""

from typing import NamedTuple

import sqlalchemy as sql

from nbmilter.storage.database import Database
from nbmilter.storage.schema import models

_columns = models.c


class ModelRecord(NamedTuple):
    config_hash: str  # Of the settings and versions that affect the model. Column "recipe".
    revision: int  # Of the label events.
    sha256: str
    fitted_at: float


class ModelRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_record(self, config_hash: str) -> ModelRecord | None:
        query = sql.select(_columns.recipe, _columns.revision, _columns.sha256, _columns.fitted_at)
        with self._database.connect() as connection:
            row = connection.execute(query.where(_columns.recipe == config_hash)).first()
        return ModelRecord(*row) if row else None

    def get_data(self, config_hash: str) -> bytes | None:
        with self._database.connect() as connection:
            data: bytes | None = connection.scalar(
                sql.select(_columns.data).where(_columns.recipe == config_hash)
            )
        return data

    def save_model(self, record: ModelRecord, data: bytes) -> None:
        """Replace the model with `record.config_hash`, and delete those of older revisions."""
        is_outdated = (_columns.recipe == record.config_hash) | (
            _columns.revision < record.revision
        )
        insert = models.insert().values(
            recipe=record.config_hash,
            revision=record.revision,
            sha256=record.sha256,
            fitted_at=record.fitted_at,
            data=data if self._database.is_shared else None,
        )
        with self._database.begin_transaction() as connection:
            connection.execute(models.delete().where(is_outdated))
            connection.execute(insert)
