"""What only a GPU runs: the fused attention kernel, bfloat16 and NCCL. It needs torch, transformers and pytest."""

import random
from dataclasses import replace

import pytest
import torch
from support.learning import LOSS, SETTINGS, learner_gradient, plain_gradient, random_tree, relative_error
from support.models import write_model

from memsearcher.learning.attention import varlen_works
from memsearcher.learning.learner import Learner

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU")]


def test_the_fused_kernel_passes_its_check():
    assert varlen_works(torch.device("cuda", 0))


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.1)])
def test_random_trees_give_the_plain_gradient_of_a_cpu(tmp_path, family, precision, tolerance):
    model, settings = write_model(tmp_path, family), replace(SETTINGS, activation_checkpointing=True)
    learner = Learner(model, settings, "cuda", precision, with_reference=True)
    for seed in range(4):
        groups = [random_tree(random.Random(seed), 8)]
        found = {name: gradient.cpu() for name, gradient in learner_gradient(learner, groups, LOSS).items()}
        assert relative_error(found, plain_gradient(model, model, groups)) < tolerance
