"""The daemon's log on standard error, as text lines or as JSON Lines."""

import json
import logging
import os
from datetime import UTC, datetime
from typing import TextIO

import msgspec

from nbmilter.schemas import JournalEntryOutput


class TextFormatter(logging.Formatter):
    """Prefixes every line of a record with the time and the level."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        prefix = f"{record.levelname} "
        if "JOURNAL_STREAM" not in os.environ:  # The systemd journal adds its own timestamps.
            prefix = f"{self.formatTime(record)} {prefix}"
        return prefix + record.message.replace("\n", f"\n{prefix}")


class JsonFormatter(logging.Formatter):
    """Writes one object per record, or one per item of the record's `journal_entries`."""

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC)
        fields = {
            "time": timestamp.isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if not (entries := getattr(record, "journal_entries", None)):
            return json.dumps(fields)
        outputs = (msgspec.to_builtins(JournalEntryOutput.from_object(each)) for each in entries)
        return "\n".join(
            json.dumps(fields | {"message": line, "mail": output})
            for line, output in zip(fields["message"].split("\n"), outputs, strict=True)
        )


class _JsonLinesHandler(logging.StreamHandler[TextIO]):
    def emit(self, record: logging.LogRecord) -> None:
        """Write each line by itself: workers' writes to a pipe interleave above 4,096 bytes."""
        try:
            for line in self.format(record).split("\n"):
                self.stream.write(f"{line}\n")
                self.flush()
        except Exception:
            self.handleError(record)


def configure_logging(log_format: str) -> None:
    """`log_format` is "text" or "json"."""
    is_json = log_format == "json"
    handler = _JsonLinesHandler() if is_json else logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if is_json else TextFormatter())
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.captureWarnings(True)
    logging.getLogger("nbmilter").setLevel(logging.INFO)
    logging.raiseExceptions = False  # A failed write, as on a full disk, must not affect mail.
    # Skip the record attributes that the format omits ("Optimization" in the Logging HOWTO).
    logging._srcfile = None
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
