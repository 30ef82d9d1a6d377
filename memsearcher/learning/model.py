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

from memsearcher.errors import UserError
from memsearcher.learning.attention import TREE_ATTENTION
from memsearcher.learning.head import ChunkedHead
from memsearcher.learning.packing import Pack
from memsearcher.learning.tree import PrefixTree

_CHANGE_THE_LOGITS = ("final_logit_softcapping", "logit_scale", "logits_scaling")


class Scorer(torch.nn.Module):
    """A causal model with our head in place of its own. The weights keep their names."""

    def __init__(self, causal: Any) -> None:
        super().__init__()
        if not hasattr(causal, "model") or causal.lm_head.bias is not None or _changes_logits(causal.config):
            raise UserError("This model's output head is not a plain matrix. Train a Qwen2, Qwen3 or Llama.")
        self.model, self.lm_head = causal.model, causal.lm_head

    def forward(self, tree: PrefixTree, places: Tensor, targets: Tensor, temperature: float) -> Any:
        states = self.model(
            input_ids=tree.token_ids[None], position_ids=tree.position_ids[None], tree=tree, use_cache=False
        ).last_hidden_state[0]
        head: Any = ChunkedHead
        return head.apply(states.index_select(0, places), self.lm_head.weight, targets, temperature)


def load_model(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype="auto", attn_implementation=TREE_ATTENTION)


def shard(model: Any, device: torch.device, computed: torch.dtype) -> Any:
    """Trained weights are float32. Each layer is widened as it is sharded, so no rank holds a whole float32 copy."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=computed, reduce_dtype=torch.float32)
    layers = [module for module in model.modules() if type(module).__name__ in model.model._no_split_modules]
    for module in [*layers, model]:
        for parameter in module.parameters():
            if not isinstance(parameter, DTensor):
                parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else computed)
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def token_logprobs(model: Any, pack: Pack, temperature: float) -> tuple[Tensor, Tensor]:
    """The sampled tokens' log-probabilities, and the entropies of the distributions that they come from: [L] each."""
    logprobs, entropy = model(pack.tree, pack.places, pack.targets, temperature)
    return logprobs, entropy


@torch.no_grad()
def fixed_logprobs(model: Any, packs: list[Pack], temperature: float) -> list[Tensor]:
    """Log-probabilities without a gradient, as the old policy and the reference give them."""
    logprobs = [token_logprobs(model, pack, temperature)[0] for pack in packs]
    model.reshard()  # With no backward pass to follow, FSDP2 would leave the root's parameters gathered.
    return logprobs


def _changes_logits(config: Any) -> bool:
    return any(getattr(config, name, None) not in (None, 1) for name in _CHANGE_THE_LOGITS)
