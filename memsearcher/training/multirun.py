"""`train --multirun`: a run for each combination of the values that are given with commas."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from memsearcher.training.config import Config
from memsearcher.training.config_files import load_config
from memsearcher.utils.errors import UserError
from memsearcher.utils.settings import unreadable

MAX_RUNS = 1000


def sweep(overrides: Sequence[str]) -> list[Config]:
    """All are checked before the first starts. Unless `save_path` tells them apart, each gets a folder inside it."""
    values = [_values(override) for override in overrides]
    if math.prod(map(len, values)) > MAX_RUNS:
        raise UserError(f"That would be more than {MAX_RUNS} runs. Give fewer values.")
    combinations = list(itertools.product(*values))
    configs = [load_config(combination) for combination in combinations]
    swept = [place for place, given in enumerate(values) if len(given) > 1]
    names = [_folder_name([combination[place] for place in swept]) for combination in combinations]
    apart = len({config.save_path for config in configs}) == len(configs)
    if len(set(names)) < len(names) and not apart:
        raise UserError(
            f"Two runs would both be {max(names, key=names.count)}. Give each value once, or rename a file."
        )

    def placed(combination: Sequence[str], config: Config, name: str) -> Config:
        settings: dict[str, Any] = {"experiment_name": name} if name and config.experiment_name == "run" else {}
        return load_config(combination, settings | ({} if apart else {"save_path": config.save_path / name}))

    return list(map(placed, combinations, configs, names))


def _values(override: str) -> list[str]:
    """The override once for each of its values. Hydra also reads `range(3)`."""
    try:
        (parsed,) = OverridesParser.create().parse_overrides([override])
        if not parsed.is_sweep_override():
            return [override]
        found = itertools.islice(parsed.sweep_string_iterator(), MAX_RUNS + 1)
        return [f"{parsed.get_key_element()}={value}" for value in found]
    except HydraException:
        raise unreadable(override) from None


def _folder_name(overrides: Sequence[str]) -> str:
    """Such as max_memory_tokens-8_seed-0, with no sign that a shell or Hydra would need quoted."""
    pairs = (override.split("=", 1) for override in overrides)
    parts = (f"{key.rpartition('.')[2]}-{value.rpartition('/')[2]}" for key, value in pairs)
    return "_".join(re.sub(r"[^A-Za-z0-9_.-]+", "-", part).strip("-") for part in parts)
