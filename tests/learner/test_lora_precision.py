"""A LoRA update is far smaller than a step of bfloat16, on whose grid the base model lies."""

import pytest
import torch
from safetensors.torch import load_file
from support.learning import arrived_share, make_learner, make_sample, with_small_adapters
from support.models import load_model, write_model

from memsearcher.agent.protocol_files import load_protocol
from memsearcher.learner.checkpoints import save_checkpoint
from memsearcher.learner.export import merge


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_model(
        tmp_path_factory.mktemp("wide"), hidden_size=512, intermediate_size=512, initializer_range=0.02
    )
    load_model(folder).bfloat16().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("deviation", [3e-5, 2e-4])
def test_it_reaches_the_sampler_and_the_export_whole(model, tmp_path, deviation):
    learner = make_learner(model, precision="bfloat16", lora_rank=32)
    untrained = dict(learner.weights(torch.bfloat16))
    torch.testing.assert_close(untrained, load_file(model / "model.safetensors"), rtol=0, atol=0)

    start, exact = with_small_adapters(learner, deviation)
    sent = dict(learner.weights(torch.bfloat16))
    assert arrived_share(sent, start, exact) == pytest.approx(1, abs=0.03)
    save_checkpoint(tmp_path, learner, load_protocol("brief"))
    merge(tmp_path)
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), sent, rtol=0, atol=0)
    merge(tmp_path, "float32")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), exact, rtol=0, atol=0)


def test_it_reaches_the_learner_s_own_activations_whole(model):
    def outputs(precision):
        learner, seen = make_learner(model, precision=precision, lora_rank=32), []
        learner.policy.model.layers[0].self_attn.q_proj.register_forward_hook(
            lambda *call: seen.append(call[2].float())
        )
        learner.logprobs([sample])
        with_small_adapters(learner, 3e-5)
        learner.logprobs([sample])
        return (seen[1] - seen[0]).flatten()

    sample = make_sample(1500, 1.0)
    found, exact = outputs("bfloat16"), outputs("float32")
    assert found @ exact / (exact @ exact) == pytest.approx(1, abs=0.15)
