"""The DNS cache of a process, and the query budget and deadline of one message."""

import asyncio
import math
import re
import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol

from nbmilter import metrics
from nbmilter.checks.caching import ResultCache
from nbmilter.checks.names import MAX_NAME_LENGTH

type RecordType = Literal["A", "AAAA", "MX", "PTR", "TXT"]
type _Key = tuple[str, RecordType]

MAX_TTL = 3600
NEGATIVE_TTL = 60
FAILURE_TTL = 5
MAX_CACHE_BYTES = 16 * 1024 * 1024
MAX_PENDING_QUERIES = 4096

_ENTRY_OVERHEAD_BYTES = 400
_RECORD_OVERHEAD_BYTES = 50
# Labels of printable ASCII, without the backslash, which would start an escape sequence.
_QUERY_NAME = re.compile(r"(?:[ -\-/-\[\]-~]{1,63}+(?:\.|\Z))++")


class Answer(NamedTuple):
    """`records` are addresses, host names, or TXT strings that are joined and read as Latin-1."""

    status: Literal["ok", "nxdomain", "failure"]
    records: tuple[str, ...] = ()


NO_DATA = Answer("ok")
NXDOMAIN = Answer("nxdomain")
FAILURE = Answer("failure")

type AnswerCallback = Callable[[Answer, float], None]


class Transport(Protocol):
    def send_query(self, name: str, record_type: RecordType, callback: AnswerCallback) -> None:
        """Call `callback(answer, ttl)` once, in a later iteration of the running event loop."""

    def close(self) -> None: ...


class _CacheEntry(NamedTuple):
    answer: Answer
    expiry_time: float
    byte_count: int


class Resolver:
    """An LRU cache over `transport` that coalesces identical queries. For one event loop."""

    def __init__(
        self,
        transport: Transport,
        *,
        max_cache_bytes: int = MAX_CACHE_BYTES,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.query_count = 0
        self.failure_count = 0
        # Finished checks, each valid as long as all the answers that it read.
        self.finished_checks: ResultCache[asyncio.Task[Any]] = ResultCache(clock)
        self._transport = transport
        self._clock = clock
        self._free_bytes = max_cache_bytes
        self._cache: OrderedDict[_Key, _CacheEntry] = OrderedDict()
        self._pending: dict[_Key, list[asyncio.Future[Answer]]] = {}

    def get_cache_entry(self, key: _Key) -> _CacheEntry | None:
        entry = self._cache.get(key)
        if entry is None or entry.expiry_time <= self._clock():
            return None
        self._cache.move_to_end(key)
        return entry

    def start_query(self, key: _Key) -> asyncio.Future[Answer]:
        """Return a future of the caller's own, which it may complete or cancel."""
        future: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        if key in self._pending:
            self._pending[key].append(future)
        elif len(self._pending) >= MAX_PENDING_QUERIES:
            self.failure_count += 1
            future.set_result(FAILURE)
        else:
            self.query_count += 1
            self._transport.send_query(*key, partial(self._store_answer, key))
            self._pending[key] = [future]
        return future

    def close(self) -> None:
        self._transport.close()

    def _store_answer(self, key: _Key, answer: Answer, ttl: float) -> None:
        metrics.DNS_QUERIES.add(answer.status)
        if answer.status == "failure":
            self.failure_count += 1
            ttl = FAILURE_TTL
        elif not answer.records:
            ttl = NEGATIVE_TTL
        byte_count = _ENTRY_OVERHEAD_BYTES + len(key[0])
        byte_count += sum(len(record) + _RECORD_OVERHEAD_BYTES for record in answer.records)
        if expired_entry := self._cache.pop(key, None):
            self._free_bytes += expired_entry.byte_count
        self._cache[key] = _CacheEntry(answer, self._clock() + min(ttl, MAX_TTL), byte_count)
        self._free_bytes -= byte_count
        while self._free_bytes < 0:
            self._free_bytes += self._cache.popitem(last=False)[1].byte_count
        for future in self._pending.pop(key):
            if not future.done():
                future.set_result(answer)


class Deadline:
    """Ends every wait for DNS of one message at once. Cached answers stay available."""

    __slots__ = ("_expiry_time", "_futures", "_timer", "is_expired")

    def __init__(self) -> None:
        self.is_expired = False
        self._futures: list[asyncio.Future[Answer]] = []
        self._expiry_time: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self, timeout_seconds: float) -> None:
        """Expire after `timeout_seconds`. No timer is set until there is a query to wait for."""
        self._expiry_time = time.monotonic() + timeout_seconds
        self._schedule_expiry()

    def add_future(self, future: asyncio.Future[Answer]) -> None:
        self._futures.append(future)
        self._schedule_expiry()

    def _schedule_expiry(self) -> None:
        if self._futures and self._expiry_time is not None and self._timer is None:
            delay_seconds = self._expiry_time - time.monotonic()
            self._timer = asyncio.get_running_loop().call_later(delay_seconds, self.expire)

    def expire(self) -> None:
        self.is_expired = True
        if self._timer:
            self._timer.cancel()
        for future in self._futures:
            if not future.done():
                future.set_result(FAILURE)


class DnsSession:
    """One check's access to the resolver: at most `max_queries` cache misses before `deadline`.

    Each check has its own share of the message's budget, so that a sender's SPF record cannot
    use up the queries that DMARC needs for another domain.
    """

    __slots__ = ("_deadline", "_futures", "_max_queries", "_resolver", "expiry_time")

    def __init__(self, resolver: Resolver, deadline: Deadline, max_queries: int) -> None:
        # The earliest expiry of the answers read, or -inf if one was not from the cache.
        self.expiry_time = math.inf
        self._resolver = resolver
        self._deadline = deadline
        self._max_queries = max_queries
        self._futures: dict[_Key, asyncio.Future[Answer]] = {}

    def start_lookup(self, name: str, record_type: RecordType) -> Answer | asyncio.Future[Answer]:
        """Send the query unless its answer is known. `lookup` then waits for the same query."""
        if not name.isascii():
            return NXDOMAIN
        name = name.lower().removesuffix(".")
        key = (name, record_type)
        if future := self._futures.get(key):
            return future
        if entry := self._resolver.get_cache_entry(key):
            self.expiry_time = min(self.expiry_time, entry.expiry_time)
            return entry.answer
        if len(name) > MAX_NAME_LENGTH or name.endswith(".") or not _QUERY_NAME.fullmatch(name):
            return NXDOMAIN
        self.prevent_caching()
        if self._deadline.is_expired or len(self._futures) >= self._max_queries:
            return FAILURE
        future = self._futures[key] = self._resolver.start_query(key)
        self._deadline.add_future(future)
        return future

    def prevent_caching(self) -> None:
        """Keep the check's result out of `Resolver.finished_checks`."""
        self.expiry_time = -math.inf

    async def lookup(self, name: str, record_type: RecordType) -> Answer:
        """Return the answer, without suspending if it is cached. An invalid name is NXDOMAIN."""
        answer = self.start_lookup(name, record_type)
        return answer if isinstance(answer, Answer) else await answer
