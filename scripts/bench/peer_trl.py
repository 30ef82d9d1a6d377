"""TRL's side of peer.py, which runs it in TRL's environment. It reads FOLDER/job.json and writes FOLDER/steps.json."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.monotonic()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.monotonic() - self._started)


def no_answer(completions: list[str], **_: Any) -> list[float]:
    """Neither side skips tied groups, so the rewards do not change the work."""
    return [0.0] * len(completions)


def main(folder: Path) -> None:
    job, clock = json.loads((folder / "job.json").read_text()), Clock()
    config = GRPOConfig(str(folder / "trl"), **job["options"], logging_steps=1, save_strategy="no", report_to="none")
    prompts = Dataset.from_dict({"prompt": job["prompts"]})
    trainer = GRPOTrainer(job["model"], no_answer, config, prompts, callbacks=[clock])
    trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "loss" in line]
    steps = [{"seconds": seconds, "tokens": tokens} for seconds, tokens in zip(clock.seconds, lengths, strict=True)]
    (folder / "steps.json").write_text(json.dumps(steps))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
