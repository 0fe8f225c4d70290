"""The records of the journal. Their field names are stored, as columns or MessagePack keys."""

from compression import zstd
from functools import cache
from typing import Self

import msgspec
from msgspec import Struct


class JournalEntry(Struct, kw_only=True):
    """Text fields must come from `sanitize_text`. A field that does not apply is empty."""

    time: float
    # A value of `Action`. A message that is quarantined for some
    # recipients and delivered to others has a row for each action.
    action: str
    reason: str
    score: float | None = None  # None if the message was not scored.
    queue_id: str = ""
    message_id: str = ""
    client: str = ""
    sender: str = ""
    recipients: str = ""  # Joined with ", ".
    subject: str = ""
    quarantine_id: str = ""
    verdict: str = ""  # ham, unsure or spam.
    other_verdict: str = ""  # In shadow mode, the other filter's: ham or spam.
    check_results: str | None = None  # CheckResults, as JSON.
    from_address: str = ""
    from_name: str = ""
    score_details: bytes | None = None  # From `ScoreDetails.encode`.

    def format_author(self) -> str:
        return f"{self.from_name} <{self.from_address}>" if self.from_name else self.from_address


class ScoreDetails(Struct, omit_defaults=True):
    """How a message got its score on arrival."""

    rule: str
    log_odds: float = 0.0
    model_score: float | None = None  # None if the model was not ready.
    features: bytes = b""  # From `pack_strongest_features`.
    scale: float = 1.0  # The factor from a feature's weight to its contribution.
    # Each has a name, points and a description.
    checks: tuple[tuple[str, float, str], ...] = ()
    adjustments: tuple[tuple[str, float, str], ...] = ()

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> ScoreDetails:
        return msgspec.msgpack.decode(data, type=cls)


class MessageCopy(Struct):
    """A delivered message as it was received, truncated like a training sample."""

    compressed: bytes  # One Zstandard frame.
    envelope: str  # JSON. It has only the recipients of the journal entry.

    @classmethod
    def from_content(cls, content: bytes, envelope: str) -> Self:
        return cls(_get_compressor().compress(content, zstd.ZstdCompressor.FLUSH_FRAME), envelope)

    @property
    def content(self) -> bytes:
        return zstd.decompress(self.compressed)


class QueuedEntry(Struct, omit_defaults=True):
    entry: JournalEntry
    # Whether the hourly statistics count it. They count one entry for each message.
    is_counted: bool = True
    copy: MessageCopy | None = None


@cache
def _get_compressor() -> zstd.ZstdCompressor:
    return zstd.ZstdCompressor(level=1)  # Thread-safe, and reusable after each frame.
