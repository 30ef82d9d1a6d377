"""Group-relative advantages."""

import statistics
from collections.abc import Sequence

_EPSILON = 1e-6


def group_advantages(rewards: Sequence[float]) -> list[float]:
    """Standardise the rewards of the trajectories for one question.

    One reward a trajectory, before expanding to contexts, or long trajectories would pull the mean toward themselves.
    `statistics` computes exactly, so tied rewards give exactly 0. A lone trajectory is compared with 0, as in verl.
    """
    mean, deviation = (statistics.mean(rewards), statistics.stdev(rewards)) if len(rewards) > 1 else (0.0, 1.0)
    return [(reward - mean) / (deviation + _EPSILON) for reward in rewards]
