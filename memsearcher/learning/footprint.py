"""What a learner needs in memory and on disk, estimated from the model's config alone."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from memsearcher.learning.head import CHUNK
from memsearcher.learning.settings import LearnerSettings, Precision


@dataclass(frozen=True)
class Footprint:
    """In bytes. The first two are for one rank."""

    resting: float  # Between steps: weights, optimiser state and the reference model.
    learning: float  # At the peak of a pass.
    sampler: float  # One engine's weights, and the KV cache of one longest context.
    checkpoint: float


def estimate(
    folder: Path, settings: LearnerSettings, precision: Precision, ranks: int, with_reference: bool, context_tokens: int
) -> Footprint:
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    size, layers = getattr(torch, precision).itemsize, model.model.layers
    total, layer = (sum(own.numel() for own in part.parameters()) for part in (model, layers[0]))
    outer = total - len(layers) * layer  # The embeddings and the head, which stay gathered for a whole pass.

    if settings.lora_rank:
        linears = (own for own in layers.modules() if isinstance(own, torch.nn.Linear))
        trained, frozen = sum(settings.lora_rank * (own.in_features + own.out_features) for own in linears), total
        whole_gradients = 0
    else:
        trained, frozen = total, total * with_reference
        whole_gradients = (size + 8) * outer + 2 * (size + 4) * layer  # Before they are widened and scattered.
    resting = (12 * trained + size * frozen) / ranks  # A float32 weight and Adam's two moments.

    width, tokens = config.hidden_size, max(settings.micro_batch_tokens, context_tokens)
    in_a_layer = tokens * (size * (4 * config.intermediate_size + 10 * width) + 8 * width)
    kept = tokens * size * width if settings.activation_checkpointing else in_a_layer
    activations = len(layers) * kept + 1.5 * in_a_layer + 3 * 4 * CHUNK * config.vocab_size
    learning = resting + 4 * trained / ranks + size * (outer + 2 * layer) + whole_gradients + activations

    head_dim = getattr(config, "head_dim", None) or width // config.num_attention_heads
    cache = 2 * len(layers) * config.num_key_value_heads * head_dim * context_tokens
    checkpoint = 12 * trained + size * total * bool(settings.lora_rank)
    return Footprint(resting, learning, size * (total + cache), checkpoint)
