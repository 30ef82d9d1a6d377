"""torch.compile, which fuses the elementwise work between a layer's matrix products into a few kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from memsearcher.learner.model import layers_of
from memsearcher.utils.errors import UserError
from memsearcher.utils.hub import first_line


def compile_layers(causal: Any, device: torch.device) -> None:
    """Compile each layer. They share their code, so it is compiled once, and FSDP2's hooks stay outside."""
    try:
        fused(_add_one)(torch.zeros(2, device=device))
    except Exception as error:  # Each missing tool fails in its own way, and only in the first pass.
        raise UserError(
            f"torch.compile does not work on this machine ({first_line(error):.200}). "
            "Install a C++ compiler and Python's headers, or set learner.compile=false."
        ) from error
    for layer in layers_of(causal.get_decoder()):
        layer.forward = torch.compile(layer.forward, dynamic=True)


@functools.cache
def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function compiled for tensors of any size."""
    return torch.compile(function, dynamic=True)


def _add_one(values: torch.Tensor) -> torch.Tensor:
    return values + 1
