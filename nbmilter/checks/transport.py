"""DNS queries through c-ares: UDP, with retries and with TCP for truncated answers."""

import asyncio
from contextlib import suppress
from typing import Any

import pycares
import pycares.errno

from nbmilter.checks.resolver import (
    FAILURE,
    NO_DATA,
    NXDOMAIN,
    Answer,
    AnswerCallback,
    RecordType,
)

# c-ares shortens its timeout to as little as 250 ms for a server that usually answers from its
# cache, and doubles it for each try. Five tries then outlast the deadline of a message.
_TRY_COUNT = 5
_INITIAL_TIMEOUT = 1.0

# The numeric type, and the attribute of the record data that holds the value.
_RECORD_TYPES = frozendict(
    A=(pycares.QUERY_TYPE_A, "addr"),
    AAAA=(pycares.QUERY_TYPE_AAAA, "addr"),
    MX=(pycares.QUERY_TYPE_MX, "exchange"),
    PTR=(pycares.QUERY_TYPE_PTR, "dname"),
    TXT=(pycares.QUERY_TYPE_TXT, "data"),
)
# c-ares sends no query for some names. That is no failure of DNS, since a sender chooses names.
_NEGATIVE_ANSWERS = frozendict(
    {
        pycares.errno.ARES_ENODATA: NO_DATA,
        pycares.errno.ARES_ENOTFOUND: NXDOMAIN,
        pycares.errno.ARES_EBADNAME: NXDOMAIN,
    }
)


class AresTransport:
    """Queries `server` ("192.0.2.1:53", "[::1]:53"), or by default the system's name servers.

    It starts a thread, so create it after any fork. c-ares has a cache of its own with no size
    limit, which is flushed after every `flush_interval` queries.
    """

    def __init__(self, server: str | None = None, *, flush_interval: int = 10_000) -> None:
        self._flush_interval = flush_interval
        self._query_count = 0
        try:
            self._channel = pycares.Channel(
                servers=[server] if server else None, timeout=_INITIAL_TIMEOUT, tries=_TRY_COUNT
            )
        except pycares.AresError as error:
            raise ValueError(
                f"cannot use DNS server {server!r}, expected an IP address with optional port: "
                f"{error.args[-1]}"
            ) from error

    def send_query(self, name: str, record_type: RecordType, callback: AnswerCallback) -> None:
        loop = asyncio.get_running_loop()
        callbacks = [callback]

        def handle_response(result: Any, error_code: int | None) -> None:
            # A query that is refused at once may be reported by both callback and exception.
            if callbacks:
                answer, ttl = _convert_response(record_type, result, error_code)
                with suppress(RuntimeError):  # The loop is closed.
                    loop.call_soon_threadsafe(callbacks.pop(), answer, ttl)

        self._query_count += 1
        try:
            self._channel.query(name, _RECORD_TYPES[record_type][0], callback=handle_response)
            if self._query_count % self._flush_interval == 0:
                self._channel.reinit()
        except pycares.AresError as error:
            handle_response(None, error.args[0])
        except RuntimeError:  # The channel is closed.
            handle_response(None, pycares.errno.ARES_EDESTRUCTION)

    def close(self) -> None:
        with suppress(RuntimeError):  # The channel is closed.
            self._channel.cancel()
        self._channel.close()


def _convert_response(
    record_type: RecordType, result: pycares.DNSResult, error_code: int | None
) -> tuple[Answer, int]:
    if error_code is not None:
        return _NEGATIVE_ANSWERS.get(error_code, FAILURE), 0
    type_code, attribute = _RECORD_TYPES[record_type]
    values = [getattr(each.data, attribute) for each in result.answer if each.type == type_code]
    if record_type == "TXT":
        values = [value.decode("latin-1") for value in values]
    return Answer("ok", tuple(values)), min((each.ttl for each in result.answer), default=0)
