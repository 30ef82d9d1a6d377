"""Attention over a prefix tree, segment by segment. No mask over the whole pack is ever built."""

import functools
import itertools
import logging
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from memsearcher.errors import UserError
from memsearcher.learning.tree import PrefixTree

log = logging.getLogger(__name__)

TREE_ATTENTION = "memsearcher_tree"

_BLOCK = 256  # Queries in one masked call. SDPA computes even what a mask hides, so small blocks waste less.


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    tree: PrefixTree,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, dim] in and [1, tokens, heads, dim] out, as transformers expects."""
    window, longest = options.get("sliding_window"), max(keys for _, keys in tree.shapes)
    if (window and window < longest) or options.get("softcap") or options.get("s_aux") is not None:
        raise UserError("This model's attention has a window, a soft cap or sinks. Train a Qwen2, Qwen3 or Llama.")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, dim]
    if tree.key_places is not None:  # Through float32, in which a shared token's many gradients are then summed.
        key, value = (tensor.float().index_select(0, tree.key_places).to(query.dtype) for tensor in (key, value))
    fused = query.is_cuda and query.dtype == torch.bfloat16 and varlen_works(query.device)
    return (_varlen if fused else _sdpa)(query, key, value, tree, scaling)[None], None


def _sdpa(query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, scaling: float | None) -> Tensor:
    """Each run of segments of one shape is a batch."""
    attend = functools.partial(scaled_dot_product_attention, scale=scaling, enable_gqa=True)
    runs = [(len(list(equal)), *shape) for shape, equal in itertools.groupby(tree.shapes)]
    query_sizes, key_sizes = ([run[0] * run[side] for run in runs] for side in (1, 2))
    longest = max(keys for _, keys in tree.shapes)
    height = min(_BLOCK, longest)
    causal = query.new_full((height, longest), -torch.inf).triu_(longest - height + 1)  # Aligned at the lower right.

    outputs = []
    parts = zip(runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True)
    for (count, queries, keys), *inputs in parts:
        q, k, v = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in inputs)  # [count, heads, length, dim]
        if queries == keys:
            blocks = [attend(q, k, v, is_causal=True)]
        else:
            blocks, seen = [], keys - queries
            for block in q.split(_BLOCK, dim=2):
                seen += block.shape[2]
                blocks.append(attend(block, k[:, :, :seen], v[:, :, :seen], causal[-block.shape[2] :, -seen:]))
        outputs.append(torch.cat([block.transpose(1, 2) for block in blocks], dim=1).flatten(0, 1))
    return torch.cat(outputs)


def _varlen(query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, scaling: float | None) -> Any:
    """One call to torch's FlashAttention kernel for all the segments."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = (tree.query_bounds, tree.key_bounds, *map(max, zip(*tree.shapes, strict=True)))
    return varlen_attn(query, key, value, *bounds, scale=scaling, window_size=(-1, 0), enable_gqa=True)


@functools.cache
@torch.no_grad()
def varlen_works(device: torch.device) -> bool:
    """Its causal mask must be aligned at the lower right, which torch does not promise. So it is tried once."""
    tree = PrefixTree([[0] * 40, [0] * 24 + [1] * 40], [0, 24], device)
    rng = torch.Generator().manual_seed(0)
    shapes = [(80, 4, 64), (104, 2, 64), (104, 2, 64)]
    query, key, value = (torch.randn(shape, generator=rng).to(device, torch.bfloat16) for shape in shapes)
    try:
        torch.testing.assert_close(*(f(query, key, value, tree, None) for f in (_varlen, _sdpa)), atol=0.05, rtol=0)
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        log.warning("Attention will use SDPA, which is slower, because varlen_attn failed its check: %.200r", error)
        return False
    return True


AttentionInterface.register(TREE_ATTENTION, tree_attention)
