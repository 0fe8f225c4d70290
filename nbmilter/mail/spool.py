"""Message buffering: in memory up to `MAX_BYTES_IN_MEMORY`, and on disk above it."""

import mmap
import os
from collections.abc import Iterator
from typing import IO
lazy import tempfile
lazy from pathlib import Path

Content = bytes | mmap.mmap

MAX_BYTES_IN_MEMORY = 256 * 1024
CHUNK_BYTES = 256 * 1024


class Spool:
    """Buffers one message. Its temporary file is unlinked, so a crash leaves no file behind."""

    def __init__(self, directory: Path, max_bytes: int | None = None) -> None:
        self.size = 0
        self.is_over_limit = False
        self._max_bytes = max_bytes
        self._directory = directory
        self._chunks: list[bytes] = []
        self._file: IO[bytes] | None = None
        self._error: OSError | None = None

    def write(self, data: bytes) -> None:
        """Append `data`. Errors are deferred to `get_content`, so that the input is drained."""
        self.size += len(data)
        if self._max_bytes is not None and self.size > self._max_bytes:
            self.is_over_limit = True
            self.close()
        elif self.size <= MAX_BYTES_IN_MEMORY:
            self._chunks.append(data)
        elif self._error is None:
            try:
                if self._file is None:
                    self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
                    self._file.writelines(self._chunks)
                    self._chunks.clear()
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                self._error = error
                self.close()

    def get_content(self) -> Content:
        """Return the bytes written, or raise the OSError of a failed write."""
        if self._error:
            raise self._error
        return load_file_content(self._file) if self._file else b"".join(self._chunks)

    def close(self) -> None:
        self._chunks.clear()
        if self._file:
            file, self._file = self._file, None
            try:
                file.close()
            except OSError as error:
                self._error = error


def load_file_content(file: IO[bytes]) -> Content:
    """Read or memory-map `file`. The result stays valid after `file` is closed or removed."""
    size = os.fstat(file.fileno()).st_size
    if size <= MAX_BYTES_IN_MEMORY:
        return os.pread(file.fileno(), size, 0)
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def iter_chunks(content: Content, start: int = 0, end: int | None = None) -> Iterator[bytes]:
    end = len(content) if end is None else end
    for offset in range(start, end, CHUNK_BYTES):
        yield content[offset : min(offset + CHUNK_BYTES, end)]
        release_pages(content)


def release_pages(content: Content) -> None:
    """Drop the resident pages of a memory-mapped `content`, to bound the process's RSS."""
    if isinstance(content, mmap.mmap):
        content.madvise(mmap.MADV_DONTNEED)
