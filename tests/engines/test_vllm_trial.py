"""`doctor --run` with real vLLM on the CPU, and two ranks."""

import json

import pytest
from support.commands import MEMSEARCHER, run

pytestmark = [pytest.mark.engines, pytest.mark.slow]


def test_the_trial_passes_with_no_questions_and_no_retriever(tmp_path, tiny_model):
    settings = [f"model={tiny_model}", "device=cpu", "cluster.ranks_per_node=2", "sampler.cpu_cache_gib=0.25"]
    # The default prompt fills several blocks of the prefix cache, so a stale cache would show too.
    settings += ["protocol=default", "protocol.max_reply_tokens=12", "protocol.max_response_tokens=64"]
    settings += ["learner.micro_batch_tokens=2048"]
    found = json.loads(run(*MEMSEARCHER, "doctor", *settings, "--run", "--json", cwd=tmp_path).ok().out)
    print(found)
    assert "sampling with vllm, generated passages" in found["layout"] and not list(tmp_path.iterdir())
    assert found["gap_before_sync"] >= 0.3 and found["gap_after_sync"] < 1e-3
