"""`memsearcher train` beside TRL's GRPOTrainer, on a job that both can do: one turn, and no search.

    python scripts/bench/peer.py --questions FILE [--json]

TRL is installed into `--env` on first use, with this environment's torch and transformers.
docs/results.md explains the figures.
"""

import argparse
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from memsearcher.datasets.questions import read_questions, write_questions
from memsearcher.inference.tokenizer import load_chat
from memsearcher.storage.jsonl import json_line, read_log
from memsearcher.training.config_files import load_config
from memsearcher.training.setup import choose_precision
from memsearcher.utils.hub import model_folder

TRL = "trl==1.20.0"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS, ROLLOUTS, REPLY = 4, 5, 100
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def install(env: Path) -> Path:
    if not (env / "installed").exists():
        same = [f"{name}=={importlib.metadata.version(name).partition('+')[0]}" for name in ("torch", "transformers")]
        subprocess.run([sys.executable, "-m", "venv", env], check=True)
        subprocess.run([env / "bin/pip", "install", "--quiet", TRL, *same], check=True, stdout=sys.stderr)
        (env / "installed").touch()
    return env / "bin/python"


def write_job(folder: Path, file: Path, steps: int) -> list[str]:
    """Our settings. TRL's are made from them, and written with the prompts into `job.json`."""
    model = model_folder(MODEL)
    questions = list(read_questions(file))[: QUESTIONS * steps]
    write_questions(questions, folder / "train.jsonl")
    (folder / "corpus.jsonl").write_text(json_line({"contents": "Never searched"}))
    settings = ["recipe=own", f"model={model}", f"save_path={folder}/run", f"steps={steps}", f"device={DEVICE}"]
    settings += [f"data.train={folder}/train.jsonl", "data.test=[]", "sft.steps=0", "sampler.engine=transformers"]
    settings += [f"retriever.corpus={folder}/corpus.jsonl", "retriever.index=null", "precision=fastest"]
    settings += ["loss.kl_coef=0.001", "loss.skip_tied_groups=false", "loss.old_policy=learner"]
    settings += ["protocol=default", "data.validation=[]", "rollout.search_on_last_turn=false"]
    settings += ["protocol.max_turns=1", f"protocol.max_reply_tokens={REPLY}"]
    settings += [f"rollout.questions={QUESTIONS}", f"rollout.group_size={ROLLOUTS}", "loss.entropy_coef=0"]
    settings += ["learner.micro_batch_tokens=4096", "learner.activation_checkpointing=true", "save_every=1000"]
    config = load_config(settings)
    chat = load_chat(model, config.protocol)
    options = {
        "max_steps": steps,
        "num_generations": ROLLOUTS,
        "max_completion_length": REPLY,
        "per_device_train_batch_size": 2 * ROLLOUTS,  # About as many tokens as fit our micro-batch.
        "gradient_accumulation_steps": QUESTIONS // 2,
        "gradient_checkpointing": True,
        "loss_type": "dapo",  # One denominator: the sampled tokens of the step.
        "beta": config.loss.kl_coef,
        "epsilon": config.loss.clip,
        "learning_rate": config.learner.learning_rate,
        "use_cpu": DEVICE == "cpu",
        "bf16": choose_precision(config, DEVICE) == "bfloat16",
    }
    job = {"model": str(model), "prompts": [chat.prompt(one.text, "") for one in questions], "options": options}
    (folder / "job.json").write_text(json.dumps(job))
    return settings


def ours(folder: Path, settings: list[str]) -> list[dict[str, float]]:
    subprocess.run([sys.executable, "-m", "memsearcher", "train", *settings], check=True, stdout=sys.stderr)
    return [
        {"seconds": sum(line[name] for name in line if name.startswith("time_")), "tokens": line["sampled_tokens"]}
        for line in read_log(folder / "run/metrics.jsonl")
    ]


def theirs(folder: Path, python: Path) -> Any:
    private = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    subprocess.run(
        [python, Path(__file__).with_name("peer_trl.py"), folder], check=True, env=private, stdout=sys.stderr
    )
    return json.loads((folder / "steps.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--questions", type=Path, required=True, help="a file of real questions")
    parser.add_argument("--env", type=Path, default=Path(".venv-trl"))
    parser.add_argument("--steps", type=int, default=3, help="timed, after one that is not")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    python = install(arguments.env)
    with tempfile.TemporaryDirectory() as scratch:
        settings = write_job(folder := Path(scratch), arguments.questions, 1 + arguments.steps)
        sides = {"ours": ours(folder, settings), "trl": theirs(folder, python)}
    figures = {}
    for side, steps in sides.items():
        figures[f"{side}_seconds"] = median(step["seconds"] for step in steps[1:])
        figures[f"{side}_sampled_tokens"] = fmean(step["tokens"] for step in steps[1:])
    figures["time_share"] = figures["ours_seconds"] / figures["trl_seconds"]
    print(json.dumps(figures) if arguments.json else "\n".join(f"{key}: {own}" for key, own in figures.items()))


if __name__ == "__main__":
    main()
