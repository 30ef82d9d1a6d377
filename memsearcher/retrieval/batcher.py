"""Between many concurrent requests and the one thread that owns the index."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from cachetools import LRUCache

from memsearcher.retrieval.index import Found
from memsearcher.retrieval.metrics import Metrics

MAX_WAITING = 16_384

_BATCH_SIZE = 128
_OVERHEAD_BYTES = 300  # Of Python's objects for one passage or one query.

Key = tuple[str, int]  # A query and its top_n.


class Busy(Exception):
    """The queue is full."""


class Batcher:
    """No query waits for a batch to fill: a batch is whatever came while the last one was searched."""

    def __init__(self, search: Callable[[Sequence[str], int], list[Found]], cache_bytes: int, metrics: Metrics) -> None:
        self._search, self._metrics = search, metrics
        self._thread = ThreadPoolExecutor(1)
        self._cache: LRUCache[Key, tuple[Found, int]] = LRUCache(cache_bytes, getsizeof=lambda entry: entry[1])
        self._unanswered: dict[Key, asyncio.Future[Found]] = {}
        self._queue: deque[Key] = deque()
        self._worker: asyncio.Task[None] | None = None
        metrics.waiting.set_function(lambda: len(self._unanswered))

    async def find(self, queries: Sequence[str], top_n: int) -> list[Found]:
        """All of a request's queries are taken on, or none."""
        keys = dict.fromkeys((query, top_n) for query in queries)
        found = {key: self._cache[key][0] for key in keys if key in self._cache}
        new = [key for key in keys if key not in found and key not in self._unanswered]
        if len(self._unanswered) + len(new) > MAX_WAITING:
            raise Busy
        self._metrics.count_queries(searched=len(new), cached=len(found), merged=len(queries) - len(new) - len(found))
        self._unanswered |= {key: asyncio.get_running_loop().create_future() for key in new}
        self._queue += new
        if new and (self._worker is None or self._worker.done()):
            self._worker = asyncio.create_task(self._work())
        for key, future in [(key, self._unanswered[key]) for key in keys if key not in found]:
            found[key] = await asyncio.shield(future)  # Other requests may be waiting for it too.
        return [found[query, top_n] for query in queries]

    async def _work(self) -> None:
        while self._queue:
            taken = [self._queue.popleft() for _ in range(min(len(self._queue), _BATCH_SIZE))]
            for top_n, keys in itertools.groupby(sorted(taken, key=lambda key: key[1]), lambda key: key[1]):
                await self._answer([query for query, _ in keys], top_n)

    async def _answer(self, queries: list[str], top_n: int) -> None:
        self._metrics.batch_size.observe(len(queries))
        try:
            with self._metrics.batch_seconds.time():
                results = await asyncio.get_running_loop().run_in_executor(self._thread, self._search, queries, top_n)
        except Exception as error:  # It goes to the requests, and the next batch is served.
            for query in queries:
                self._unanswered.pop((query, top_n)).set_exception(error)
            return
        for query, found in zip(queries, results, strict=True):
            self._unanswered.pop((query, top_n)).set_result(found)
            size = sum(len(text) + _OVERHEAD_BYTES for text in (query, *(passage.contents for passage, _ in found)))
            if size <= self._cache.maxsize:
                self._cache[query, top_n] = found, size
