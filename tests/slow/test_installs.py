"""The whole demo from each kind of installation, outside the checkout."""

import json
import os
import subprocess
import sys

import pytest
from support.commands import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_trains_the_demo_with_an_own_reward(tmp_path, source):
    def run(*command):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        subprocess.run(command, cwd=tmp_path, env=variables, check=True)

    run("git", "clone", "--quiet", ROOT, "clone")  # What is committed, without stale build folders.
    run(sys.executable, "-m", "venv", "venv")
    wanted = f"memsearcher[train] @ git+file://localhost{tmp_path}/clone"  # Older pips want a host.
    if source == "wheel":
        run("venv/bin/pip", "wheel", "--quiet", "--no-deps", "./clone")
        wanted = f"{next(tmp_path.glob('memsearcher-*.whl'))}[train]"
    torch = next(line for line in (ROOT / "requirements.txt").read_text().splitlines() if line.startswith("torch=="))
    run("venv/bin/pip", "install", "--quiet", torch, wanted)
    run("cp", "clone/examples/word_recall.py", "mine.py")
    run("rm", "-rf", "clone")
    (tmp_path / "mine.yaml").write_text("defaults: [demo, _self_]\nreward: mine.py:word_recall\n")
    run("venv/bin/memsearcher", "train", "recipe=mine.yaml", f"seed={10 + len(source)}", "save_path=run")
    assert "reward/recall" in (tmp_path / "run/metrics.jsonl").read_text()
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    print(f"{source}: EM {summary['em_before']} before GRPO and {summary['em_after']} after it")
    assert summary["em_after"] >= max(0.7, summary["em_before"] + 0.25)
