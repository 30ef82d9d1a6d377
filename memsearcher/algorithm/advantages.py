"""Group-relative advantages.

An advantage function is given a `Group`. For each trajectory it gives a number, a list with a number for each turn,
or a list with a pair for each turn: one for the action, and one for the memory.
"""

import statistics
from collections.abc import Callable, Sequence

from memsearcher.algorithm.group import Group

_EPSILON = 1e-6


def grpo(group: Group) -> list[float]:
    """By trajectory, before expanding to contexts, or long trajectories would pull the mean toward themselves."""
    return standardised(group.rewards)


def dr_grpo(group: Group) -> list[float]:
    """Not divided by the deviation, which weighs very easy and very hard questions more."""
    mean = statistics.mean(group.rewards)
    return [reward - mean for reward in group.rewards]


def standardised(rewards: Sequence[float]) -> list[float]:
    """`statistics` computes exactly, so tied rewards give exactly 0. A lone reward is compared with 0, as in verl."""
    mean, deviation = (statistics.mean(rewards), statistics.stdev(rewards)) if len(rewards) > 1 else (0.0, 1.0)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]


ADVANTAGES: dict[str, Callable[..., list[float]]] = {"grpo": grpo, "dr_grpo": dr_grpo}
