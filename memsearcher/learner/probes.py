"""Finding out whether packing or padding would change a model's log-probabilities."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from memsearcher.algorithm.group import Sample
from memsearcher.core.trajectory import Context
from memsearcher.learner.model import layers_of, load_model
from memsearcher.learner.packing import make_micro_batch
from memsearcher.learner.scorers import PackedScorer, PaddedScorer, Scorer, token_logprobs
from memsearcher.learner.tree import MIN_SHARED
from memsearcher.utils.hub import context_window

_NOISE_FACTOR, _LEAST_NOISE = 20, 1e-6  # The paths agree if they differ by less than so many times the noise.


def packing_problem(folder: Path, device: torch.device) -> str | None:
    """Return why the packed path is wrong for this model, or None."""
    return _window_problem(folder) or _position_problem(folder) or _disagreement(PackedScorer, folder, device)


def padding_problem(folder: Path, device: torch.device) -> str | None:
    """Return why the padded path is wrong for this model, or None."""
    return _position_problem(folder) or _disagreement(PaddedScorer, folder, device)


# The next two find what short test contexts would not reveal.


def _window_problem(folder: Path) -> str | None:
    config = _text_config(folder)
    longest = max(getattr(config, "max_position_embeddings", math.inf), context_window(folder) or 0)
    for name in ("sliding_window", "attention_chunk_size", "index_topk"):
        if 0 < (getattr(config, name, None) or 0) < longest:
            return f"its attention has a {name} of {getattr(config, name)}"
    return None


def _position_problem(folder: Path) -> str | None:
    rope = getattr(_text_config(folder), "rope_parameters", None) or {}
    by_kind_of_layer = [part for part in rope.values() if isinstance(part, dict)]
    if any(part.get("rope_type") in ("dynamic", "longrope") for part in (rope, *by_kind_of_layer)):
        return "its positions are scaled by the length of the context"
    return None


def _text_config(folder: Path) -> Any:
    return AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()


@torch.no_grad()
def _disagreement(scorer: type[Scorer], folder: Path, device: torch.device) -> str | None:
    """Score a few contexts in float32, one at a time and then together with `scorer`. Return what differs, or None."""
    causal = load_model(folder)
    if scorer is PackedScorer and getattr(causal.get_output_embeddings(), "bias", None) is not None:
        return "its head has a bias"  # It may be 0 now, but it is to be trained.
    rng = torch.Generator().manual_seed(0)
    vocabulary = causal.config.get_text_config().vocab_size
    first, other = torch.randint(vocabulary, (2, MIN_SHARED + 8), generator=rng).tolist()
    rows = [first, first[:MIN_SHARED] + other[:8], other[:-5]]
    samples = [Sample(Context(row, [False] + [True] * (len(row) - 1), [0.0] * (len(row) - 1))) for row in rows]

    def score(model: Scorer, samples: list[Sample]) -> Tensor:
        micro_batch = make_micro_batch(samples, [1.0] * len(samples), device, padded=scorer is PaddedScorer)
        return token_logprobs(model, micro_batch, 1.0)[0]

    plain = Scorer(_in_float32(causal, device))
    expected = torch.cat([score(plain, [sample]) for sample in samples])
    # How much rounding matters differs by model, a thousandfold. To see it, the products' last bits are shaken.
    for module in causal.modules():
        if type(module) is torch.nn.Linear:
            module.register_forward_hook(
                lambda _, __, out: out * (1 + 2e-7 * torch.randn(out.shape, generator=rng).to(out))
            )
    again = score(plain, samples[:1])
    noise = (again - expected[: len(again)]).abs().max().clamp(min=_LEAST_NOISE)
    del causal, plain
    try:
        fast = scorer(_in_float32(load_model(folder, scorer.attention), device))
        error = (score(fast, samples) - expected).abs().max()
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Models fail on a foreign attention in every way, and each means the same.
        return f"it fails with {failure!r:.120}"
    return None if error < _NOISE_FACTOR * noise else f"its log-probabilities differ by up to {error:.2g}"


def _in_float32(causal: Any, device: torch.device) -> Any:
    """Make the model compute in float32, widening each layer only while it runs so that any model fits."""
    originals: dict[Tensor, Tensor] = {}

    def widen(layer: torch.nn.Module, *_: Any) -> None:
        for parameter in layer.parameters():
            originals[parameter], parameter.data = parameter.data, parameter.data.to(device).float()

    def restore(*_: Any) -> None:
        for parameter, stored in originals.items():
            parameter.data = stored
        originals.clear()

    layers = layers_of(causal)
    for layer in layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(restore)
    in_layers = {weight for layer in layers for weight in layer.parameters()}
    for tensor in {*causal.parameters(), *causal.buffers()} - in_layers:
        tensor.data = tensor.data.to(device, torch.float32 if tensor.is_floating_point() else tensor.dtype)
    return causal
