"""Attention over a prefix tree, segment by segment. No mask over the whole micro-batch is ever built."""

import functools
import importlib
import inspect
import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from memsearcher.learner.tree import PrefixTree

log = logging.getLogger(__name__)

TREE_ATTENTION = "memsearcher_tree"

Kernel = Callable[[Tensor, Tensor, Tensor, PrefixTree, float | None], Tensor]

# Queries in one masked call. SDPA computes even what a mask hides, so small blocks waste less.
_BLOCK = {"cpu": 64, "cuda": 256}
# torch 2.11 takes grouped heads without being told.
_GROUPED: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}


def tree_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: PrefixTree,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend within the tree, from [1, heads, tokens, dim] to [1, tokens, heads, dim] as transformers expects."""
    if attention_mask is not None or options.get("softcap") or options.get("s_aux") is not None:
        raise NotImplementedError("the attention has a mask of its own, a soft cap or sinks")
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, dim]
    dtype = query.dtype
    attend = choose_kernel(query.device, dtype, *(tensor.shape[1:] for tensor in (query, key, value)))
    if attend is _sdpa and query.device.type == "cpu":  # There it takes a third less time than in bfloat16.
        query = query.float()
    if tree.key_indices is not None:  # Through float32, in which a shared token's many gradients are then summed.
        key, value = (tensor.float().index_select(0, tree.key_indices) for tensor in (key, value))
    key, value = key.to(query.dtype), value.to(query.dtype)
    return attend(query, key, value, tree, scaling).to(dtype)[None], None


def _sdpa(query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, scaling: float | None) -> Tensor:
    """Attend with torch's SDPA, taking each run of segments of one shape as a batch."""
    attend = functools.partial(scaled_dot_product_attention, scale=scaling, enable_gqa=True)
    runs = [(len(list(equal)), *shape) for shape, equal in itertools.groupby(tree.shapes)]
    query_sizes, key_sizes = ([run[0] * run[side] for run in runs] for side in (1, 2))
    longest = max(keys for _, keys in tree.shapes)
    height = min(_BLOCK[query.device.type], longest)
    causal = query.new_full((height, longest), -torch.inf).triu_(longest - height + 1)  # Aligned at the lower right.

    outputs = []
    parts = zip(runs, query.split(query_sizes), key.split(key_sizes), value.split(key_sizes), strict=True)
    for (count, queries, keys), *inputs in parts:
        q, k, v = (tensor.unflatten(0, (count, -1)).transpose(1, 2) for tensor in inputs)  # [count, heads, length, dim]
        if queries == keys:
            blocks = [attend(q, k, v, is_causal=True)]
        else:
            blocks, seen = [], keys - queries
            for block in q.split(height, dim=2):
                seen += block.shape[2]
                blocks.append(attend(block, k[:, :, :seen], v[:, :, :seen], causal[-block.shape[2] :, -seen:]))
        outputs.append(torch.cat([block.transpose(1, 2) for block in blocks], dim=1).flatten(0, 1))
    return torch.cat(outputs)


def _varlen(query: Tensor, key: Tensor, value: Tensor, tree: PrefixTree, scaling: float | None) -> Any:
    """Attend over all the segments in one call to torch's FlashAttention kernel."""
    return varlen.varlen_attn(query, key, value, *tree.bounds, scale=scaling, window_size=(-1, 0), **_GROUPED)


def _flash_attn(package: str) -> Kernel:
    function = importlib.import_module(package).flash_attn_varlen_func
    return lambda q, k, v, tree, scaling: function(q, k, v, *tree.bounds, softmax_scale=scaling, causal=True)


@functools.cache
def choose_kernel(device: torch.device, dtype: torch.dtype, *heads: torch.Size) -> Kernel:
    """Return the attention kernel for queries, keys and values with these [heads, dim]."""
    return fused_kernel(device, heads) if (device.type, dtype) == ("cuda", torch.bfloat16) else _sdpa


def fused_kernel(device: torch.device, heads: tuple[torch.Size, ...]) -> Kernel:
    """Return the fastest kernel that agrees with SDPA. Some reject a card or a head, or misalign the mask."""
    for name in ("flash_attn_interface", "flash_attn", "varlen_attn"):  # FlashAttention 3, 2, and torch's own 2.
        try:
            kernel = _varlen if name == "varlen_attn" else _flash_attn(name)
            torch.testing.assert_close(
                *(_trial(candidate, device, heads) for candidate in (kernel, _sdpa)), atol=0.05, rtol=0
            )
            return kernel
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                log.warning("Attention will not use %s, which failed its check: %.200r", name, error)
    return _sdpa


@torch.no_grad()
def _trial(kernel: Kernel, device: torch.device, heads: tuple[torch.Size, ...]) -> Tensor:
    tree, rng = PrefixTree([[0] * 40, [0] * 24 + [1] * 40], [0, 24], device), torch.Generator().manual_seed(0)
    shapes = ((tokens, *shape) for tokens, shape in zip((80, 104, 104), heads, strict=True))
    query, key, value = (torch.randn(shape, generator=rng).to(device, torch.bfloat16) for shape in shapes)
    return kernel(query, key, value, tree, None)


# Compiled layers call it as it is, because its Python depends on each tree.
AttentionInterface.register(TREE_ATTENTION, torch.compiler.disable(tree_attention))
