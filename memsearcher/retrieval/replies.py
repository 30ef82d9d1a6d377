"""A reply's passages are read while it is sent, so one of any size takes little memory."""

import asyncio
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from memsearcher.utils.http_server import STALL_SECONDS

_CHUNK_CHARS = 2**16
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))


class Reply(Response):
    """`content` gives lists, dicts and iterators, whose leaves are functions that give JSON values.

    Replies take turns on the `reader` thread, a chunk each, and `check` passes each chunk before it is sent.
    """

    def __init__(
        self, content: AbstractAsyncContextManager[Any], check: Callable[[], None], reader: ThreadPoolExecutor
    ) -> None:
        super().__init__()
        self._content, self._check, self._reader = content, check, reader

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._content as content:
            pieces, loop = _pieces(content), asyncio.get_running_loop()
            chunk, more = await loop.run_in_executor(self._reader, self._next_chunk, pieces)
            headers = [(b"content-type", b"application/json"), *[(b"content-length", b"%d" % len(chunk))] * (not more)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            with suppress(TimeoutError):  # A client that has stopped reading loses its place.
                while more:
                    async with asyncio.timeout(STALL_SECONDS):
                        await send({"type": "http.response.body", "body": chunk, "more_body": True})
                    chunk, more = await loop.run_in_executor(self._reader, self._next_chunk, pieces)
                async with asyncio.timeout(STALL_SECONDS):
                    await send({"type": "http.response.body", "body": chunk})

    def _next_chunk(self, pieces: Iterator[str]) -> tuple[bytes, bool]:
        taken, size = [], 0
        for piece in pieces:
            taken.append(piece)
            if (size := size + len(piece)) >= _CHUNK_CHARS:
                break
        self._check()
        return "".join(taken).encode(), size >= _CHUNK_CHARS


def _pieces(part: Any) -> Iterator[str]:
    """`iterencode` would do, but it is slower: it encodes each leaf in Python."""
    if callable(part):
        yield _ENCODER.encode(part())
        return
    is_dict = isinstance(part, dict)
    yield "{" if is_dict else "["
    for number, item in enumerate(part):
        yield "," * bool(number) + (f"{_ENCODER.encode(item)}:" if is_dict else "")
        yield from _pieces(part[item] if is_dict else item)
    yield "}" if is_dict else "]"
