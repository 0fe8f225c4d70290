"""The position up to which a watched mbox has been read."""

import hashlib
import os
from typing import NamedTuple

from nbmilter.mailboxes.mbox import MAX_SEPARATOR_BYTES, find_first_message_offset

_CHECKSUM_RANGE_BYTES = 64 << 10


class MboxPosition(NamedTuple):
    offset: int = 0
    # Of the bytes just before `offset`. They move if a mail client removes or rewrites a message.
    checksum: int = 0


def get_end_position(descriptor: int, size: int) -> MboxPosition:
    """Return the position at `size`, or the initial position if the file is not a plain mbox."""
    if not _has_separator(descriptor, 0):
        return MboxPosition()
    return MboxPosition(size, _compute_checksum(descriptor, size))


def find_resume_offset(descriptor: int, size: int, position: MboxPosition) -> int:
    """Return `position.offset` if messages have only been appended since, and otherwise 0."""
    offset = position.offset
    if not 0 < offset <= size or _compute_checksum(descriptor, offset) != position.checksum:
        return 0
    return offset if offset == size or _has_separator(descriptor, offset) else 0


def _has_separator(descriptor: int, offset: int) -> bool:
    return find_first_message_offset(os.pread(descriptor, MAX_SEPARATOR_BYTES, offset)) > 0


def _compute_checksum(descriptor: int, end: int) -> int:
    length = min(end, _CHECKSUM_RANGE_BYTES)
    digest = hashlib.blake2b(os.pread(descriptor, length, end - length), digest_size=7)
    return int.from_bytes(digest.digest())
