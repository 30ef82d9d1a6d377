"""The whole demo from each kind of installation, outside the checkout."""

import json
import os
import subprocess
import sys

import pytest
from support.commands import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo(tmp_path, source):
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
    run("rm", "-rf", "clone")
    run("venv/bin/memsearcher", "train", "recipe=demo", f"seed={10 + len(source)}", "save_path=run")
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    print(f"{source}: EM {summary['em_before']} before GRPO and {summary['em_after']} after it")
    assert summary["em_after"] >= max(0.7, summary["em_before"] + 0.25)
