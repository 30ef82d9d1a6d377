"""Tracing the layers and the head, with no C++ compiler. tests/gpu has the kernels that torch.compile generates."""

import random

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


def test_a_machine_with_no_compiler_is_told_before_the_first_pass(monkeypatch, tiny_model):
    def fail(_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(compilation, "fused", fail)
    with pytest.raises(UserError, match=r"Failed to find C compiler.*learner\.compile=false"):
        make_learner(tiny_model, compile=True)
