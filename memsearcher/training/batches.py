"""The order of the training data. It follows from the seed and the step, so a resumed run needs no stored position."""

import functools
import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def batch_at(items: Sequence[T], size: int, step: int, seed: int) -> list[T]:
    """The batch of `step`, counted from 1. Each epoch is a new shuffle, and a batch may span two."""
    places = (divmod(position, len(items)) for position in range((step - 1) * size, step * size))
    return [items[_shuffled(len(items), seed, epoch)[index]] for epoch, index in places]


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"order/{seed}/{epoch}").sample(range(count), count)
