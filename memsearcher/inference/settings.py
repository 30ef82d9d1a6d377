"""What an engine on this machine is started with."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Engine = Literal["auto", "vllm", "transformers"]


@dataclass(frozen=True)
class EngineSettings:
    """`configs/train.yaml` explains the fields that a recipe can set."""

    model: Path
    engine: Engine
    device: str
    precision: str
    max_context_tokens: int
    temperature: float = 1.0
    tensor_parallel: int = 1
    gpu_memory_share: float = 0.8
    cpu_cache_gib: float = 2.0
    weight_transfer: Literal["ipc", "nccl"] | None = None
