"""Opening a model folder in this process, with the best engine that is installed."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from memsearcher.agent.interfaces import Sampler
from memsearcher.errors import UserError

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


class LocalSampler(Sampler, Protocol):
    async def load_weights(self, folder: Path) -> None:
        """Replace the weights in place with the safetensors in `folder`. No request may be running."""
        ...

    def close(self) -> None: ...


GET_GPU_PACKAGES = (
    "On a GPU node, use the environment that `bash train.sh` makes (`source .venv-gpu/bin/activate`), "
    "or run `pip install -r requirements-gpu.txt` in a new one."
)


def choose_engine(engine: Engine) -> Engine:
    installed = importlib.util.find_spec("vllm") is not None  # Not by package metadata: builds differ in name.
    if engine == "vllm" and not installed:
        raise UserError(f"vLLM is not installed. {GET_GPU_PACKAGES} Elsewhere, choose the transformers engine.")
    return ("vllm" if installed else "transformers") if engine == "auto" else engine


def open_sampler(settings: EngineSettings) -> LocalSampler:
    if choose_engine(settings.engine) == "vllm":
        from memsearcher.samplers.vllm import VLLMSampler

        return VLLMSampler(settings)
    from memsearcher.samplers.transformers import TransformersSampler

    return TransformersSampler(settings)
