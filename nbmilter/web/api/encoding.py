"""Decoding of query strings and request bodies, and encoding of replies."""

import json
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from nbmilter.errors import InvalidInputError
from nbmilter.web.api.schemas import Input, RecipientParameters

MAX_JSON_BYTES = 64 << 10
MAX_MESSAGE_BYTES = 50 << 20


def parse_parameters(request: web.Request, parameter_type: type[Input]) -> Input:
    values: dict[str, object] = {}
    for name in set(request.query):
        texts = request.query.getall(name)
        is_list = parameter_type is RecipientParameters
        if len(texts) > 1 and not is_list:
            raise InvalidInputError(f"the parameter {name[:100]!r} is given {len(texts)} times")
        values[name] = texts if is_list else texts[0]
    try:
        return msgspec.convert(values, parameter_type, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidInputError(f"invalid query string: {str(error)[:300]}") from None


async def read_body(
    request: web.Request, body_type: type[Input | bytes] | None, max_message_bytes: int
) -> Input | bytes | None:
    if body_type is None:
        # Ignoring a body that names recipients would apply an action to all of them.
        if (await _read_bytes(request, MAX_JSON_BYTES)).strip() not in (b"", b"{}"):
            raise InvalidInputError("this route takes no body: use the query string")
        return None
    if body_type is not bytes:
        try:
            return msgspec.json.decode(await _read_bytes(request, MAX_JSON_BYTES), type=body_type)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise InvalidInputError(f"invalid body: {str(error)[:300]}") from None
    if request.content_type in ("multipart/form-data", "application/json"):
        raise InvalidInputError(f"the body must be the message itself, not {request.content_type}")
    content = await _read_bytes(request, min(max_message_bytes, MAX_MESSAGE_BYTES))
    if not content or content.isspace():
        raise InvalidInputError("the body is empty, and must be the message")
    return content


async def _read_bytes(request: web.Request, max_bytes: int) -> bytes:
    """`max_bytes` applies after any Content-Encoding is decoded."""
    chunks: list[bytes] = []
    size = 0
    try:
        while max(size, request.content_length or 0) <= max_bytes:
            if not (chunk := await request.content.readany()):
                return b"".join(chunks)
            chunks.append(chunk)
            size += len(chunk)
    except web.RequestPayloadError, HttpProcessingError, ConnectionError:
        raise InvalidInputError("the body is incomplete, or wrongly encoded") from None
    text = f"the body is larger than {max_bytes:,} bytes"
    raise web.HTTPRequestEntityTooLarge(max_bytes, size, text=text)


def create_json_response(output: Any, status: int = 200) -> web.Response:
    # Unlike msgspec's encoder, `json` accepts surrogates, and escapes all but printable ASCII.
    body = json.dumps(msgspec.to_builtins(output)) + "\n"
    return web.Response(body=body.encode(), status=status, content_type="application/json")
