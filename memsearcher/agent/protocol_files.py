"""Protocols by name or from a file, and changes to them."""

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from memsearcher.agent.protocol import PROTOCOL_FILE, Protocol, fill
from memsearcher.utils.errors import UserError, did_you_mean
from memsearcher.utils.files import read_record
from memsearcher.utils.settings import as_choice, choices, compose_settings, is_yaml, shipped, validate


def load_protocol(name: str) -> Protocol:
    """A shipped protocol by name, a YAML file, a `protocol.json`, or a folder that holds one."""
    if name in choices("protocol") or is_yaml(name):
        values = compose_settings(f"protocol/{as_choice('protocol', name)}")["protocol"]
        return with_limits_stated(validate(Protocol, values, f"Bad protocol in {name}"))
    path = Path(name).expanduser()
    if not (path := path / PROTOCOL_FILE if path.is_dir() else path).is_file():
        named = choices("protocol")
        raise UserError(
            f"There is no protocol '{name}'.{did_you_mean(name, named)} "
            f"Give a YAML file, a {PROTOCOL_FILE}, or: {', '.join(named)}."
        )
    return validate(Protocol, read_record(path), f"Bad protocol in {path}")


def for_agent(protocol: Protocol, agent: str) -> Protocol:
    """`protocol` with that built-in agent's prompts in place of its own. Its budgets stay."""
    if agent == protocol.agent:
        return protocol
    if protocol.is_original:
        raise UserError(f"The original protocol is for the memsearcher agent only. Give {agent} --protocol default.")
    if protocol.has_own_agent and agent == "memsearcher" and "{memory}" in protocol.user:
        return replace(protocol, agent=agent)
    default = asdict(load_protocol("default"))
    texts = {name: default[name] for name in ("agent", "system", "user", "prefill", "memory_instruction", "tools")}
    values = asdict(protocol) | texts | compose_settings(f"agent/{agent}").get("protocol", {})
    return with_limits_stated(validate(Protocol, values))


def with_changes(protocol: Protocol, changes: Mapping[str, Any]) -> Protocol:
    if not changes:
        return protocol
    values = asdict(protocol) | {key.removeprefix("protocol."): value for key, value in changes.items()}
    changed = validate(Protocol, values, "Bad --set", known=asdict(protocol))
    return with_limits_stated(changed) if any(key.endswith(("_top_n", "system")) for key in changes) else changed


def with_limits_stated(protocol: Protocol) -> Protocol:
    """A prompt that promised other limits than the protocol's would make every call a bad one."""
    system = _default_system() if is_default_system(protocol.system) else protocol.system
    limits = {name: str(getattr(protocol, name)) for name in ("default_top_n", "max_top_n")}
    return replace(protocol, system=fill(system, **limits))


def is_default_system(text: str) -> bool:
    """Whether it is the default protocol's, with any limits filled in."""
    return bool(re.fullmatch(re.sub(r"\\\{\w+_top_n\\\}", r"\\d+", re.escape(_default_system())), text))


def _default_system() -> str:
    return str(shipped("protocol/default")["system"])
