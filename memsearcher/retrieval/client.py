"""An async client for our search server or the authors'."""

import asyncio
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from memsearcher.agent.trajectory import Passage
from memsearcher.errors import ServiceError, UserError

_CONNECTIONS = 64


class _Transient(Exception):
    """A failure that another attempt may not meet."""


class SearchClient:
    """Proxy variables are ignored: a retriever is on this machine or in its cluster."""

    def __init__(self, url: str, timeout: float = 120.0, attempts: int = 6, first_wait: float = 0.5) -> None:
        self.url = _base_url(url)
        self._attempts, self._first_wait = attempts, first_wait
        self._slots = asyncio.Semaphore(_CONNECTIONS)  # Waiting for a slot does not count toward the time-out.
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def search(self, query: str, top_n: int) -> list[Passage]:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_Transient),
            stop=stop_after_attempt(self._attempts),
            wait=wait_exponential(self._first_wait),
            reraise=True,
        )
        try:
            return await retrying(self._search_once, query, top_n)
        except _Transient as error:
            raise ServiceError(
                f"The retriever at {self.url} did not answer a search ({error}). Check the URL, or start one with "
                "`memsearcher index serve DIR --port N`, and run the same command again."
            ) from error

    async def _search_once(self, query: str, top_n: int) -> list[Passage]:
        body = {"query": query, "top_n": top_n}
        try:
            async with self._slots, self._session.post(f"{self.url}/search", json=body) as response:
                if response.status in (408, 429) or response.status >= 500:
                    raise _Transient(f"status {response.status}")
                if response.status != 200:
                    raise ServiceError(
                        f"{self.url}/search refused a search with status {response.status}. Is it a retriever?"
                    )
                try:
                    return _passages(await response.json(content_type=None))
                except (ValueError, TypeError, KeyError):
                    raise _Transient("status 200, but the reply is not a list of passages") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _Transient(str(error) or "timed out") from error


def check_retriever(url: str) -> None:
    """Try one real search, so that a wrong URL is found before anything slow starts."""

    async def search() -> None:
        async with SearchClient(url, timeout=60, attempts=2) as client:
            await client.search("test", 1)

    asyncio.run(search())


def _base_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UserError(f"'{url}' is not a retriever's URL. Write it like http://127.0.0.1:8000.")
    return url.strip().rstrip("/").removesuffix("/search")


def _passages(reply: Any) -> list[Passage]:
    if not isinstance(reply, list) or not all(isinstance(row["contents"], str) for row in reply):
        raise TypeError(reply)
    return [Passage(str(row["id"]), row["contents"]) for row in reply]
