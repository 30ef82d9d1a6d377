"""Whole training steps of a real model, as a share of the machine's matrix rate.

    python scripts/bench/step.py [--json] [data.dir=DIR]

On a CPU it runs `recipe=laptop`, and the same steps with the code of a release. Further arguments are settings of both.
On a GPU it needs torch and transformers alone, and takes Qwen2.5-3B's shape. docs/results.md explains the figures.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

sys.path.insert(1, str(Path(__file__).resolve().parents[2]))  # So that it runs in a checkout with nothing installed.

import padded
import step_on_a_gpu
import torch
from utilisation import LEARNING_FLOP, SAMPLING_FLOP, distinct_tokens, matrix_rate

from memsearcher.algorithm.group import Sample
from memsearcher.learner.learner import Learner
from memsearcher.learner.model import empty_model
from memsearcher.storage.jsonl import read_log
from memsearcher.utils.machine import reusing_freed_memory

ROOT = Path(__file__).resolve().parents[2]
# Every setting in which the releases of this recipe differ. Nothing is evaluated.
JOB = (
    "recipe=laptop sft.steps=0 data.test=[] validate_every=0 save_every=1000 logger=console advantage=grpo "
    "rollout.group_size=8 rollout.branches=0 rollout.finish_branches=true rollout.sampling.temperature=1 "
    "learner.learning_rate=3e-5 learner.warmup_steps=2 learner.decay_steps=18 learner.contexts_per_update=96 "
    "protocol.max_passage_tokens=192 protocol.max_response_tokens=400"
).split()
NOT_THE_MODEL = ("actor", "protocol.json")


def timed_steps(run: Path, prefix: str = "") -> tuple[list[dict[str, Any]], dict[str, float]]:
    """Return the metrics of every step but the first, which warms up, and their median times."""
    lines = list(read_log(run / "metrics.jsonl"))[1:]
    figures = {
        f"{prefix}{phase}_seconds": median(line[f"time_{phase}"] for line in lines) for phase in ("rollout", "learn")
    }
    whole = (line["time_rollout"] + line["time_learn"] + line["time_sync"] for line in lines)
    figures[f"{prefix}step_seconds"] = median(whole)
    figures[f"{prefix}tied_groups"] = median(line["tied_groups"] for line in lines)
    return lines, figures


def our_steps(settings: list[str], run: Path) -> dict[str, Any]:
    from memsearcher.training.config_files import load_config
    from memsearcher.training.logging import MetricsLogger
    from memsearcher.training.run import train
    from memsearcher.training.setup import choose_precision

    tokens = []
    update = Learner.update

    def counted(learner: Learner, groups: Sequence[Sequence[Sample]], *others: Any) -> dict[str, float]:
        samples = [sample for group in groups for sample in group]
        trained = [sample for sample in samples if sample.has_advantage]  # The recipe skips the others.
        tokens.append((distinct_tokens(samples), distinct_tokens(trained)))
        return update(learner, groups, *others)

    config = load_config([*settings, "data.validation=[]", f"save_path='{run}'"])
    precision = choose_precision(config, "cpu")
    rates = []
    log_step = MetricsLogger.log_step

    def with_rate(*arguments: Any) -> None:
        """Measure the rate after each step, outside its timed phases: a shared machine's speed drifts."""
        log_step(*arguments)
        rates.append(matrix_rate("cpu", precision))

    with patch.object(Learner, "update", counted), patch.object(MetricsLogger, "log_step", with_rate):
        train(config)
    rate = median(rates)

    lines, figures = timed_steps(run)
    parameters = empty_model(Path(config.model)).num_parameters()
    phases = [("sampler", "time_rollout", SAMPLING_FLOP), ("learner", "time_learn", LEARNING_FLOP)]
    for (name, phase, flop), counts in zip(phases, zip(*tokens[1:], strict=True), strict=True):
        speeds = [count / line[phase] for count, line in zip(counts, lines, strict=True)]
        figures[f"{name}_tokens"] = median(counts)
        figures[f"{name}_utilisation"] = flop * parameters * median(speeds) / rate
    figures["logprob_gap"] = max(line.get("logprob_gap", 0) for line in lines)
    return {"precision": precision, "matrix_gflops": rate / 1e9, "best_matrix_gflops": max(rates) / 1e9, **figures}


def released_steps(commit: str, settings: list[str], folder: Path) -> dict[str, float]:
    """Take the same steps with the code of a commit of this repository, in this environment."""
    folder.mkdir()
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], check=True, stdout=subprocess.PIPE).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    command = [sys.executable, "-m", "memsearcher", "train", *settings, "save_path=run"]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder)}, check=True, stdout=sys.stderr)
    return timed_steps(folder / "run", "released_")[1]


def on_a_cpu(arguments: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    from memsearcher.training.config_files import load_config
    from memsearcher.training.run import train_warm_start

    torch.set_num_threads(arguments.threads)
    settings = [*arguments.settings, f"cluster.threads={arguments.threads}"]
    shared = Path(os.environ.get("MEMSEARCHER_SHARED", "."), "data/2wiki")
    if shared.is_dir():
        settings.insert(0, f"data.dir='{shared}'")
    # Without the supervised start the model never searches, and all groups are tied.
    start = load_config(["recipe=laptop", *settings, "data.test=[]", f"save_path='{arguments.start or scratch}/start'"])
    # A release may be unable to read this version's protocol file.
    model = shutil.copytree(train_warm_start(start), scratch / "model", ignore=shutil.ignore_patterns(*NOT_THE_MODEL))
    settings = [*JOB, *settings, f"model='{model}'", f"data.dir='{Path(start.data.dir).resolve()}'"]
    settings += [f"steps={1 + arguments.steps}"]

    figures = our_steps(settings, scratch / "ours")
    print(figures, file=sys.stderr)
    if arguments.against:
        figures |= released_steps(arguments.against, settings, scratch / "released")
        figures["step_speedup"] = figures["released_step_seconds"] / figures["step_seconds"]
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--steps", type=int, default=5, help="timed, after one that is not; default: %(default)s")
    parser.add_argument("--threads", type=int, default=1, help="on a CPU; default: %(default)s")
    parser.add_argument("--against", default="7d83c34", help="a commit, or '' for none; default: %(default)s")
    parser.add_argument("--start", type=Path, help="a folder in which to keep the supervised start for the next time")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if torch.cuda.is_available():
            figures = step_on_a_gpu.measure(Path(scratch), arguments.steps)
        else:
            figures = on_a_cpu(arguments, Path(scratch))
        with reusing_freed_memory():  # As in a run.
            figures |= padded.measure(Path(scratch), figures["precision"])
    print(json.dumps(figures) if arguments.json else "\n".join(f"{key}: {own}" for key, own in figures.items()))


if __name__ == "__main__":
    main()
