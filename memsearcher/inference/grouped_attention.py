"""Decoding a padded batch. transformers' own SDPA would copy the KV cache for each head that shares it."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

GROUPED_SDPA = "memsearcher_grouped_sdpa"


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """With one new token a row, the heads that share a key are attended as if they were that many queries."""
    rows, heads, queries, _ = query.shape
    if queries > 1 or attention_mask is None or attention_mask.shape[1] > 1 or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    grouped = query.reshape(rows, key.shape[1], -1, query.shape[-1])
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if query.is_cpu and query.dtype == torch.bfloat16:  # There SDPA is several times slower for so few queries.
        output = (grouped @ key.mT * scale).masked_fill(~attention_mask, -torch.inf).softmax(dim=-1) @ value
    else:
        output = torch.nn.functional.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=scale)
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(GROUPED_SDPA, _attend)
AttentionMaskInterface.register(GROUPED_SDPA, sdpa_mask)
