"""Causal attention within each context of a pack. No mask over the whole pack is ever built."""

import functools
import importlib.util
import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from memsearcher.errors import UserError

PACKED_ATTENTION = "memsearcher_packed"


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    context_lengths: list[int],
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """[1, heads, tokens, dim] in and [1, tokens, heads, dim] out, as transformers expects."""
    window = options.get("sliding_window")
    if (window and window < max(context_lengths)) or options.get("softcap") or options.get("s_aux") is not None:
        raise UserError("This model's attention has a window, a soft cap or sinks. Train a Qwen2, Qwen3 or Llama.")
    if query.is_cuda and query.dtype == torch.bfloat16 and _has_flash_attn():
        return _flash_attention(query, key, value, context_lengths, scaling), None
    return _sdpa(query, key, value, context_lengths, scaling), None


def _sdpa(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scaling: float | None) -> Tensor:
    """One call for each run of equally long contexts, as a batch. Packs are sorted by length."""
    runs = [(len(list(equal)), length) for length, equal in itertools.groupby(lengths)]
    sizes = [count * length for count, length in runs]
    outputs = []
    for run, *inputs in zip(runs, *(t[0].transpose(0, 1).split(sizes) for t in (query, key, value)), strict=True):
        q, k, v = (tensor.unflatten(0, run).transpose(1, 2) for tensor in inputs)  # [contexts, heads, length, dim]
        output = scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs)[None]


@functools.cache
def _has_flash_attn() -> bool:
    return importlib.util.find_spec("flash_attn") is not None


def _flash_attention(query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scaling: float | None) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    bounds = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=query.device)
    inputs = (tensor[0].transpose(0, 1) for tensor in (query, key, value))  # [tokens, heads, dim]
    longest = max(lengths)
    output: Tensor = flash_attn_varlen_func(
        *inputs, bounds, bounds, longest, longest, softmax_scale=scaling, causal=True
    )
    return output[None]


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
