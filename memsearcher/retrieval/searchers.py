"""A retriever as the agent meets it: a server's URL, or a user's function."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any

from memsearcher.agent.interfaces import Searcher
from memsearcher.agent.tools import FunctionSearcher
from memsearcher.retrieval.client import SearchClient, check_retriever
from memsearcher.utils.user_code import Function

Retriever = str | Function


def open_searcher(retriever: Retriever) -> AbstractAsyncContextManager[Searcher]:
    return SearchClient(retriever) if isinstance(retriever, str) else nullcontext(FunctionSearcher(retriever))


def describe(retriever: Retriever) -> dict[str, Any]:
    """A server is tried with one search. A function is first called for a real question."""
    return check_retriever(retriever) if isinstance(retriever, str) else {"function": retriever.record}
