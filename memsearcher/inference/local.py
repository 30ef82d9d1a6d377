"""Opening a model folder in this process, with the best engine that is installed."""

import importlib.util
from pathlib import Path
from typing import Protocol

from memsearcher.agent.interfaces import Sampler
from memsearcher.inference.settings import Engine, EngineSettings
from memsearcher.utils.errors import UserError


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
        from memsearcher.inference.vllm import VLLMSampler

        return VLLMSampler(settings)
    from memsearcher.inference.transformers import TransformersSampler

    return TransformersSampler(settings)
