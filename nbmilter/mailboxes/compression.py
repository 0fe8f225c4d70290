"""Decompression of mail files, including every format of Dovecot's compression plugin."""

import bz2
import gzip
import lzma
import mmap
import re
import struct
import tempfile
import zlib
from collections.abc import Iterator
from compression import zstd
from io import BytesIO

lazy import cramjam

from nbmilter.errors import InvalidInputError
from nbmilter.mail.spool import CHUNK_BYTES, Content

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)|(?P<bzip2>BZh[1-9]1AY&SY)|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<LZ4>\x04\x22\x4d\x18)"
    rb"|(?P<Dovecot>Dovecot-LZ4\r\*\x9b\xc5)"
)
_FILE_OPENERS = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open, "zstd": zstd.open}
_UINT32 = struct.Struct(">I")
_MAX_LZ4_BLOCK_BYTES = 1 << 20
_MAX_LZ4_RATIO = 256


def is_compressed(content: Content) -> bool:
    return _MAGIC.match(content) is not None


def iter_decompressed_chunks(name: str, content: Content, max_bytes: int) -> Iterator[bytes]:
    """Yield the data of the compressed `content`, or raise InvalidInputError if it is corrupt.

    `max_bytes` bounds the output buffer of an LZ4 frame. The caller limits the total size.
    """
    magic = _MAGIC.match(content)
    assert magic and magic.lastgroup
    format_name = magic.lastgroup
    try:
        if format_name in _FILE_OPENERS:
            compressed = BytesIO(content) if isinstance(content, bytes) else content
            with _FILE_OPENERS[format_name](compressed) as file:  # type: ignore[operator]
                yield from iter(lambda: file.read(CHUNK_BYTES), b"")
        elif format_name == "LZ4":
            yield from _decompress_lz4_frames(content, max_bytes)
        else:
            format_name = "Dovecot LZ4"
            yield from _decompress_dovecot_lz4(content, magic.end())
    except (
        OSError,
        EOFError,
        zlib.error,
        struct.error,
        lzma.LZMAError,
        zstd.ZstdError,
        cramjam.DecompressionError,
    ) as error:
        raise InvalidInputError(f"{name} is a damaged {format_name} file: {error}") from error


def _decompress_lz4_frames(content: Content, max_bytes: int) -> Iterator[bytes]:
    # The library has no streaming reader, so it writes into a sparse file of bounded size.
    with tempfile.TemporaryFile() as file:
        file.truncate(min(len(content) * _MAX_LZ4_RATIO, max_bytes + 1))
        with mmap.mmap(file.fileno(), 0) as output:
            size = cramjam.lz4.decompress_into(content, output)
            for offset in range(0, size, CHUNK_BYTES):
                yield output[offset : min(offset + CHUNK_BYTES, size)]


def _decompress_dovecot_lz4(content: Content, offset: int) -> Iterator[bytes]:
    """Decode from `offset` the maximum block size, and then length-prefixed LZ4 blocks."""
    (max_block_bytes,) = _UINT32.unpack_from(content, offset)
    output = bytearray(min(max_block_bytes, _MAX_LZ4_BLOCK_BYTES))
    offset += _UINT32.size
    while offset < len(content):
        (block_bytes,) = _UINT32.unpack_from(content, offset)
        start, offset = offset + _UINT32.size, offset + _UINT32.size + block_bytes
        if offset > len(content):
            raise EOFError(f"the block at offset {start} is truncated")
        size = cramjam.lz4.decompress_block_into(content[start:offset], output, len(output))
        yield bytes(output[:size])
