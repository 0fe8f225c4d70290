"""The model file in the state directory, which every process loads and the trainer replaces."""

import logging
import os
from functools import cache
from pathlib import Path

from nbmilter.classifier.model import Model, ModelFormatError
from nbmilter.errors import UnavailableError

log = logging.getLogger(__name__)


class UnusableModelError(UnavailableError, ModelFormatError):
    pass


def load_model(path: Path) -> Model:
    """Return the model, or an empty one if `path` does not exist. Raises UnusableModel."""
    try:
        return read_model(path)
    except FileNotFoundError:
        return Model.empty()


def read_model(path: Path) -> Model:
    """Return the model at `path`. Raises OSError or UnusableModel."""
    try:
        # Not mapped: truncating a mapped file raises SIGBUS, and a write bypasses the checksum.
        return Model.from_buffer(path.read_bytes())
    except ModelFormatError as error:
        raise UnusableModelError(f"{path}: {error}. Starting the daemon fits a new one") from error


class ReloadableModel:
    """Reloads the file when it changes, so that a new model applies to the next message."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._model = Model.empty()
        self._file_version: tuple[int, int, int] | None = None

    def get_model(self) -> Model:
        try:
            stat_result = os.stat(self._path)  # noqa: PTH116
            version = stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns
            if version != self._file_version:
                self._model = read_model(Path(self._path))
                self._file_version = version
        except ModelFormatError as error:
            self._file_version = version
            log.error("keeping the last model: %s", error)
        except OSError:
            pass  # No model file yet, or no free file descriptor: keep the loaded model.
        return self._model


@cache
def get_reloadable_model(path: Path) -> ReloadableModel:
    """Return this process's LiveModel for `path`. A forked child inherits its last valid model."""
    return ReloadableModel(path)
