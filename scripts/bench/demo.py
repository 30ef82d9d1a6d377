"""Run the demo on several seeds, and look for shortcuts: each control takes away something that should matter, or not.

    python scripts/bench/demo.py --out checkpoints/demos --chart docs/ablation.png

The chart needs matplotlib. A run that `--out` already has is not repeated.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from controls import CONTROLS, exact_match_under

from memsearcher.datasets.questions import read_questions

VARIANTS = {"all": "Advantage on every context", "last": "On the last context only"}


def run_demo(out: Path, seed: int, contexts: str) -> dict[str, Any]:
    folder = out / f"{contexts}-seed{seed}"
    record = folder.with_suffix(".json")
    if not record.exists():
        if folder.exists():
            sys.exit(f"error: {folder} is an unfinished run, and resuming it would spoil the timing. Delete it.")
        if contexts == "last":  # From the very same warm start.
            later = shutil.ignore_patterns("global_step_?0", "rollout", "eval", "tensorboard", "summary.json")
            shutil.copytree(out / f"all-seed{seed}", folder, ignore=later)
        settings = ["recipe=demo", f"seed={seed}", f"advantage_contexts={contexts}", f"save_path='{folder}'"]
        started = time.monotonic()
        subprocess.run([sys.executable, "-m", "memsearcher", "train", *settings], check=True, stdout=sys.stderr)
        result: dict[str, Any] = {"seconds": round(time.monotonic() - started)}
        summary = json.loads((folder / "summary.json").read_text())
        result |= {name: summary[name] for name in ("em_before", "em_after")}
        questions = read_questions(folder / "world" / "held_out.jsonl")
        for name in CONTROLS if contexts == "all" else ():
            result[f"em_{name}"] = exact_match_under(name, Path(summary["model"]), folder / "index", questions)
        result["curve"] = [json.loads(line)["em"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
        record.write_text(json.dumps(result))
    return dict(json.loads(record.read_text()))


def draw(runs: dict[tuple[str, int], dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (contexts, label), colour in zip(VARIANTS.items(), ("tab:blue", "tab:orange"), strict=True):
        curves = [run["curve"] for (own, _), run in runs.items() if own == contexts]
        steps = range(1, len(curves[0]) + 1)
        for curve in curves:
            axes.plot(steps, curve, color=colour, alpha=0.25, linewidth=1)
        axes.plot(steps, list(map(fmean, zip(*curves, strict=True))), color=colour, label=label)
    axes.set(xlabel="GRPO step", ylabel="EM of the training rollouts", ylim=(0, 1.02))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument(
        "--ablations", type=int, default=1, help="on so many of the seeds, also credit the last context only"
    )
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    runs = {
        (contexts, seed): run_demo(arguments.out, seed, contexts)
        for contexts, seeds in (("all", arguments.seeds), ("last", arguments.seeds[: arguments.ablations]))
        for seed in seeds
    }
    if arguments.chart:
        draw(runs, arguments.chart)
    flat = {f"{c}_seed{s}_{name}": run[name] for (c, s), run in runs.items() for name in run if name != "curve"}
    print(json.dumps(flat) if arguments.json else "\n".join(f"{name}: {value}" for name, value in flat.items()))


if __name__ == "__main__":
    main()
