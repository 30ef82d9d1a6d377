"""Opening a model folder in this process: its chat format, and the best engine that is installed."""

import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from memsearcher.agent.chat import Chat
from memsearcher.agent.interfaces import Sampler
from memsearcher.agent.protocol import Protocol as AgentProtocol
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


def choose_engine(engine: Engine) -> Engine:
    installed = importlib.util.find_spec("vllm") is not None  # Not by package metadata: builds differ in name.
    if engine == "vllm" and not installed:
        raise UserError(
            "vLLM is not installed. On a GPU node run `pip install -r requirements-gpu.txt`; "
            "elsewhere choose the transformers engine."
        )
    return ("vllm" if installed else "transformers") if engine == "auto" else engine


def open_sampler(settings: EngineSettings) -> LocalSampler:
    if choose_engine(settings.engine) == "vllm":
        from memsearcher.samplers.vllm import VLLMSampler

        return VLLMSampler(settings)
    from memsearcher.samplers.transformers import TransformersSampler

    return TransformersSampler(settings)


def load_chat(model: Path, protocol: AgentProtocol) -> Chat:
    """Reads no weights, so it also serves to check a model before anything slow starts."""
    from jinja2 import TemplateError
    from transformers import AutoTokenizer

    if not any(model.glob("*.safetensors")):
        raise UserError(f"{model} has no safetensors weights. Give a complete Hugging Face model folder.")
    if not any(model.glob("tokenizer*")):
        raise UserError(f"{model} has no tokenizer. Copy the start model's tokenizer files into it.")
    tokenizer: Any = AutoTokenizer.from_pretrained(model)
    if not tokenizer.chat_template:
        raise UserError(f"{model} has no chat template. Use an instruction-tuned model, or add chat_template.jinja.")
    stop_ids = _read_json(model / "generation_config.json").get("eos_token_id") or []
    try:
        chat = Chat(tokenizer, protocol, stop_ids if isinstance(stop_ids, list) else [stop_ids])
    except TemplateError as error:
        raise UserError(
            f"The chat template of {model} refuses the protocol's messages ({error}). "
            "If it has no system role, move the protocol's system text into its user text."
        ) from error
    positions = _read_json(model / "config.json").get("max_position_embeddings")
    if positions and chat.max_context_tokens > positions:
        raise UserError(
            f"The protocol '{protocol.name}' allows contexts of {chat.max_context_tokens} tokens, but {model} takes "
            f"{positions}. Lower the protocol's max_response_tokens, or use a shorter protocol such as 'brief'."
        )
    return chat


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
