import pytest
from support.commands import ROOT, run, traced


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """A short demo run with vLLM and two ranks. Its connections are traced into `trace`, beside it."""
    folder = tmp_path_factory.mktemp("demo")
    settings = ["recipe=demo", "steps=2", "sft.steps=250", "sft.demonstrations=300", "data.test_limit=16"]
    settings += ["sampler.engine=vllm", "sampler.cpu_cache_gib=0.25", "cluster.ranks_per_node=2", "rollout.questions=4"]
    run(*traced(folder / "trace"), "bash", ROOT / "train.sh", *settings, "save_path=run", cwd=folder).ok()
    return folder / "run"
