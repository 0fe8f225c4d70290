"""The backup file: a line with the format version, then gzip of length-prefixed MessagePack.

The first frame is the model. The store's records follow, and an empty frame ends the stream.
The records' tags and encoded field names are part of the format.
"""

import gzip
import struct
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import msgspec

from nbmilter.errors import InvalidInputError

FORMAT_VERSION = 1
MAGIC = b"nbmilter backup "

_LENGTH = struct.Struct("<I")
_GZIP_WBITS = 31


class HeaderRecord(msgspec.Struct, tag="Start"):
    """The first record."""

    store_format: int
    time: float


class RowsRecord(msgspec.Struct, tag="Rows"):
    """A batch of rows. All of these precede the first ContentRecord."""

    table: str
    columns: list[str]
    rows: list[list[Any]]


class ContentRecord(msgspec.Struct, tag="HeldBytes"):
    """A chunk of a quarantined message. The chunks of one message are consecutive."""

    quarantine_id: str = msgspec.field(name="held_id")
    data: bytes


Record = HeaderRecord | RowsRecord | ContentRecord


def encode_backup(model: bytes, records: Iterable[Record]) -> Iterator[bytes]:
    yield b"%b%d\n" % (MAGIC, FORMAT_VERSION)
    compressor = zlib.compressobj(1, wbits=_GZIP_WBITS)
    for frame in chain([model], map(msgspec.msgpack.encode, records), [b""]):
        yield compressor.compress(_LENGTH.pack(len(frame)) + frame)
    yield compressor.flush()


def read_backup(file: IO[bytes], name: str) -> tuple[bytes, Iterator[Record]]:
    """Return the model and the records.

    Corruption raises InvalidInputError, at the latest after the last record.
    """
    first_line = file.readline(100)
    if not first_line.startswith(MAGIC):
        raise InvalidInputError(f"{name} is not an nbmilter backup")
    if (version := first_line[len(MAGIC) :].strip()) != b"%d" % FORMAT_VERSION:
        raise InvalidInputError(
            f"{name} has backup format {version.decode(errors='replace')}, and this nbmilter "
            f"reads format {FORMAT_VERSION}. Restore it with the nbmilter that made it"
        )
    stream = gzip.GzipFile(fileobj=file, mode="rb")

    def read_frame() -> bytes:
        (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
        return stream.read(length)

    def iter_records() -> Iterator[Record]:
        decoder: msgspec.msgpack.Decoder[Record] = msgspec.msgpack.Decoder(Record)
        with _translate_decoding_errors(name):
            while data := read_frame():
                yield decoder.decode(data)
            stream.read()  # Reading to the end verifies the gzip checksum.

    with _translate_decoding_errors(name):
        return read_frame(), iter_records()


@contextmanager
def _translate_decoding_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error, msgspec.DecodeError) as error:
        raise InvalidInputError(
            f"{name} is corrupt or truncated ({error}). Nothing was restored"
        ) from error
