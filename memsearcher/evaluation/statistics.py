"""Means with 95% percentile bootstrap intervals, over questions."""

from collections import Counter
from collections.abc import Sequence
from math import fsum
from statistics import fmean

import numpy as np

RESAMPLES = 10_000

_AT_ONCE = 500

Tally = Counter[float]  # How many questions have each value. A score takes few values, so this stays small.


def mean(tallies: Sequence[Tally]) -> float | None:
    """Each dataset counts equally, as in the paper. None if there is no value."""
    means = [fsum(value * count for value, count in own.items()) / own.total() for own in tallies if own]
    return fmean(means) if means else None


def interval(tallies: Sequence[Tally]) -> list[float] | None:
    """Of `mean`, resampling within each dataset. The same values always give the same interval."""
    rng = np.random.default_rng(0)
    means = [_resampled_means(tally, rng) for tally in tallies if tally]
    return list(map(float, np.quantile(np.mean(means, axis=0), [0.025, 0.975]))) if means else None


def _resampled_means(tally: Tally, rng: np.random.Generator) -> np.ndarray:
    """Drawing n questions with replacement is drawing each value's count from a multinomial."""
    (values, counts), total = np.array(sorted(tally.items())).T, tally.total()
    draws = (rng.multinomial(total, counts / total, _AT_ONCE) for _ in range(RESAMPLES // _AT_ONCE))
    return np.concatenate([drawn @ values / total for drawn in draws])
