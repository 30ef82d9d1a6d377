"""The run folder: one writer at a time, and never two experiments mixed in it."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from memsearcher.errors import UserError
from memsearcher.files import locked, write_text
from memsearcher.learning.checkpoints import saved_steps
from memsearcher.settings import flatten
from memsearcher.training.config import Config, config_yaml

CONFIG, METRICS, SUMMARY = "config.yaml", "metrics.jsonl", "summary.json"
WORLD, INDEX, WARM_START, ROLLOUTS, EVALUATION = "world", "index", "sft", "rollout", "eval"

# Prefixes of keys. These say how a run is carried out or reported, not what it learns.
_FREE_ON_RESUME = (
    *("steps", "save_", "device", "logger", "project_name", "experiment_name", "cluster.", "sampler."),
    *("data.dir", "data.test", "retriever.url", "retriever.index", "rollout.save_every"),
    *("learner.micro_batch_tokens", "learner.activation_checkpointing", "learner.max_skipped_updates"),
)
_SHAPE_WARM_START = ("model", "seed", "demo", "data.train", "protocol.", "sft.")
_SHAPE_INDEX = ("seed", "demo", "retriever.corpus", "retriever.encoder", "retriever.vectors")


@contextmanager
def claim_folder(config: Config) -> Iterator[None]:
    """Lock `save_path`, refuse settings that contradict its checkpoints, and store the settings in it."""
    run = config.save_path
    with locked(run, f"Another run is writing to {run}. Wait for it, or set another save_path."):
        resolved = config_yaml(config)
        _check_contents(run, yaml.safe_load(resolved))
        write_text(run / CONFIG, resolved)
        yield


def _check_contents(run: Path, settings: dict[str, Any]) -> None:
    stored = yaml.safe_load((run / CONFIG).read_bytes()) if (run / CONFIG).is_file() else None
    if not isinstance(stored, dict) or "format_version" not in stored:
        ours = (CONFIG, METRICS, SUMMARY, WORLD, INDEX, WARM_START, ROLLOUTS, EVALUATION)
        if saved_steps(run) or any((run / name).exists() for name in ours):
            raise UserError(f"{run} holds files that a run would overwrite, and is not a run. Set another save_path.")
        return
    before, now = _comparable(stored), _comparable(settings)
    changed = [key for key in now if key in before and before[key] != now[key]]
    if saved_steps(run):
        conflicts = [key for key in changed if not key.startswith(_FREE_ON_RESUME)]
    else:
        conflicts = [key for key in changed if key.startswith(_SHAPE_WARM_START) and saved_steps(run / WARM_START)]
    if conflicts:
        told = ", ".join(f"{key}={before[key]:.60}" for key in conflicts[:5])
        raise UserError(f"{run} has checkpoints made with {told}. Use those settings to resume, or another save_path.")
    if any(key.startswith(_SHAPE_INDEX) for key in changed):
        shutil.rmtree(run / INDEX, ignore_errors=True)


def _comparable(settings: dict[str, Any]) -> dict[str, str]:
    """Paths inside the run folder are made relative to it, so that it can be moved."""
    values = {key: str(value).replace(f"{settings['save_path']}/", "") for key, value in flatten(settings)}
    return values | ({"model": "the demo's"} if settings["demo"] else {})
