"""The learner on a GPU. It needs torch, transformers, peft and pytest. MEMSEARCHER_TEST_DEVICE=cpu rehearses it."""

import asyncio
import os
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support.learning import (
    LOSS,
    SETTINGS,
    arrived_share,
    learner_gradient,
    make_sample,
    plain_gradient,
    random_tree,
    relative_error,
    weights_of,
    with_small_adapters,
)
from support.models import FAMILIES, load_model, plain_logprobs, write_family, write_model, write_sensitive_model

from memsearcher.agent.interfaces import Request, Sampling
from memsearcher.algorithm.group import Sample
from memsearcher.core.trajectory import Context
from memsearcher.inference.local import EngineSettings, open_sampler
from memsearcher.learner import attention
from memsearcher.learner.checkpoints import load_checkpoint, save_checkpoint
from memsearcher.learner.export import merge
from memsearcher.learner.learner import Learner

DEVICE = os.environ.get("MEMSEARCHER_TEST_DEVICE", "cuda")

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="There is no GPU"),
]
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="A CPU has no such thing")


def new_learner(model, precision="bfloat16", **changes):
    return Learner(model, replace(SETTINGS, **changes), DEVICE, precision, with_reference=True)


@needs_cuda
@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(16, 2, 128), (40, 8, 128), (9, 3, 64)])
def test_attention_has_a_fused_kernel(heads, key_heads, dim):
    shapes = [(heads, dim), (key_heads, dim), (key_heads, dim)]
    assert attention.choose_kernel(torch.device("cuda", 0), torch.bfloat16, *shapes) is not attention._sdpa


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.2)])
def test_random_trees_give_the_plain_gradient_of_a_cpu(tmp_path, family, precision, tolerance):
    model = write_family(tmp_path, family)
    learner = new_learner(model, precision, activation_checkpointing=1)
    assert (learner.packing_problem is None) == FAMILIES[family].packed, learner.packing_problem
    for seed in range(2):
        groups = [random_tree(random.Random(seed), 8)]
        found = {name: gradient.cpu() for name, gradient in learner_gradient(learner, groups, LOSS).items()}
        assert relative_error(found, plain_gradient(model, model, groups)) < tolerance


@pytest.mark.parametrize(("family", "lora_rank"), [("qwen2", 0), ("qwen3", 0), ("llama", 4)])
def test_compiled_layers_give_the_eager_gradient(tmp_path, family, lora_rank):
    torch.compiler.reset()
    model = write_family(tmp_path, family, num_hidden_layers=3)
    settings = {"activation_checkpointing": 2, "lora_rank": lora_rank, "micro_batch_tokens": 700}
    groups = [random_tree(random.Random(seed), 8) for seed in range(2)]
    exact, eager, compiled = (
        learner_gradient(new_learner(model, precision, compile=on, **settings), groups, LOSS)
        for precision, on in [("float32", False), ("bfloat16", False), ("bfloat16", True)]
    )
    print(f"Errors against float32: eager {relative_error(eager, exact)}, compiled {relative_error(compiled, exact)}")
    assert relative_error(compiled, eager) > 0
    assert relative_error(compiled, exact) < 1.25 * relative_error(eager, exact)


def test_a_rank_with_nothing_to_learn_has_a_gradient_of_0(tiny_model):
    report = new_learner(tiny_model).update([[Sample(Context([5, 6], [False, False]), 1.0)]], LOSS, 1.0)
    assert (report["grad_norm"], report["skipped_updates"]) == (0, 0)


def test_rounding_does_not_send_a_model_to_the_plain_path(tmp_path):
    assert new_learner(write_sensitive_model(tmp_path)).packing_problem is None


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_checkpoint_resumes_and_merges(tmp_path, tiny_model, lora_rank):
    learner, resumed = (new_learner(tiny_model, lora_rank=lora_rank, learning_rate=1e-2) for _ in range(2))
    sample = make_sample(30, 1.0)
    learner.update([[sample]], LOSS, 1.0)
    save_checkpoint(tmp_path, learner, SimpleNamespace(save=lambda folder: (folder / "protocol.json").touch()))
    merge(tmp_path)
    trained = torch.tensor(learner.logprobs([sample])[0])
    gaps = [
        (plain_logprobs(load_model(own), sample.context)[0] - trained).abs().mean() for own in (tmp_path, tiny_model)
    ]
    assert gaps[0] < 0.05 and gaps[1] > 0.5

    load_checkpoint(tmp_path, resumed)
    for own in (learner, resumed):
        own.update([[sample]], LOSS, 1.0)
    assert relative_error(weights_of(resumed), weights_of(learner)) < 1e-3


def test_a_small_lora_update_reaches_the_sampler(tmp_path):
    learner = new_learner(write_model(tmp_path, hidden_size=512, initializer_range=0.02), lora_rank=32)
    start, exact = with_small_adapters(learner, 1e-4)
    assert arrived_share(dict(learner.weights(torch.bfloat16)), start, exact) == pytest.approx(1, abs=0.05)


def test_the_transformers_sampler_agrees_with_the_learner(tiny_model):
    sampler = open_sampler(EngineSettings(tiny_model, "transformers", DEVICE, "bfloat16", 1024))
    reply = asyncio.run(sampler.sample(Request(tuple(range(40)), 64, frozenset(), Sampling(1.0, 0.99, 100), 0)))
    context = Context(list(range(40)), [False] * 40)
    context.add_sampled(reply.token_ids, reply.logprobs)
    assert new_learner(tiny_model).update([[Sample(context, 1.0)]], LOSS, 1.0)["logprob_gap"] < 0.05


@needs_cuda
def test_layers_are_recomputed_as_the_card_fills_up(tmp_path):
    model = write_model(tmp_path, hidden_size=512, intermediate_size=8192, num_hidden_layers=24)
    learner = new_learner(model, activation_checkpointing="auto", micro_batch_tokens=16384)
    learner.profile_memory(2048)
    assert learner.recomputation.count == 0

    taken = torch.empty(torch.cuda.mem_get_info()[0] - 20 * 10**9, dtype=torch.uint8, device="cuda")
    learner.profile_memory(2048)
    assert 0 < learner.recomputation.count < 24
    assert learner.update([[make_sample(2000, 1.0, seed) for seed in range(16)]], LOSS, 1.0)["updates"] == 1
    del taken
    torch.cuda.empty_cache()
