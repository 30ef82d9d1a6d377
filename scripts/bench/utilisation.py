"""What step.py divides: the useful work of a phase, and the machine's matrix rate."""

import time
from collections.abc import Iterable
from statistics import median

import torch

from memsearcher.algorithm.group import Sample
from memsearcher.inference.prefix_cache import shared_length

SAMPLING_FLOP, LEARNING_FLOP = 2, 6  # For each parameter and each distinct token.


def distinct_tokens(samples: Iterable[Sample]) -> int:
    """Count the tokens up to each context's last prediction. A start that several share counts once."""
    contexts = [sample.context for sample in samples if sample.context.logprobs]
    rows = sorted(own.token_ids[: -1 - own.loss_mask[::-1].index(True)] for own in contexts)
    return sum(len(row) - shared_length(before, row) for before, row in zip([[], *rows], rows, strict=False))


def matrix_rate(device: str, precision: str) -> float:
    """Return the FLOP a second of square matrix products, at the size and layout that suit the machine best."""
    rates = []
    for size in (4096, 8192) if device == "cuda" else (1024, 2048):
        left, right = torch.randn(2, size, size, device=device, dtype=getattr(torch, precision))
        for layout in (right, right.T):
            seconds = []
            for _ in range(7):
                started = time.perf_counter()
                for _ in range(10):
                    product = left @ layout
                product[0, 0].item()  # Waits for a GPU.
                seconds.append((time.perf_counter() - started) / 10)
            rates.append(2 * size**3 / median(seconds))
    return max(rates)
