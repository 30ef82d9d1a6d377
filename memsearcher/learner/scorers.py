"""A model's log-probabilities on a micro-batch, by the plain, the padded or the packed path."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from memsearcher.learner import head
from memsearcher.learner.attention import TREE_ATTENTION
from memsearcher.learner.packing import MicroBatch
from memsearcher.learner.tree import PrefixTree


class Scorer(torch.nn.Module):
    """The plain path: one context, through the model's own attention and head. The weights keep their names."""

    attention: str | None = None

    def __init__(self, causal: Any, compiled: bool = False) -> None:
        super().__init__()
        self.causal: Any
        self.compiled = compiled
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(causal)[name] for name in shared}, causal=causal)

    def forward(self, tree: PrefixTree, indices: Tensor, targets: Tensor, temperature: float) -> Any:
        chunks = zip(self._logits(tree, indices).split(head.CHUNK), targets.split(head.CHUNK), strict=True)
        parts = [checkpoint(head.scores, *chunk, temperature, use_reentrant=False) for chunk in chunks]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def _logits(self, tree: PrefixTree, indices: Tensor) -> Any:
        if "logits_to_keep" in inspect.signature(self.causal.forward).parameters:
            return self.causal(tree.token_ids[None], use_cache=False, logits_to_keep=indices).logits[0]
        return self.causal(tree.token_ids[None], use_cache=False).logits[0, indices]


class PaddedScorer(Scorer):
    """The padded path: a row for each context. Padding is on the right, where no token sees it, so there is no mask."""

    def _logits(self, tree: PrefixTree, indices: Tensor) -> Any:
        token_ids = pad_sequence(list(tree.token_ids.split([length for length, _ in tree.shapes])), batch_first=True)
        rows = (tree.position_ids == 0).cumsum(dim=0) - 1

        def keep_predictions(_: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
            return inputs[0][rows[indices], tree.position_ids[indices]][None]

        # `logits_to_keep` would take the same columns of every row, and together the rows need most columns.
        with self.causal.get_output_embeddings().register_forward_pre_hook(keep_predictions):
            return self.causal(token_ids, use_cache=False).logits[0]


class PackedScorer(Scorer):
    """The packed path: a prefix tree of contexts, with our attention and our head in place of the model's."""

    attention = TREE_ATTENTION

    def forward(self, tree: PrefixTree, indices: Tensor, targets: Tensor, temperature: float) -> Any:
        states = self.causal.get_decoder()(
            input_ids=tree.token_ids[None], position_ids=tree.position_ids[None], tree=tree, use_cache=False
        ).last_hidden_state[0]
        chunked: Any = head.ChunkedHead
        weight = self.causal.get_output_embeddings().weight
        return chunked.apply(states.index_select(0, indices), weight, targets, temperature, self.compiled)


def token_logprobs(model: Any, micro_batch: MicroBatch, temperature: float) -> tuple[Tensor, Tensor]:
    """Return the sampled tokens' log-probabilities, and the entropies of their distributions: [L] each."""
    logprobs, entropy = model(micro_batch.tree, *micro_batch.predictions, temperature)
    return logprobs.index_select(0, micro_batch.prediction_of), entropy.index_select(0, micro_batch.prediction_of)


@torch.no_grad()
def fixed_logprobs(model: Any, micro_batches: list[MicroBatch], temperature: float) -> list[Tensor]:
    """Return log-probabilities without a gradient, for the old policy and the reference model."""
    logprobs = [token_logprobs(model, micro_batch, temperature)[0] for micro_batch in micro_batches]
    model.reshard()  # With no backward pass to follow, FSDP2 would leave the root's parameters gathered.
    return logprobs
