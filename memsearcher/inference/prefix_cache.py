"""The keys and values of finished requests, so that a request which continues one does not compute them again."""

import bisect
from collections.abc import Sequence

from torch import Tensor

MAX_BYTES = 2**30


class PrefixCache:
    """Token sequences with their keys and values: [layers, 2, key heads, tokens, width]. Eviction is FIFO."""

    def __init__(self) -> None:
        self._states: dict[tuple[int, ...], Tensor] = {}
        self._sorted: list[tuple[int, ...]] = []
        self._bytes = 0

    def __contains__(self, token_ids: tuple[int, ...]) -> bool:
        return token_ids in self._states

    def add(self, token_ids: tuple[int, ...], states: Tensor) -> None:
        """Add a sequence that is not here yet."""
        self._states[token_ids] = states
        bisect.insort(self._sorted, token_ids)
        self._bytes += states.nbytes
        while self._bytes > MAX_BYTES:
            oldest = next(iter(self._states))
            self._bytes -= self._states.pop(oldest).nbytes
            del self._sorted[bisect.bisect_left(self._sorted, oldest)]

    def find(self, token_ids: tuple[int, ...]) -> Tensor | None:
        """Return the keys and values of the longest cached prefix of `token_ids`, or None if the cache is empty."""
        place = bisect.bisect_left(self._sorted, token_ids)
        neighbours = self._sorted[max(place - 1, 0) : place + 1]  # No other sequence shares more than these do.
        if not neighbours:
            return None
        length, best = max((shared_length(token_ids, other), other) for other in neighbours)
        return self._states[best][:, :, :, :length]


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return how many leading tokens two sequences share."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
