"""LoRA through peft: adding adapters, switching them off, and folding them into plain weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

_NAME = "default"
_BASE, _DOWN, _UP = ".base_layer.", f".lora_A.{_NAME}.", f".lora_B.{_NAME}."


def add_adapters(model: Any, rank: int, alpha: int, seed: int) -> None:
    """To every linear layer but the head. All else is frozen."""
    from peft import LoraConfig, inject_adapter_in_model

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear"), model, _NAME)


@contextmanager
def adapters_off(model: Any) -> Iterator[Any]:
    """By their scale. peft's own switch also freezes them, and FSDP2 would remember that."""
    layers = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.set_scale(_NAME, 0.0)
    try:
        yield model
    finally:
        for layer in layers:
            layer.set_scale(_NAME, 1.0)


def plain_names(weights: Mapping[str, Tensor]) -> dict[str, str]:
    """From each weight's name in the model without adapters to its name among `weights`."""
    return {name.replace(_BASE, "."): name for name in weights if _DOWN not in name and _UP not in name}


def plain_weights(weights: Mapping[str, Tensor], scaling: float, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Whole weights, one at a time, with any adapter folded in. For shards, this is collective."""

    def whole(name: str, dtype: torch.dtype) -> Tensor:
        weight = weights[name].detach().to(dtype)
        return weight.full_tensor() if isinstance(weight, DTensor) else weight

    for plain, name in plain_names(weights).items():
        if name.endswith(f"{_BASE}weight"):
            base, down, up = (whole(name.replace(_BASE, part), torch.float32) for part in (_BASE, _DOWN, _UP))
            yield plain, base.addmm(up, down, alpha=scaling).to(dtype)
        else:
            yield plain, whole(name, dtype)
