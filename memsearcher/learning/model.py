"""A Hugging Face model sharded by FSDP2, and its log-probabilities on a pack."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from memsearcher.learning.attention import PACKED_ATTENTION
from memsearcher.learning.packing import Pack


def load_sharded(folder: Path, device: torch.device, stored: torch.dtype, computed: torch.dtype) -> Any:
    """Each layer is widened to `stored` only as it is sharded, so no rank ever holds a whole float32 copy."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", attn_implementation=PACKED_ATTENTION)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=computed, reduce_dtype=torch.float32)
    layers = [module for module in model.modules() if type(module).__name__ in model._no_split_modules]
    for module in [*layers, model]:
        for parameter in module.parameters():
            if not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(stored)
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def token_logprobs(model: Any, pack: Pack, temperature: float) -> tuple[Tensor, Tensor]:
    """The sampled tokens' log-probabilities [L], and the whole distributions that they come from [L, vocabulary]."""
    logits = model(
        input_ids=pack.token_ids[None],
        position_ids=pack.position_ids[None],
        context_lengths=pack.lengths,
        logits_to_keep=pack.loss_positions - 1,  # A token is predicted from the position before it.
        use_cache=False,
    ).logits[0]
    distributions = (logits.float() / temperature).log_softmax(dim=-1)
    return distributions.gather(-1, pack.token_ids[pack.loss_positions, None]).squeeze(-1), distributions


@torch.no_grad()
def fixed_logprobs(model: Any, packs: list[Pack], temperature: float) -> list[Tensor]:
    """Log-probabilities without a gradient, as the old policy and the reference give them."""
    logprobs = [token_logprobs(model, pack, temperature)[0] for pack in packs]
    model.reshard()  # With no backward pass to follow, FSDP2 would leave the root's parameters gathered.
    return logprobs


def entropy(distributions: Tensor) -> Tensor:
    """[L, vocabulary] log-probabilities to [L]."""
    return -(distributions.exp() * distributions).sum(dim=-1)
