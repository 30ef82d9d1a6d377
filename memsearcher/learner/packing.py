"""Splitting a batch into mini-batches, one for each optimiser step, and packing those into micro-batches.

A micro-batch is one forward and backward pass of one rank. Its contexts are packed as a prefix tree. For a model
that cannot take one they are *padded*: they are of similar length, and share nothing.
"""

import bisect
import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from memsearcher.algorithm.group import Sample
from memsearcher.algorithm.settings import Denominator
from memsearcher.core.trajectory import Context
from memsearcher.learner.tree import MIN_SHARED, PrefixTree, shared_lengths

_PAIRS_PER_TOKEN = 16_384  # In a 3B model, this many pairs of query and key cost as much as a token's matrices.
KEYS_PER_TOKEN = 8  # Each segment copies its keys, so even a context that shares all takes this part of its length.
_MIN_FILL = 0.75  # A padded context has at least this share of its row.
_TOKENS_PER_PREDICTION = 4  # The padded path keeps its logits, so at most a quarter of a pass may be sampled tokens.


@dataclass(frozen=True)
class MiniBatch:
    """The samples of one optimiser step."""

    trained: Sequence[Sample]
    skipped: Sequence[Sample] = ()  # Of tied groups. They are not computed, but count in the denominator.
    weight: float = 1.0  # Of its loss.


@dataclass(frozen=True)
class MicroBatch:
    """The tensors of one pass of one rank. L is the number of sampled tokens."""

    samples: Sequence[Sample]
    tree: PrefixTree
    predictions: Tensor  # [2, at most L], each distinct pair of a token of the tree and a token sampled after it
    prediction_of: Tensor  # [L]
    targets: Tensor  # [L]
    advantages: Tensor  # [L]
    replies: Tensor  # [L], which of its context's replies each is in
    sampler_logprobs: Tensor  # [L]
    weights: Tensor  # [L], which sum to the mini-batch's weight over all ranks, if nothing is skipped

    def tokens_of(self, chosen: Sequence[bool]) -> Tensor:
        """Return a mask [L] of the tokens of the chosen samples."""
        counts = torch.tensor([len(sample.context.logprobs) for sample in self.samples], dtype=torch.long)
        return torch.tensor(chosen, dtype=torch.bool).repeat_interleave(counts).to(self.targets.device)


def split_even(groups: Sequence[Sequence[Sample]], contexts_per_update: int, skip_tied: bool) -> list[MiniBatch]:
    """Split a batch into near-equal mini-batches of whole groups, so that no small remainder gets a full update."""
    count = round(sum(map(len, groups)) / contexts_per_update)
    count = min(max(count, 1), len(groups))
    trained: list[list[Sample]] = [[] for _ in range(count)]
    skipped: list[list[Sample]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]

    def is_skipped(group: Sequence[Sample]) -> bool:
        return skip_tied and _is_tied(group)

    # The largest group goes first, each to the lightest mini-batch. Skipped ones go last, so the others spread evenly.
    for group in sorted(groups, key=lambda group: (is_skipped(group), -len(group))):
        load, index = loads[0]
        (skipped if is_skipped(group) else trained)[index].extend(group)
        heapq.heapreplace(loads, (load + len(group), index))
    return [MiniBatch(trained[index], skipped[index]) for index in range(count) if trained[index]]


def split_fixed(groups: Sequence[Sequence[Sample]], contexts_per_update: int, skip_tied: bool) -> list[MiniBatch]:
    """Split a batch as the authors do: full mini-batches, and a remainder whose loss is scaled by its share."""
    marked = [(sample, skip_tied and _is_tied(group)) for group in groups for sample in group]
    mini_batches = []
    for start in range(0, len(marked), contexts_per_update):
        share = marked[start : start + contexts_per_update]
        trained = [sample for sample, skip in share if not skip]
        skipped = [sample for sample, skip in share if skip]
        mini_batches.append(MiniBatch(trained, skipped, len(share) / contexts_per_update))
    return [mini_batch for mini_batch in mini_batches if mini_batch.trained]


def without_zero_advantages(mini_batch: MiniBatch) -> MiniBatch:
    """Also skip each context that has no advantage. With no other term in the loss, the gradient stays the same."""
    idle = [sample for sample in mini_batch.trained if not sample.has_advantage]
    return MiniBatch(
        [sample for sample in mini_batch.trained if sample.has_advantage],
        [*mini_batch.skipped, *idle],
        mini_batch.weight,
    )


def pack_mini_batch(
    mini_batch: MiniBatch,
    denominator: Denominator,
    max_tokens: int,
    rank: int,
    num_ranks: int,
    device: torch.device,
    constant: int = 1,
    padded: bool = False,
) -> list[MicroBatch]:
    """Return this rank's micro-batches of a mini-batch. A context longer than `max_tokens` gets one to itself.

    The tokens' weights hold the mini-batch's one denominator, so neither packing nor the number of ranks can change
    the gradient. Each pass is a collective, so every rank gets the same number of micro-batches, some perhaps empty.
    """
    every_sample = (*mini_batch.trained, *mini_batch.skipped)
    counts = [len(sample.context.logprobs) for sample in every_sample if sample.context.logprobs]
    total = len(counts) * constant if denominator == "constant" else sum(counts)
    samples = [sample for sample in mini_batch.trained if sample.context.logprobs]
    samples.sort(key=lambda sample: -len(_inputs(sample.context)) if padded else _inputs(sample.context))
    sizes = [len(sample.context.logprobs) * len(counts) if denominator == "contexts" else total for sample in samples]
    weights = [mini_batch.weight / size for size in sizes]
    cuts = _cut(samples, max_tokens, num_ranks, padded)
    return [make_micro_batch(samples[cut], weights[cut], device, padded) for cut in cuts[rank::num_ranks]]


def repack(samples: Sequence[Sample], max_tokens: int, device: torch.device, padded: bool) -> list[MicroBatch]:
    """Pack some of this rank's samples, in order, for a pass with no loss. All ranks get as many micro-batches."""
    counts = [0] * dist.get_world_size()
    dist.all_gather_object(counts, len(_cut(samples, max_tokens, 1, padded)))
    return [
        make_micro_batch(samples[cut], [0.0] * len(samples[cut]), device, padded)
        for cut in _cut(samples, max_tokens, max(counts), padded)
    ]


def make_micro_batch(
    samples: Sequence[Sample], weights: Sequence[float], device: torch.device, padded: bool = False
) -> MicroBatch:
    """Pack samples, which share the most if they are sorted. Each sampled token gets its sample's weight."""
    contexts = [sample.context for sample in samples]
    inputs = list(map(_inputs, contexts)) or [[0, 0]]  # A single token would be compiled anew.
    tree = PrefixTree(inputs, [0] * len(inputs) if padded else shared_lengths(inputs), device)
    lengths = [context.reply_lengths() for context in contexts]
    counts = torch.tensor(list(itertools.chain.from_iterable(lengths)), dtype=torch.long)

    def at_sampled(rows: Sequence[list[int]]) -> list[int]:
        picked = (itertools.compress(row, context.loss_mask[1:]) for row, context in zip(rows, contexts, strict=False))
        return list(itertools.chain.from_iterable(picked))

    def indices(values: Sequence[object]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=device)

    def by_token(values: Sequence[float | tuple[float, ...]]) -> Tensor:
        """Expand a value for each sample, or for each of its replies, to a value for each sampled token."""
        pairs = zip(values, lengths, strict=True)
        by_reply = [
            one for value, replies in pairs for one in (value if isinstance(value, tuple) else [value] * len(replies))
        ]
        return torch.tensor(by_reply, dtype=torch.float32).repeat_interleave(counts).to(device)

    targets = at_sampled([context.token_ids[1:] for context in contexts])
    pairs = list(zip(at_sampled(tree.paths), targets, strict=True))
    distinct = {pair: row for row, pair in enumerate(dict.fromkeys(pairs))}
    return MicroBatch(
        samples=samples,
        tree=tree,
        predictions=indices([[pair[side] for pair in distinct] for side in (0, 1)]),
        prediction_of=indices([distinct[pair] for pair in pairs]),
        targets=indices(targets),
        advantages=by_token([sample.advantage for sample in samples]),
        replies=by_token([tuple(range(len(replies))) for replies in lengths]).long(),
        sampler_logprobs=torch.tensor([value for context in contexts for value in context.logprobs], device=device),
        weights=by_token(weights),
    )


def largest_micro_batch(max_tokens: int, context_tokens: int, device: torch.device) -> MicroBatch:
    """Build the micro-batch that needs the most memory: full, and of short contexts that share all that they may."""
    length = min(context_tokens, 1024)
    ending = max(length // KEYS_PER_TOKEN, 1)
    rest = max(max_tokens, context_tokens) - length
    samples = []
    for row in range(1 + (rest // ending if length - ending >= MIN_SHARED else rest // length)):
        token_ids = [0] * (length - ending) + [row % 2] * (ending + 1)
        sampled = 1 if row else min(length, 1024)
        samples.append(Sample(Context(token_ids, [False] * (length + 1 - sampled) + [True] * sampled, [0.0] * sampled)))
    return make_micro_batch(samples, [0.0] * len(samples), device)


def largest_padded_batch(max_tokens: int, context_tokens: int, device: torch.device) -> MicroBatch:
    """Build the padded micro-batch that needs the most memory: full, with long rows and the most sampled tokens."""
    rows = math.ceil(max_tokens / context_tokens)
    length = max_tokens // rows if rows > 1 else context_tokens
    sampled = max(length // _TOKENS_PER_PREDICTION, min(length, 1024) // rows, 1)
    context = Context([0] * (length + 1), [False] * (length + 1 - sampled) + [True] * sampled, [0.0] * sampled)
    return make_micro_batch([Sample(context)] * rows, [0.0] * rows, device, padded=True)


def _is_tied(group: Sequence[Sample]) -> bool:
    return not any(sample.has_advantage for sample in group)


def _inputs(context: Context) -> list[int]:
    """Return the tokens before the last sampled one. Nothing is predicted from the rest."""
    return context.token_ids[: -1 - context.loss_mask[::-1].index(True)]


def _cut(ordered: Sequence[Sample], max_tokens: int, num_ranks: int, padded: bool) -> list[slice]:
    """Cut sorted samples into the fewest micro-batches that fit and that the ranks can share equally.

    The cost of the dearest one is made as small as it can be, because the ranks wait for each other at every pass.
    """
    inputs = [_inputs(sample.context) for sample in ordered]
    lengths, shared = list(map(len, inputs)), shared_lengths(inputs)

    def size_and_cost(row: int, first: int) -> tuple[int, int]:
        """Return what a sample adds to the micro-batch that starts at `first`."""
        if padded:
            size = max(lengths[first], _TOKENS_PER_PREDICTION * len(ordered[row].context.logprobs))
            return size, size
        length, num_shared = lengths[row], shared[row] if row > first else 0
        size = max(length - num_shared, length // KEYS_PER_TOKEN)
        return size, size + (length**2 - num_shared**2) // (2 * _PAIRS_PER_TOKEN)

    def starts(max_cost: int) -> list[int]:
        found: list[int] = []
        first = batch_size = batch_cost = 0
        for row, length in enumerate(lengths):
            size, cost = size_and_cost(row, first)
            batch_size, batch_cost = batch_size + size, batch_cost + cost
            is_too_short = padded and length < _MIN_FILL * lengths[first]
            if not found or is_too_short or batch_size > max_tokens or batch_cost > max_cost:
                first = row
                found.append(row)
                batch_size, batch_cost = size_and_cost(row, row)
        return found

    whole = 2 * sum(size_and_cost(row, row)[1] for row in range(len(ordered)))  # More than any micro-batch costs.
    num_micro_batches = max(math.ceil(len(starts(whole)) / num_ranks), 1) * num_ranks
    bounds = starts(bisect.bisect_left(range(whole), True, key=lambda cost: len(starts(cost)) <= num_micro_batches))
    bounds += [len(ordered)] * (num_micro_batches + 1 - len(bounds))
    return [slice(*pair) for pair in itertools.pairwise(bounds)]
