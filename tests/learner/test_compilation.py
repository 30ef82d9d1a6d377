"""Tracing the layers and the head, with no C++ compiler. tests/gpu has the kernels that torch.compile generates."""

import random
from types import SimpleNamespace

import pytest
import torch
from support.learning import learner_gradient, make_learner, plain_gradient, random_tree, relative_error
from support.models import write_model

from memsearcher.learner import compilation
from memsearcher.utils.errors import UserError


def test_traced_layers_give_the_plain_gradient_and_new_lengths_are_not_traced_again(tmp_path):
    model = write_model(tmp_path, num_hidden_layers=3)
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    counts = [graphs["unique_graphs"]]
    with torch.compiler.set_stance(force_backend="aot_eager"):
        learner = make_learner(model, compile=True, activation_checkpointing=2)
        learner.reference = learner.policy  # No weight changes.
        for seed in range(3):
            groups = [random_tree(random.Random(seed), 6)]
            assert relative_error(learner_gradient(learner, groups), plain_gradient(model, model, groups)) < 1e-4
            counts.append(graphs["unique_graphs"])
    assert counts[0] + 4 < counts[1] == counts[3]


def settle(setting="auto", family="qwen2", parameters=3e9, device="cuda", is_packed=True):
    causal = SimpleNamespace(config=SimpleNamespace(model_type=family), num_parameters=lambda: parameters)
    return compilation.should_compile(setting, causal, torch.device(device), is_packed)


@pytest.fixture
def declared_gpu(monkeypatch):
    monkeypatch.setattr(torch, "zeros", lambda *_, **__: 0)


def test_auto_compiles_large_tested_models_on_gpus(monkeypatch, declared_gpu):
    monkeypatch.setattr(compilation, "fused", lambda function: function)
    assert settle() and settle(True, "gemma2", 1e6, "cpu", False)
    others = [{"setting": False}, {"family": "qwen3_moe"}, {"parameters": 1e8}, {"device": "cpu"}, {"is_packed": False}]
    assert not any(settle(**other) for other in others)


def test_a_machine_with_no_compiler_learns_without_unless_it_was_asked_for(monkeypatch, caplog, declared_gpu):
    def fail(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(compilation, "fused", fail)
    assert not settle() and "Failed to find C compiler" in caplog.text
    with pytest.raises(UserError, match=r"Failed to find C compiler.*learner\.compile=false"):
        settle(True)
