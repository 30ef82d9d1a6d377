"""Sharded checkpoints, which any number of ranks can load.

RUN/global_step_N/actor/
    *.distcp, .metadata     float32 weights and optimiser state, by torch.distributed.checkpoint
    checkpoint.json         the precision that the run computed in
    protocol.json
    huggingface/            the start model's config and tokenizer files, as they were
"""

import re
import shutil
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from memsearcher.agent.protocol import Protocol
from memsearcher.errors import UserError
from memsearcher.files import read_record, write_record
from memsearcher.learning.settings import Precision

ACTOR = "actor"
MANIFEST = "checkpoint.json"
MODEL_FILES = "huggingface"

_MODEL_FILE_PATTERNS = (
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
)


def step_folder(run: Path, step: int) -> Path:
    return run / f"global_step_{step}"


def saved_steps(run: Path) -> list[int]:
    matches = (re.fullmatch(r"global_step_(\d+)", folder.parent.name) for folder in run.glob(f"*/{ACTOR}"))
    return sorted(int(match[1]) for match in matches if match)


def save_checkpoint(
    folder: Path, policy: Any, optimizer: Any, start_model: Path, protocol: Protocol, precision: Precision
) -> None:
    """Collective. `folder/actor` appears only once it is whole."""
    partial = folder / f".{ACTOR}.partial"
    if dist.get_rank() == 0:
        shutil.rmtree(partial, ignore_errors=True)
        copy_model_files(start_model, partial / MODEL_FILES)
        protocol.save(partial)
        write_record(partial / MANIFEST, {"precision": precision})
    dist.barrier()
    dcp.save(_state(policy, optimizer), checkpoint_id=partial)
    if dist.get_rank() == 0:
        partial.rename(folder / ACTOR)
    dist.barrier()


def load_checkpoint(folder: Path, policy: Any, optimizer: Any) -> None:
    """Collective."""
    read_record(folder / ACTOR / MANIFEST)
    state = _state(policy, optimizer)
    load_shards(state, folder / ACTOR)
    set_state_dict(policy, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def load_shards(state: dict[str, Any], actor: Path, no_dist: bool = False) -> None:
    """Fill the tensors of `state` in place."""
    try:
        dcp.load(state, checkpoint_id=actor, no_dist=no_dist)
    except dcp.CheckpointException as error:
        raise damaged(actor, next(iter(error.failures.values()))[0]) from error


def damaged(actor: Path, cause: BaseException) -> UserError:
    return UserError(
        f"{actor} cannot be read ({cause!r:.200}). Restore it, or move {actor.parent} away to use an earlier step."
    )


def copy_model_files(source: Path, target: Path) -> None:
    """Copied, not saved again: transformers 5 would rewrite them in ways that version 4 silently misreads."""
    target.mkdir(parents=True, exist_ok=True)
    for pattern in _MODEL_FILE_PATTERNS:
        for file in filter(Path.is_file, source.glob(pattern)):
            shutil.copyfile(file, target / file.name)


def _state(policy: Any, optimizer: Any) -> dict[str, Any]:
    return dict(zip(("model", "optimizer"), get_state_dict(policy, optimizer), strict=True))
