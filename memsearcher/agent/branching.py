"""Branching just after the passages arrive, so that siblings differ only in what they write from them.

A branch runs the same strategy from the start. Until its fork, each call gets what the trunk's got, at no cost.
So any strategy can branch, and nothing is sampled or searched twice.
"""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from memsearcher.utils.errors import BadCall

T = TypeVar("T")
Results = dict[Any, list[Any]]  # What each call has given, in order.


class BranchEnded(Exception):
    """A branch that is not to be finished has written its reply."""


class Calls:
    """An episode's calls to its sampler, retriever and tools. These are neither recorded nor replayed."""

    async def call(self, key: Any, work: Callable[[], Awaitable[T]]) -> T:
        return await work()

    def passages_arrived(self, replies: int) -> None:
        pass

    def turn_begins(self) -> None:
        pass


class Trunk(Calls):
    def __init__(self, fork: Callable[[Results, int], None]) -> None:
        """`fork` is given the results so far, and the number of replies among them."""
        self._fork = fork
        self._results: Results = {}

    async def call(self, key: Any, work: Callable[[], Awaitable[T]]) -> T:
        given = self._results.setdefault(key, [])
        try:
            given.append(result := await work())
        except BadCall as mistake:
            given.append(mistake)
            raise
        return result

    def passages_arrived(self, replies: int) -> None:
        self._fork(self._results, replies)


class Branch(Calls):
    def __init__(self, results: Results, shared_replies: int, finish: bool) -> None:
        self._results = {key: list(given) for key, given in results.items()}
        self._shared_replies, self._finish, self._has_forked = shared_replies, finish, False

    async def call(self, key: Any, work: Callable[[], Awaitable[T]]) -> T:
        if self._has_forked:
            return await work()
        if not self._results.get(key):
            raise ValueError("it went another way on the same replies, so it cannot branch. Set rollout.branches=0")
        replayed: T | BadCall = self._results[key].pop(0)
        if isinstance(replayed, BadCall):
            raise replayed
        return replayed

    def passages_arrived(self, replies: int) -> None:
        self._has_forked |= replies == self._shared_replies

    def turn_begins(self) -> None:
        if self._has_forked and not self._finish:
            raise BranchEnded
