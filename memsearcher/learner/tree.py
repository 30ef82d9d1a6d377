"""Token sequences as a prefix tree, in which a start that several share is computed once.

In sorted order, each sequence shares most with the one before it. So each adds one *segment*, its own ending, which
attends to the whole sequence: the tokens that it shares, and then causally to itself.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from memsearcher.inference.prefix_cache import shared_length

MIN_SHARED = 16  # Sharing fewer tokens saves less than it costs to have segments of more different shapes.


def shared_lengths(ordered: Sequence[list[int]]) -> list[int]:
    """Return how many leading tokens each of these sorted sequences shares with the one before it."""
    lengths = itertools.starmap(shared_length, itertools.pairwise([[], *ordered]))
    return [length if length >= MIN_SHARED else 0 for length in lengths]


class PrefixTree:
    """Sorted sequences, laid out so that shared prefixes are computed once. T is the number of tokens computed.

    This is not a dataclass, which FSDP2 would copy at every layer.
    """

    def __init__(self, ordered: Sequence[list[int]], shared: Sequence[int], device: torch.device) -> None:
        shapes = [(len(sequence) - count, len(sequence)) for sequence, count in zip(ordered, shared, strict=True)]
        # Segments of one shape lie together, so that attention can take them as a batch.
        layout = sorted((row for row, shape in enumerate(shapes) if shape[0]), key=shapes.__getitem__)
        starts = dict(zip(layout, itertools.accumulate((shapes[row][0] for row in layout), initial=0), strict=False))

        self.paths: list[list[int]] = []  # For each sequence, where each of its tokens lies among the T.
        path: list[int] = []
        for row, count in enumerate(shared):
            start = starts.get(row, 0)
            path = [*path[:count], *range(start, start + shapes[row][0])]
            self.paths.append(path)

        def joined(parts: Sequence[Sequence[int]]) -> Tensor:
            return torch.tensor(list(itertools.chain.from_iterable(parts)), dtype=torch.long, device=device)

        self.token_ids = joined([ordered[row][shared[row] :] for row in layout])  # [T]
        self.position_ids = joined([range(shared[row], len(ordered[row])) for row in layout])  # [T]
        self.shapes = [shapes[row] for row in layout]  # Each segment's numbers of queries and of keys.
        self.key_indices = joined([self.paths[row] for row in layout]) if any(shared) else None  # [all segments' keys]
        totals = [list(itertools.accumulate(side, initial=0)) for side in zip(*self.shapes, strict=True)]
        longest = map(max, zip(*self.shapes, strict=True))
        # As FlashAttention takes them: where the segments' queries and keys start, and the most that one has of each.
        self.bounds = (*torch.tensor(totals, dtype=torch.int32, device=device), *longest)
