"""An async client for our search server or the authors'."""

from typing import Any

from memsearcher.agent.trajectory import Passage
from memsearcher.utils.coroutines import run_to_end
from memsearcher.utils.http_client import RetryPolicy, Service, api_key

KEY_VARIABLE = "MEMSEARCHER_RETRIEVER_API_KEY"
SEARCH_SECONDS = 120

_RETRY_POLICY = RetryPolicy(SEARCH_SECONDS)
_CONNECTIONS = 64
_ADVICE = "Check the URL, or start one with `memsearcher index serve DIR --port N`, and run the same command again."


class SearchClient(Service):
    def __init__(self, url: str, retry_policy: RetryPolicy = _RETRY_POLICY) -> None:
        base = url.strip().rstrip("/").removesuffix("/search")
        super().__init__(base, "retriever", _ADVICE, retry_policy, api_key(KEY_VARIABLE), _CONNECTIONS)

    async def search(self, query: str, top_n: int) -> list[Passage]:
        return await self.post("/search", {"query": query, "top_n": top_n}, _passages)


def check_retriever(url: str) -> dict[str, Any]:
    """Try one real search, so that a wrong URL is found early. Gives the index's description, or else the URL."""

    async def check() -> dict[str, Any]:
        async with SearchClient(url, RetryPolicy(timeout=60, attempts=3)) as client:
            await client.search("test", 1)
            index = (await client.describe("/health")).get("index")
            return index if isinstance(index, dict) else {"url": client.url}

    return run_to_end(check())


def _passages(reply: Any) -> list[Passage]:
    if not isinstance(reply, list) or not all(isinstance(row["contents"], str) for row in reply):
        raise TypeError(reply)
    return [Passage(str(row["id"]), row["contents"]) for row in reply]
