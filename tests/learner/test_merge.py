import json

import pytest
import torch
from safetensors.torch import load_file
from support.commands import ROOT, run
from support.learning import LOSS, make_learner, make_sample
from support.models import amend_config, load_model, plain_logprobs, write_model

from memsearcher.agent.protocol_files import load_protocol
from memsearcher.learner.checkpoints import save_checkpoint

SAMPLE = make_sample(9, 1.0)


def train_and_save(run_folder, model, steps=(1,), **changes):
    learner = make_learner(model, learning_rate=1e-2, **changes)
    for step in steps:
        learner.update([[SAMPLE]], LOSS, 1.0)
        folder = run_folder / f"global_step_{step}"
        save_checkpoint(folder, learner, load_protocol("brief"))
    return learner


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("tied", [True, False])
def test_the_export_is_the_trained_model_with_its_protocol(tmp_path, cli, tied, lora_rank):
    model = write_model(tmp_path / "model", tied=tied, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    learner = train_and_save(tmp_path / "run", model, lora_rank=lora_rank)
    cli("merge", tmp_path / "run").ok()
    export = tmp_path / "run/global_step_1"
    merged = plain_logprobs(load_model(export), SAMPLE.context)[0].tolist()
    assert merged == pytest.approx(learner.logprobs([SAMPLE])[0], abs=1e-5)
    assert merged != pytest.approx(plain_logprobs(load_model(model), SAMPLE.context)[0].tolist(), abs=1e-2)
    assert load_protocol(str(export)) == load_protocol("brief")
    assert (export / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    assert json.loads((export / "config.json").read_text())["rope_theta"] == 1e6


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_head_of_its_own_under_a_tied_config_is_exported_untied(tmp_path, cli, lora_rank):
    model = amend_config(write_model(tmp_path / "model", tied=False), tie_word_embeddings=True)
    learner = train_and_save(tmp_path / "run", model, lora_rank=lora_rank)
    assert "untied" in cli("merge", tmp_path / "run").ok().err
    merged = load_model(tmp_path / "run/global_step_1")
    assert merged.config.tie_word_embeddings is False
    assert plain_logprobs(merged, SAMPLE.context)[0].tolist() == pytest.approx(learner.logprobs([SAMPLE])[0], abs=1e-5)


def test_the_script_merges_the_named_steps_only(tmp_path, tiny_model):
    train_and_save(tmp_path / "my run", tiny_model, steps=(1, 2))
    run("bash", ROOT / "model_merge.sh", "my run", "2", "--dtype", "bfloat16", cwd=tmp_path).ok()
    assert not (tmp_path / "my run/global_step_1/config.json").exists()
    assert {w.dtype for w in load_file(tmp_path / "my run/global_step_2/model.safetensors").values()} == {
        torch.bfloat16
    }


def test_a_merge_without_a_tokenizer_warns_and_goes_on(tmp_path, tiny_model, cli):
    train_and_save(tmp_path, tiny_model)
    for file in tmp_path.glob("global_step_1/actor/huggingface/tokenizer*"):
        file.unlink()
    assert "no tokenizer" in cli("merge", tmp_path).ok().err
    assert (tmp_path / "global_step_1/model.safetensors").is_file()


def test_a_wrong_folder_a_wrong_step_and_a_cut_shard_are_refused(tmp_path, tiny_model, cli):
    assert "has no global_step_N/actor" in cli("merge", tmp_path).refusal()
    train_and_save(tmp_path, tiny_model, steps=(20,))
    assert "Choose from: 20" in cli("merge", tmp_path, 2).refusal()
    (shard,) = tmp_path.glob("global_step_20/actor/*.distcp")
    shard.write_bytes(shard.read_bytes()[:1000])
    assert "cannot be read" in cli("merge", tmp_path).refusal()
    assert not (tmp_path / "global_step_20/config.json").exists()
