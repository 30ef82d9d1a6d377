"""Models that the packed path suits, and models that it does not."""

import asyncio
import random

import pytest
import torch
from safetensors.torch import load_file
from support.learning import (
    LOSS,
    learner_gradient,
    make_learner,
    make_sample,
    plain_gradient,
    random_tree,
    relative_error,
)
from support.models import FAMILIES, load_model, plain_logprobs, write_family, write_model, write_sensitive_model

from memsearcher.agent.interfaces import Request, Sampling
from memsearcher.agent.protocol_files import load_protocol
from memsearcher.algorithm.group import Sample
from memsearcher.core.trajectory import Context
from memsearcher.inference.local import EngineSettings, open_sampler
from memsearcher.learner import attention, probes
from memsearcher.learner.checkpoints import load_checkpoint, save_checkpoint
from memsearcher.learner.export import merge


@pytest.mark.parametrize("family", FAMILIES)
def test_the_gradient_is_the_plain_model_s(tmp_path, family):
    model, reference = (write_family(tmp_path / str(seed), family, seed=seed) for seed in (0, 1))
    learner, groups = make_learner(model, reference, activation_checkpointing=1), [random_tree(random.Random(3), 5)]
    found = learner_gradient(learner, groups, temperature=0.8)
    assert relative_error(found, plain_gradient(model, reference, groups, temperature=0.8)) < 1e-4
    assert (learner.packing_problem is None) == FAMILIES[family].packed and learner.padding_problem is None


@pytest.mark.parametrize(
    ("family", "fields", "told"),
    [
        ("qwen3_5_text", FAMILIES["qwen3_5_text"].fields | {"initializer_range": 0.02}, "differ by"),
        ("mistral", {"sliding_window": 4096}, "sliding_window of 4096"),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "scaled by the length",
        ),
        ("phi", {}, "bias"),
        ("gemma2", {"sliding_window": 16384}, "soft cap"),
    ],
)
def test_the_reason_against_packing_is_told(tmp_path, family, fields, told):
    assert told in make_learner(write_model(tmp_path, family, **fields), precision="bfloat16").packing_problem


def test_another_kernel_s_rounding_is_not_taken_for_a_difference(tmp_path, monkeypatch):
    def in_float64(*inputs):
        return attention._sdpa(*(own.double() for own in inputs[:3]), *inputs[3:]).float()

    monkeypatch.setattr(attention, "choose_kernel", lambda *_: in_float64)
    assert probes.packing_problem(model := write_sensitive_model(tmp_path), torch.device("cpu")) is None
    monkeypatch.setattr(probes, "_NOISE_FACTOR", 0)
    assert float(probes.packing_problem(model, torch.device("cpu")).split()[-1]) > 1e-3


_SHARED_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1}


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "glm4_moe"])
def test_the_sampler_and_the_export_get_the_weights_as_they_were_published(tmp_path, family, lora_rank):
    """transformers renames these models' weights, or fuses their experts. The last one also stores a buffer."""
    folder, run = tmp_path / "model", tmp_path / "run"
    model = write_family(folder, family) if family in FAMILIES else write_model(folder, family, **_SHARED_EXPERTS)
    learner, resumed = (make_learner(model, lora_rank=lora_rank, learning_rate=1e-2) for _ in range(2))
    learner.update([[make_sample(9, 1.0)]], LOSS, 1.0)
    save_checkpoint(run, learner, load_protocol("brief"))
    load_checkpoint(run, resumed)
    merge(run)
    exported = load_file(run / "model.safetensors")
    assert exported.keys() == load_file(model / "model.safetensors").keys()
    torch.testing.assert_close(dict(resumed.weights(torch.float32)), exported, rtol=0, atol=0)
    announced = [(name, own.shape) for name, own in learner.weights(torch.bfloat16, empty=True)]
    assert announced == [(name, own.shape) for name, own in learner.weights(torch.bfloat16)]

    async def sample():
        sampler = open_sampler(EngineSettings(model, "transformers", "cpu", "float32", 1024))
        await sampler.load_weights(run)
        return await asyncio.gather(*(sampler.sample(request) for request in requests))

    requests = [Request(tuple(range(size)), size // 8, frozenset(), Sampling(1.0), size) for size in (30, 80, 80)]
    for request, reply in zip(requests, asyncio.run(sample()), strict=True):
        (context := Context()).add_input(list(request.prompt_ids))
        context.add_sampled(reply.token_ids, reply.logprobs)
        assert reply.logprobs == pytest.approx(learner.logprobs([Sample(context)])[0], abs=1e-4)
        assert reply.logprobs != pytest.approx(plain_logprobs(load_model(model), context)[0].tolist(), abs=1e-2)
