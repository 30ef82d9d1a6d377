"""Protocols by name or from a file."""

from dataclasses import asdict
from pathlib import Path

from memsearcher.agent.protocol import PROTOCOL_FILE, Protocol
from memsearcher.utils.errors import UserError
from memsearcher.utils.files import read_record
from memsearcher.utils.settings import choices, compose_settings, validate


def load_protocol(name: str) -> Protocol:
    """A shipped protocol by name, a `protocol.json`, or a folder that holds one."""
    path = Path(name) / PROTOCOL_FILE if Path(name).is_dir() else Path(name)
    if name in choices("protocol"):
        return validate(Protocol, compose_settings(f"protocol/{name}")["protocol"])
    if not path.is_file():
        raise UserError(f"There is no protocol '{name}'. Give a {PROTOCOL_FILE}, or: {', '.join(choices('protocol'))}.")
    return validate(Protocol, read_record(path), f"Bad protocol in {path}")


def for_agent(protocol: Protocol, agent: str) -> Protocol:
    """`protocol` with that agent's prompts in place of its own. Its budgets stay."""
    if agent == protocol.agent:
        return protocol
    if protocol.is_original:
        raise UserError(f"The original protocol is for the memsearcher agent only. Give {agent} --protocol default.")
    default = asdict(load_protocol("default"))
    texts = {name: default[name] for name in ("agent", "system", "user", "prefill", "memory_instruction")}
    return validate(Protocol, asdict(protocol) | texts | compose_settings(f"agent/{agent}").get("protocol", {}))
