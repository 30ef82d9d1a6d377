"""A run's `config.yaml`: reading it, and which of its settings decide the results."""

from pathlib import Path
from typing import Any

import yaml

from memsearcher.storage.migrate import upgrade
from memsearcher.storage.run_layout import CONFIG

# Prefixes of the settings that say how a run is carried out or reported, and not what it learns.
AFFECTS_NO_RESULT = (
    "save_",
    "keep_last",
    "validate_every",
    "allow_changes",
    "recovery.",
    "timeouts.",
    "logger",
    "project_name",
    "experiment_name",
    "cluster.",
    "sampler.gpu",
    "sampler.cpu",
    "data.dir",
    "data.download.",
    "retriever.url",
    "rollout.save_every",
    "learner.micro_batch_tokens",
    "learner.compile",
    "learner.activation_checkpointing",
)


def read_run_config(folder: Path) -> dict[str, Any] | None:
    """Return the settings in a run's or a checkpoint's folder, or None if no run of ours wrote a config there."""
    try:
        stored = yaml.safe_load((folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError):
        return None
    if not isinstance(stored, dict) or not stored.keys() >= {"format_version", "protocol", "rollout"}:
        return None
    return upgrade(folder / CONFIG, stored)
