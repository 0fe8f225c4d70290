"""Reads a spamd request from a connection."""

import asyncio
from collections.abc import AsyncIterator

from nbmilter.mail.inferred_envelope import MBOX_LINE
from nbmilter.mail.spool import CHUNK_BYTES, Spool
from nbmilter.protocol import spamd as codec
from nbmilter.protocol.spamd import MAX_HEAD_BYTES, Request, RequestError, Status, Verb

_MAX_MBOX_LINE_BYTES = 2048


async def read_request_head(reader: asyncio.StreamReader) -> Request | None:
    """Return None if the client closes without a request, as a TCP health check does."""
    too_long = RequestError(f"the request headers exceed {MAX_HEAD_BYTES} bytes")
    try:
        if not (line := await reader.readline()):
            return None
        request, size = codec.decode_request_line(line), len(line)
        if request.verb is Verb.SKIP or request.version == (1, 0):  # Version 1.0 has no headers.
            return request
        while (line := await reader.readline()).strip():
            if (size := size + len(line)) > MAX_HEAD_BYTES:
                raise too_long
            codec.apply_request_header(request, line)
    except ValueError:  # One line exceeds the reader's limit.
        raise too_long from None
    if not line and request.verb is not Verb.PING:
        raise RequestError("the connection was closed within the request headers")
    return request


async def read_message(
    reader: asyncio.StreamReader, request: Request, spool: Spool, max_bytes: int
) -> bytes:
    """Write the message to `spool`, and return the mbox `From ` line before it, if any."""
    too_large = RequestError(
        f"the message exceeds limits.message_size ({max_bytes} bytes)", Status.EX_DATAERR
    )
    if (request.content_length or 0) > max_bytes:
        raise too_large
    prefix, mbox_line, size = b"", None, 0
    async for chunk in _iter_message_chunks(reader, request):
        if (size := size + len(chunk)) > max_bytes:
            raise too_large
        if mbox_line is not None:
            spool.write(chunk)
        elif len(prefix := prefix + chunk) >= _MAX_MBOX_LINE_BYTES:
            mbox_line = _write_prefix(prefix, spool)
    return _write_prefix(prefix, spool) if mbox_line is None else mbox_line


def _write_prefix(prefix: bytes, spool: Spool) -> bytes:
    match = MBOX_LINE.match(prefix, 0, _MAX_MBOX_LINE_BYTES)
    mbox_line = match[0] if match else b""
    spool.write(prefix[len(mbox_line) :])
    return mbox_line


async def _iter_message_chunks(
    reader: asyncio.StreamReader, request: Request
) -> AsyncIterator[bytes]:
    inflater = codec.Inflater() if request.is_compressed else None
    expected_size, size = request.content_length, 0
    if inflater and expected_size is None:
        raise RequestError("Compress requires a Content-length header")
    while size != expected_size:
        data = await reader.read(CHUNK_BYTES if expected_size is None else expected_size - size)
        if not data and expected_size is None:
            break
        if not data:
            raise RequestError(f"Content-length is {expected_size}, but {size} bytes arrived")
        size += len(data)
        if inflater is None:
            yield data
            continue
        for chunk in inflater.inflate_data(data):
            yield chunk
            await asyncio.sleep(0)  # One read can inflate to 1,000 times its size.
    if inflater:
        inflater.check_complete()
