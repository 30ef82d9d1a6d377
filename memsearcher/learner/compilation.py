"""torch.compile, which fuses the elementwise work between a layer's matrix products into a few kernels."""

import functools
import logging
from collections.abc import Callable
from typing import Any, Literal

import torch

from memsearcher.learner.model import layers_of
from memsearcher.utils.errors import UserError
from memsearcher.utils.hub import first_line

log = logging.getLogger(__name__)

_TESTED_MODELS = ("llama", "qwen2", "qwen3")
_MIN_PARAMETERS = 10**9  # A smaller model waits for Python rather than for the GPU's memory.


def should_compile(setting: bool | Literal["auto"], causal: Any, device: torch.device, is_packed: bool) -> bool:
    """Settle `learner.compile`. With `auto`, that is where it is known to be right and to repay its time."""
    if setting == "auto":
        is_tested = is_packed and causal.config.model_type in _TESTED_MODELS
        if not (is_tested and device.type == "cuda" and causal.num_parameters() >= _MIN_PARAMETERS):
            return False
    elif not setting:
        return False
    try:
        fused(_add_one)(torch.zeros(2, device=device))
    except Exception as error:  # It needs a C compiler and Python's headers, and on a GPU a card that Triton supports.
        cause = f"torch.compile does not work on this machine ({first_line(error):.200})"
        if setting != "auto":
            raise UserError(f"{cause}. Install a C++ compiler, or set learner.compile=false.") from error
        log.warning("%s, so learning is slower. It needs a C compiler and Python's headers.", cause)
        return False
    return True


def compile_layers(causal: Any) -> None:
    """Compile each layer. They share their code, so it is compiled once, and FSDP2's hooks stay outside."""
    for layer in layers_of(causal.get_decoder()):
        layer.forward = torch.compile(layer.forward, dynamic=True)


@functools.cache
def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function compiled for tensors of any size."""
    return torch.compile(function, dynamic=True)


def _add_one(values: torch.Tensor) -> torch.Tensor:
    return values + 1
