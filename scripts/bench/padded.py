"""A hybrid model's learning phase in padded batches, beside one context a pass. step.py includes these figures."""

import gc
import random
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
from learner import EXACT, Groups, make_groups
from paper_shape import DEVICE, PRECISION
from transformers import AutoConfig, AutoModelForCausalLM

from memsearcher.algorithm.group import Sample
from memsearcher.core.trajectory import Context
from memsearcher.learner.learner import Learner
from memsearcher.learner.settings import LearnerSettings, Precision

FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim vocab_size".split()
# Qwen3.5's design: three Gated DeltaNet layers to each one of attention. The GPU's has 0.75B parameters.
SHAPES = {"cpu": (256, 896, 4, 4, 64, 8192), "cuda": (1024, 3584, 24, 8, 256, 248_320)}
LINEAR_HEADS = {"cpu": (4, 64), "cuda": (16, 128)}  # Their number and their width.
PASS_TOKENS = {"cpu": 2048, "cuda": 16_384}


def write_hybrid(folder: Path) -> Path:
    fields = dict(zip(FIELDS, SHAPES[DEVICE], strict=True))
    heads, width = LINEAR_HEADS[DEVICE]
    for part in ("key", "value"):
        fields |= {f"linear_num_{part}_heads": heads, f"linear_{part}_head_dim": width}
    config = AutoConfig.for_model("qwen3_5_text", **fields, num_key_value_heads=2, tie_word_embeddings=True)
    torch.manual_seed(0)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=getattr(torch, PRECISION)).save_pretrained(folder)
    return folder


def laptop_groups(vocabulary: int) -> Groups:
    """Return 4 questions' contexts with the lengths of `recipe=laptop`: two searches and an answer a trajectory."""
    rng = random.Random(0)

    def context(searches: bool) -> Context:
        result = Context()
        for given, sampled in [((30, 70), (25, 40)), ((60, 220), (5, 20))] if searches else [((30, 70), (5, 12))]:
            result.add_input(rng.choices(range(vocabulary), k=rng.randint(*given)))
            reply = rng.choices(range(vocabulary), k=rng.randint(*sampled))
            result.add_sampled(reply, [0.0] * len(reply))
        return result

    advantages = [[rng.gauss(0, 1) for _ in range(8)] for _ in range(4)]
    return [[Sample(context(turn < 2), one) for one in group for turn in range(3)] for group in advantages]


def timed(model: Path, groups: Groups, precision: Precision) -> tuple[float, torch.Tensor]:
    """Return the median seconds of three phases after a first, and the gradient. It is never applied."""
    settings = LearnerSettings(0.0, 0.01, 1e9, 10**6, PASS_TOKENS[DEVICE], "auto", 3)
    learner = Learner(model, settings, DEVICE, precision, with_reference=True)
    assert learner.packing_problem, "This model must be one that cannot be packed."
    learner.profile_memory(max(len(sample.context.token_ids) for group in groups for sample in group))
    gradient = []
    with learner.optimizer.register_step_pre_hook(
        lambda *_: gradient.extend(weight.grad.to_local().flatten().cpu() for weight in learner.policy.parameters())
    ):
        learner.update(groups, EXACT, 1.0)
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        learner.update(groups, EXACT, 1.0)
        seconds.append(time.perf_counter() - started)
    return median(seconds), torch.cat(gradient)


def measure(scratch: Path, precision: Precision) -> dict[str, float]:
    model, vocabulary = write_hybrid(scratch / "hybrid"), SHAPES[DEVICE][-1]
    groups = make_groups(2, vocabulary, ties=False) if DEVICE == "cuda" else laptop_groups(vocabulary)
    gc.collect()  # FSDP2's hooks keep an earlier learner alive.
    padded_seconds, gradient = timed(model, groups, precision)
    gc.collect()
    with patch("memsearcher.learner.learner.padding_problem", return_value="it is the baseline"):
        plain_seconds, expected = timed(model, groups, precision)
    return {
        "padded_seconds": padded_seconds,
        "plain_seconds": plain_seconds,
        "padded_speedup": plain_seconds / padded_seconds,
        "padded_gradient_error": ((gradient - expected).double().norm() / expected.double().norm()).item(),
    }
