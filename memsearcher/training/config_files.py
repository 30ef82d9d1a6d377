"""From a command line or Python's arguments to a `Config`, and from a `Config` to a run's `config.yaml`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter

from memsearcher.agent.protocol_files import is_default_system, load_protocol, with_limits_stated
from memsearcher.agent.runner import AgentCode
from memsearcher.algorithm.advantages import ADVANTAGES
from memsearcher.algorithm.rewards import REWARDS
from memsearcher.algorithm.settings import IMPLIED
from memsearcher.learner.objective import load_objective
from memsearcher.training.config import Config, Functions
from memsearcher.utils.errors import UserError
from memsearcher.utils.files import FORMAT_VERSION
from memsearcher.utils.run_layout import CONFIG
from memsearcher.utils.settings import (
    GROUPS,
    as_choice,
    choices,
    compose_settings,
    flatten,
    is_choice,
    is_yaml,
    store_choice,
    validate,
)
from memsearcher.utils.user_code import Function

_BEFORE_THEY_EXISTED = {"data.drop_last": False, "learner.mini_batches": "even"}  # Of settings that recipes change.
_FUNCTIONS = ("reward", "advantage", "loss.objective", "agent", "tools", "retriever")


def load_config(overrides: Sequence[str], settings: Mapping[str, Any] | None = None) -> Config:
    """`overrides` are Hydra's. `settings` come after them, nested or dotted, and may hold functions."""
    overrides, updates, given = _sorted_out(overrides, dict(flatten(settings or {})))
    values = compose_settings("train", overrides, updates)
    stored = _stored(Path(str(values["save_path"])).expanduser())
    if older := _predated(stored):
        values = compose_settings("train", [*(f"{key}={value}" for key, value in older.items()), *overrides], updates)
    agent = given.get("agent") or values.get("agent")
    values.pop("agent", None)
    config = validate(Config, with_implied(values) | {"functions": None})

    reward = Function("reward", given.get("reward", config.reward), REWARDS)
    advantage = Function("advantage", given.get("advantage", config.advantage), ADVANTAGES)
    functions = Functions(
        reward.taking("trajectory", "question", arguments=config.reward_args),
        advantage.taking("group", arguments=config.advantage_args),
        load_objective(config.loss, given.get("loss.objective")),
        AgentCode(agent, given.get("tools", config.tools)),
        Function("retriever", given["retriever"]).taking("query", "top_n") if "retriever" in given else None,
    )
    protocol = functions.agent.fitted(with_limits_stated(config.protocol))
    if is_default_system(protocol.system) and is_default_system(before := str(stored.get("protocol.system"))):
        protocol = replace(protocol, system=before)  # A run goes on with the limits that its prompt stated.
    return replace(
        config,
        reward=reward.name,
        advantage=advantage.name,
        tools=[tool.function.name for tool in functions.agent.tools.values()],
        loss=replace(config.loss, objective=functions.objective.name),
        protocol=protocol,
        functions=functions,
    )


def with_implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """An advantage or a denominator that is left null is the one that goes with the objective."""
    loss = values["loss"]
    objective = str(loss["objective"])
    objective = objective if ":" in objective else objective.replace("-", "_")
    advantage, denominator = IMPLIED.get(objective, IMPLIED["ppo"])
    loss = loss | {"objective": objective, "denominator": loss["denominator"] or denominator}
    return {**values, "advantage": values["advantage"] or advantage, "loss": loss}


def config_yaml(config: Config) -> str:
    """The resolved settings, as a run folder stores them. An older run stays without those that it predates."""
    values = {"format_version": FORMAT_VERSION, **TypeAdapter(Config).dump_python(config, mode="json")}
    for key, before in _predated(_stored(config.save_path)).items():
        section, name = key.split(".")
        if values[section][name] == before:
            del values[section][name]
    if records := config.functions.records:
        values["code"] = records
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _sorted_out(overrides: Sequence[str], settings: dict[str, Any]) -> tuple[list[str], dict[str, Any], dict[str, Any]]:
    """Hydra's overrides, the values to set after them, and the functions and names of code, which it cannot hold."""
    rest, chosen = [], {}
    for override in overrides:
        key, is_set, value = override.partition("=")
        if key in GROUPS and is_set and value != "null" and not value.startswith("{"):
            chosen[key] = value[1:-1] if value[:1] == value[-1:] in ("'", '"') else value
        else:
            rest.append(override)
    plain = {key: _plain(value) for key, value in settings.items()}
    chosen |= {key: os.fspath(settings[key]) for key in GROUPS if isinstance(plain.get(key), str)}
    given = {key: plain.pop(key) for key in _FUNCTIONS if callable(plain.get(key))}
    if not isinstance(tools := given.get("tools") or plain.pop("tools", None), list | None):
        tools = [tools]
    given |= {} if tools is None else {"tools": tools}
    if isinstance(retriever := plain.get("retriever"), str):
        plain["retriever.url" if "://" in retriever else "retriever.index"] = plain.pop("retriever")
    for group, name in chosen.items():
        plain.pop(group, None)
        if not is_choice(group, name):
            given[group] = name
        elif group == "protocol" and (name.endswith(".json") or "/" in name) and not is_yaml(name):
            rest.insert(0, f"protocol={store_choice('protocol', _plain(asdict(load_protocol(name)), as_text=True))}")
        elif re.fullmatch(r"[\w-]+", choice := as_choice(group, name)):
            rest.insert(0, f"{group}={choice}")
        else:
            raise UserError(f"There is no {group} '{name}'. Give a .yaml file, or: {', '.join(choices(group))}.")
    return rest, plain, given


def _plain(value: Any, as_text: bool = False) -> Any:
    """As OmegaConf takes it. In a path or a stored prompt, `${` is text and no reference."""
    if isinstance(value, list | tuple):
        return [_plain(one, as_text) for one in value]
    if isinstance(value, dict):
        return {key: _plain(one, as_text) for key, one in value.items()}
    if isinstance(value, os.PathLike) or (as_text and isinstance(value, str)):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    return value


def _stored(run: Path) -> dict[str, Any]:
    """The dotted settings of a run that has checkpoints."""
    try:
        return dict(flatten(yaml.safe_load((run / CONFIG).read_bytes()))) if any(run.glob("*/actor")) else {}
    except (OSError, AttributeError, yaml.YAMLError):  # It is no run, which claiming the folder will tell.
        return {}


def _predated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A run from before one of these settings existed goes on as it began."""
    return {key: value for key, value in _BEFORE_THEY_EXISTED.items() if stored and key not in stored}
