"""`doctor --run` with the transformers sampler. tests/engines has it with vLLM."""

import json
import math
from types import SimpleNamespace

import pytest
from support.commands import ROOT

from memsearcher.training.config_files import load_config
from memsearcher.training.doctor.projection import TrialStep, project
from memsearcher.training.doctor.trial import check_gaps


@pytest.fixture
def trial(cli, tmp_path, monkeypatch, tiny_model, retriever_url):
    """At the paper's learning rate, on a random model whose rewards all tie, and with no training file."""
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    settings = [f"model={tiny_model}", f"retriever.url={retriever_url}", f"save_path={tmp_path / 'run'}", "device=cpu"]
    settings += ["protocol=brief", "protocol.max_reply_tokens=12", "protocol.max_response_tokens=64"]
    settings += ["cluster.ranks_per_node=1", "cluster.threads=1", "learner.micro_batch_tokens=512"]
    return lambda *arguments: cli("doctor", *settings, "sampler.engine=transformers", *arguments)


def test_two_steps_and_a_sync_pass(trial, tmp_path):
    found = json.loads(trial("--run", "--json").ok().out)
    assert found["gap_at_start"] < 1e-4 and found["gap_after_sync"] < 1e-4 and 0.3 <= found["gap_before_sync"] < 1.5
    assert found["ok"] and found["peak_rank_host_gb"] > 0.1 and "torch 2." in found["versions"]
    assert found.keys() >= {"seconds_rollout", "seconds_learn", "seconds_sync"} and not list(tmp_path.iterdir())
    assert 0 < found["projected_step_seconds_low"] < found["projected_step_seconds_high"]
    assert "projected_hours_low" not in found  # An epoch's steps are unknown without the training file.


@pytest.mark.parametrize(("overlap", "seconds"), [(False, (33, 78)), (True, (23, 53))])
def test_the_projection_scales_the_trial_to_the_recipe(overlap, seconds):
    config = load_config(["recipe=paper_3b", "steps=900"])  # 1,280 trajectories of up to 5 turns, on 8 GPUs.
    trial = TrialStep(trajectories=256, turns=2, context_tokens=700, rollout=2, learn=4, sync=3)
    text, figures = project(config, SimpleNamespace(device="cuda", overlap=overlap), trial)
    assert list(figures.values()) == pytest.approx([*seconds, *(2 * own for own in seconds)])
    assert f"{seconds[0]} to {seconds[1]} s a step" in text and f"to {2 * seconds[1]}.0 GPU-hours" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [[], ["cluster.backend=ray"], ["learner.lora_rank=4", "precision=bfloat16"], ["preset=fast"]], ids=str
)
def test_a_sync_that_sends_nothing_is_caught(trial, monkeypatch, settings):
    assert "ok: two steps" in trial(*settings, "--run").ok().out
    monkeypatch.setattr("memsearcher.training.workers.ray.weight_sync.FileSync.send", lambda _: None)
    monkeypatch.setattr("memsearcher.training.workers.local.LocalRollouts.send", lambda _: None)
    result = trial(*settings, "--run", "--json")
    assert "after a weight sync" in (found := json.loads(result.out))["verdict"] and "failed" in result.refusal()
    assert not found["ok"] and found["gap_after_sync"] > 0.2 > 5 * found["gap_at_start"]


def test_a_failure_is_reported_with_its_phase_and_no_secret(trial, monkeypatch):
    def fail(*_):
        raise RuntimeError("hf_0123456789 was refused by http://me:pw@host/search?key=1")

    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    monkeypatch.setattr("memsearcher.training.doctor.trial.start_learners", fail)
    result = trial("--run")
    assert result.status == 1 and "float32 on cpu" in result.out and "transformers 5." in result.out
    assert (
        "FAILED: in the phase 'start_learner': RuntimeError: *** was refused by http://***@host/search?key=***"
        in result.out
    )


@pytest.mark.parametrize(
    ("gaps", "told"),
    [
        ((0.02, 0.4, 0.03), None),
        ((0.02, 0.4, 0.35), "after a weight sync"),
        ((0.02, 0.4, math.nan), "after a weight sync"),
        ((0.02, 0.03, 0.03), "could not be moved"),
        ((0.5, 0.6, 0.5), "before any update"),
    ],
)
def test_the_verdict(gaps, told):
    fault = check_gaps(dict(zip(("at_start", "before_sync", "after_sync"), gaps, strict=True)), 0.075)
    assert told in fault if told else fault is None
