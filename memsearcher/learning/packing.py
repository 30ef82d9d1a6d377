"""From groups of contexts to optimiser steps, and from a step to each rank's packs, which hold no padding."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from memsearcher.agent.trajectory import Context
from memsearcher.learning.settings import Denominator


@dataclass(frozen=True)
class Sample:
    context: Context
    advantage: float = 0.0


@dataclass(frozen=True)
class Pack:
    """Contexts laid end to end. T is the number of tokens, and L the number that carry a loss."""

    token_ids: Tensor  # [T]
    position_ids: Tensor  # [T], from 0 in each context
    lengths: list[int]
    loss_positions: Tensor  # [L], where each sampled token stands
    advantages: Tensor  # [L]
    sampler_logprobs: Tensor  # [L]
    weights: Tensor  # [L], which sum to 1 over all the packs of all the ranks in an optimiser step


def split_updates(groups: Sequence[Sequence[Sample]], contexts_per_update: int) -> list[list[Sample]]:
    """Near-equal optimiser steps of whole groups, so that no small remainder gets a full-weight update."""
    sizes = [len(group) for group in groups]
    num_updates = min(max(round(sum(sizes) / contexts_per_update), 1), len(groups))
    return [[sample for index in share for sample in groups[index]] for share in _balance(sizes, num_updates)]


def pack_update(
    samples: Sequence[Sample],
    denominator: Denominator,
    max_tokens: int,
    rank: int,
    num_ranks: int,
    device: torch.device,
) -> list[Pack]:
    """This rank's part of one optimiser step. A context longer than `max_tokens` gets a pack to itself.

    The weights hold the step's one denominator, so neither packing nor rank count can change the gradient.
    Every rank gets the same number of packs, some of them empty if need be, because each pass is a collective.
    """
    samples = [sample for sample in samples if sample.context.logprobs]
    counts = [len(sample.context.logprobs) for sample in samples]
    total = sum(counts)
    weights = [1 / total if denominator == "tokens" else 1 / (count * len(samples)) for count in counts]

    sizes = [min(len(sample.context.token_ids), max_tokens) for sample in samples]
    for packs_per_rank in itertools.count(max(math.ceil(sum(sizes) / (max_tokens * num_ranks)), 1)):
        shares = _balance(sizes, packs_per_rank * num_ranks)
        if all(sum(sizes[index] for index in share) <= max_tokens for share in shares):
            break
    return [pack([samples[i] for i in own], [weights[i] for i in own], device) for own in shares[rank::num_ranks]]


def pack(samples: Sequence[Sample], weights: Sequence[float], device: torch.device) -> Pack:
    """`weights` has one for each sample, which each of its sampled tokens gets."""
    contexts = [sample.context for sample in samples] or [Context([0], [False], [])]
    counts = torch.tensor([len(sample.context.logprobs) for sample in samples], dtype=torch.long)

    def joined(lists: list[Sequence[float]], dtype: torch.dtype) -> Tensor:
        return torch.tensor(list(itertools.chain.from_iterable(lists)), dtype=dtype, device=device)

    def by_token(values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).repeat_interleave(counts).to(device)

    return Pack(
        token_ids=joined([context.token_ids for context in contexts], torch.long),
        position_ids=joined([range(len(context.token_ids)) for context in contexts], torch.long),
        lengths=[len(context.token_ids) for context in contexts],
        loss_positions=joined([context.loss_mask for context in contexts], torch.bool).nonzero().flatten(),
        advantages=by_token([sample.advantage for sample in samples]),
        sampler_logprobs=joined([context.logprobs for context in contexts], torch.float32),
        weights=by_token(weights),
    )


def _balance(sizes: Sequence[int], num_shares: int) -> list[list[int]]:
    """Deal the indices into shares of near-equal total size: the largest first, each to the lightest share."""
    shares: list[list[int]] = [[] for _ in range(num_shares)]
    loads = [(0, share) for share in range(num_shares)]
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        load, share = loads[0]
        shares[share].append(index)
        heapq.heapreplace(loads, (load + sizes[index], share))
    return shares
