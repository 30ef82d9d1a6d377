"""step.py on a GPU: Qwen2.5-3B's shape with random weights, on contexts of the paper's lengths."""

import asyncio
import gc
import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from learner import EXACT, Groups, make_groups
from paper_shape import DEVICE, PRECISION, SHAPES, write_model
from utilisation import LEARNING_FLOP, SAMPLING_FLOP, distinct_tokens, matrix_rate

from memsearcher.agent.interfaces import Request, Sampling
from memsearcher.algorithm.group import Sample
from memsearcher.core.trajectory import Context
from memsearcher.inference.local import EngineSettings
from memsearcher.inference.transformers import TransformersSampler
from memsearcher.learner.learner import Learner
from memsearcher.learner.settings import LearnerSettings

PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # Dense bfloat16, from NVIDIA's data sheets.
SHAPE = SHAPES["cuda" if DEVICE == "cuda" else "thin"]
SAMPLED_GROUPS, LEARNT_GROUPS = 2, 8
PASS_TOKENS = 8192
UPDATE_ALONE = replace(EXACT, kl_coef=0.0)


async def sample_again(sampler: TransformersSampler, groups: Groups) -> list[Sample]:
    """Sample each context's action and memory anew, all contexts at once."""

    async def one(seed: int, sample: Sample) -> Sample:
        old, context = sample.context, Context()
        for length in old.reply_lengths():
            done = len(context.token_ids)
            context.add_input(old.token_ids[done : old.loss_mask.index(True, done)])
            request = Request(tuple(context.token_ids), length, frozenset(), Sampling(1.0), seed, may_call=not done)
            reply = await sampler.sample(request)
            context.add_sampled(reply.token_ids, reply.logprobs)
        return Sample(context, sample.advantage)

    return await asyncio.gather(*map(one, range(10**6), (sample for group in groups for sample in group)))


def sampling(model: Path) -> tuple[list[Sample], float]:
    """Return the transformers sampler's contexts, and its distinct tokens a second."""
    sampler = TransformersSampler(EngineSettings(model, "transformers", DEVICE, PRECISION, 4096))
    asyncio.run(sampler.sample(Request((0,) * 32, 2, frozenset(), Sampling(1.0), 0)))
    started = time.perf_counter()
    samples = asyncio.run(sample_again(sampler, make_groups(SAMPLED_GROUPS, SHAPE[-1])))
    return samples, distinct_tokens(samples) / (time.perf_counter() - started)


def learning(learner: Learner, steps: int) -> dict[str, float]:
    """Time optimiser steps, with as few layers recomputed as the card allows."""
    started = time.perf_counter()
    learner.profile_memory(2048)
    groups = make_groups(LEARNT_GROUPS, SHAPE[-1], ties=False)
    learner.update(groups[:1], UPDATE_ALONE, 1.0)
    figures = {"warm_up_seconds": time.perf_counter() - started, "recomputed": learner.recomputation.count}
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        figures["grad_norm"] = learner.update(groups, UPDATE_ALONE, 1.0)["grad_norm"]  # The report waits for the GPU.
        seconds.append(time.perf_counter() - started)
    figures["tokens_per_second"] = distinct_tokens(sample for group in groups for sample in group) / median(seconds)
    return figures | {"peak_gb": torch.cuda.max_memory_allocated() / 1e9}


def measure(scratch: Path, steps: int) -> dict[str, Any]:
    card = torch.cuda.get_device_name() if DEVICE == "cuda" else "cpu"
    rate = matrix_rate(DEVICE, PRECISION)
    model = write_model(scratch / "model", SHAPE)
    samples, speed = sampling(model)
    gc.collect()

    # The rate is 0, so that every step has the same gradient.
    settings = LearnerSettings(0.0, 0.01, 1.0, 10**6, PASS_TOKENS, "auto", 3, compile=True)
    learner = Learner(model, settings, DEVICE, PRECISION, with_reference=False)
    parameters = learner.policy.causal.num_parameters()
    figures: dict[str, Any] = {"device": card, "precision": PRECISION, "matrix_gflops": rate / 1e9}
    figures["sampler_tokens_per_second"] = speed
    figures["sampler_utilisation"] = SAMPLING_FLOP * parameters * speed / rate
    peak = next((flops for name, flops in PEAK_FLOPS.items() if name in card), None)
    for name, stance in (("learner", "force_eager"), ("compiled", "default")):
        with torch.compiler.set_stance(stance):
            found = learning(learner, steps)
        flops = LEARNING_FLOP * parameters * found["tokens_per_second"]
        found |= {"utilisation": flops / rate} | ({"mfu": flops / peak} if peak else {})
        figures |= {f"{name}_{key}": value for key, value in found.items()}
        print(name, found, file=sys.stderr)
    figures["logprob_gap"] = learner.update([samples], UPDATE_ALONE, 1.0)["logprob_gap"]
    return figures
