"""Run `recipe=laptop` on two seeds, and set each trained agent beside what could explain its score away.

    python scripts/bench/laptop.py --out checkpoints/laptops --json [data.dir=DIR]

Further arguments are settings of the runs. What `--out` already has is not repeated.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean
from typing import Any

from controls import open_agent, under
from one_process import answer_all

from memsearcher.agent.runner import Agent
from memsearcher.agent.trajectory import Question
from memsearcher.algorithm.group import Sample
from memsearcher.datasets.questions import read_questions
from memsearcher.evaluation.metrics import score_question, score_row
from memsearcher.evaluation.statistics import interval
from memsearcher.learner.checkpoints import step_folder
from memsearcher.learner.learner import Learner
from memsearcher.training.batches import batch_from
from memsearcher.training.checks.preflight import may_be_a_bridge
from memsearcher.training.config import Config
from memsearcher.training.config_files import load_config
from memsearcher.training.hardware import settled_precision
from memsearcher.training.sft.demonstrations import demonstrate
from memsearcher.training.sft.teachers import bridge_teacher

CONTROLS = ("closed_book", "memory_blanked", "longer_warm_start")


def rows_of(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def warm_started_for_longer(config: Config, seconds: float) -> Agent:
    """On demonstrations of all the training questions, drawn anew for each pass. The rate falls to 0 with the time."""
    model, precision = step_folder(config.save_path / "sft", config.sft.steps), settled_precision(config, "cpu")
    agent = open_agent(model, config.save_path / "index", precision)
    learner, size = Learner(model, config.learner, "cpu", precision, False, config.seed), config.sft.batch_size
    questions = [question for question in read_questions(config.data.train[0]) if may_be_a_bridge(question)]
    end = time.monotonic() + seconds
    for seed in count(1000):
        shown = asyncio.run(demonstrate(bridge_teacher, questions, len(questions), agent.chat, agent.searcher, seed))
        for start in range(0, len(shown), size):
            if (left := (end - time.monotonic()) / seconds) <= 0:
                sampling: Any = agent.sampler
                sampling.model.load_state_dict(dict(learner.weights(sampling.model.dtype)), strict=False)
                return agent
            samples = [Sample(context) for one in batch_from(shown, start, size, seed) for context in one.contexts]
            learner.sft_step(samples, config.sft.learning_rate * min((1 - left) * 20, left))
    raise AssertionError


def scores_of(agent: Callable[[], Agent], questions: list[Question], record: Path) -> list[float]:
    if not record.exists():
        answers = [one.answer or "" for one in answer_all(agent(), questions)]
        record.write_text(json.dumps(answers))
    answers = json.loads(record.read_text())
    return [score_question(answer, question)["em"] for answer, question in zip(answers, questions, strict=True)]


def measure(settings: list[str], controls: list[str]) -> dict[str, Any]:
    run = (config := load_config(settings)).save_path
    if not (run / "summary.json").exists():
        subprocess.run([sys.executable, "-m", "memsearcher", "train", *settings], check=True, stdout=sys.stderr)
    before, after = (
        {
            row["id"]: score_row(row)["em"]
            for file in run.glob(f"eval/{stage}/*/predictions.jsonl")
            for row in rows_of(file)
        }
        for stage in ("before", "after")
    )
    questions = [question for question in read_questions(config.data.test[0]) if question.id in after]
    steps = rows_of(run / "metrics.jsonl")
    seconds = sum(value for step in steps for name, value in step.items() if name.startswith("time_"))
    result = {"n": len(questions), "rl_seconds": round(seconds), "em_after": round(fmean(after.values()), 3)}

    def trained_under(control: str) -> Agent:
        if control == "longer_warm_start":
            return warm_started_for_longer(config, seconds)
        return under(
            control, open_agent(step_folder(run, config.steps), run / "index", settled_precision(config, "cpu"))
        )

    others = {"before": [before[question.id] for question in questions]}
    others |= {name: scores_of(partial(trained_under, name), questions, run / f"{name}.json") for name in controls}
    for name, scores in others.items():
        gains = [after[question.id] - score for question, score in zip(questions, scores, strict=True)]
        low, high = interval([Counter(gains)], least=-1) or ()
        found = {f"em_{name}": fmean(scores), f"gain_over_{name}": fmean(gains)}
        found |= {f"gain_over_{name}_low": low, f"gain_over_{name}_high": high}
        result |= {key: round(value, 3) for key, value in found.items()}
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--controls", nargs="*", choices=CONTROLS, default=CONTROLS, help="on the first seed")
    parser.add_argument("--json", action="store_true")
    arguments, flat = parser.parse_args(), {}
    for seed in arguments.seeds:
        own = [
            "recipe=laptop",
            *arguments.settings,
            f"seed={seed}",
            f"save_path='{arguments.out.resolve()}/seed{seed}'",
        ]
        result = measure(own, arguments.controls if seed == arguments.seeds[0] else [])
        flat |= {f"seed{seed}_{name}": value for name, value in result.items()}
    print(json.dumps(flat) if arguments.json else "\n".join(f"{name}: {value}" for name, value in flat.items()))


if __name__ == "__main__":
    main()
