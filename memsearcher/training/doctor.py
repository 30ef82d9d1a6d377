"""The checks that a run makes, all at once and without stopping at the first, and its needs in memory and on disk."""

import importlib.metadata
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from memsearcher.cluster import Cluster
from memsearcher.errors import UserError
from memsearcher.hub import tokenizer_folder
from memsearcher.learning.checkpoints import saved_steps
from memsearcher.learning.footprint import Footprint, estimate
from memsearcher.original.prompts import with_imported_texts
from memsearcher.samplers.tokenizer import load_chat
from memsearcher.scratch import scratch_folder
from memsearcher.training.config import Config
from memsearcher.training.hardware import choose_hardware, settled_precision
from memsearcher.training.layout import WORLD
from memsearcher.training.prepare import check_packages, check_retriever_settings, read_data

_GB = 1e9
_PROCESS_BYTES = 1e9  # Libraries, and on a GPU the CUDA context.
_ENGINE_BYTES = 2e9  # vLLM's activations and CUDA graphs.
_SAVE_MEMORY = "Lower learner.micro_batch_tokens, add ranks, or set learner.lora_rank."

Findings = dict[str, tuple[bool, str]]


def examine(config: Config, gpu_gb: float | None) -> tuple[Findings, dict[str, float]]:
    """Whether each check passed, with what it found, and the estimates in GB. No weights are fetched or loaded."""
    with scratch_folder() as scratch, Cluster() as cluster:
        doctor = _Doctor(_with_demo_world(config, scratch) if config.demo else config, cluster.gpus_by_node(), gpu_gb)
        findings: Findings = {}
        checks: list[Callable[[], str]] = [doctor.packages, doctor.hardware, doctor.questions, doctor.retriever]
        for check in [*checks, doctor.protocol, doctor.memory, doctor.disk]:
            try:
                findings[check.__name__] = True, check()
            except UserError as error:
                findings[check.__name__] = False, str(error)
        return findings, doctor.figures


class _Doctor:
    def __init__(self, config: Config, gpus_by_node: list[int], gpu_gb: float | None) -> None:
        planned = [config.cluster.ranks_per_node + config.sampler.gpus] * config.cluster.nodes
        self._config, self._gpus_by_node, self._gpu_gb = config, planned if gpu_gb else gpus_by_node, gpu_gb
        self._on_gpus = config.device == "cuda" or (config.device == "auto" and any(self._gpus_by_node))
        budgets = config.protocol.prompt_budget + config.protocol.response_budget
        self._context_tokens, self._num_questions = budgets, 0
        self.figures: dict[str, float] = {}

    def packages(self) -> str:
        check_packages(self._config)
        return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("torch", "transformers", "ray"))

    def hardware(self) -> str:
        found = choose_hardware(self._config, self._gpus_by_node)
        return f"{self._config.cluster.ranks} rank(s) on {found.device} in {found.precision}, with {found.engine}"

    def questions(self) -> str:
        training, held_out = read_data(self._config)
        self._num_questions = len(training)
        return f"{len(training)} to train on, {sum(dataset.count for dataset in held_out)} held out"

    def retriever(self) -> str:
        check_retriever_settings(self._config, self._config.cluster.nodes)
        return f"{url} answers" if (url := self._config.retriever.url) else "the run serves its own"

    def protocol(self) -> str:
        chat = load_chat(tokenizer_folder(self._config.model), with_imported_texts(self._config.protocol))
        self._context_tokens = chat.max_context_tokens
        return f"'{chat.protocol.name}' fits the model, with contexts of up to {chat.max_context_tokens} tokens"

    def memory(self) -> str:
        needs, cluster, sampler = self._footprint(), self._config.cluster, self._config.sampler
        learning, engine = needs.learning + _PROCESS_BYTES, needs.sampler / sampler.tensor_parallel
        if not self._on_gpus:
            learning = sampling = cluster.ranks_per_node * learning + engine + _PROCESS_BYTES
            room = float(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        else:
            card = torch.cuda.mem_get_info()[1] if torch.cuda.is_available() else 0
            room = self._gpu_gb * _GB if self._gpu_gb else card
            given = sampler.gpu_memory_share * room or engine + _ENGINE_BYTES
            sampling = given + (0 if sampler.gpus else needs.resting + _PROCESS_BYTES)
        self.figures |= {"learning_gb": learning / _GB, "sampling_gb": sampling / _GB}
        told = f"About {learning / _GB:.1f} GB while learning and {sampling / _GB:.1f} GB while sampling"
        if not room:
            return f"{told}, on each GPU. Give --gpu-gb to compare that with a card."
        told += f", of {room / _GB:.0f} GB on each {'GPU' if self._on_gpus else 'node'}."
        if learning > room:
            raise UserError(f"{told} {_SAVE_MEMORY}")
        if sampling > room:
            raise UserError(f"{told} Lower sampler.gpu_memory_share.")
        if self._on_gpus and given < engine + _ENGINE_BYTES:
            raise UserError(
                f"{told} vLLM needs {(engine + _ENGINE_BYTES) / _GB:.1f} GB: raise sampler.gpu_memory_share."
            )
        return told

    def disk(self) -> str:
        config, needs = self._config, self._footprint()
        steps = config.steps or math.ceil(self._num_questions / config.rollout.questions)
        kept = min(config.keep_last or math.inf, math.ceil(steps / config.save_every) + 1) + bool(config.validate_every)
        needed = max(kept + 1 - len(saved_steps(config.save_path)), 1) * needs.checkpoint + needs.sampler
        nearest = next(own for own in (config.save_path, *config.save_path.parents) if own.exists())
        free = shutil.disk_usage(nearest).free
        self.figures |= {"checkpoint_gb": needs.checkpoint / _GB, "disk_gb": needed / _GB}
        told = (
            f"About {needed / _GB:.1f} GB, at {needs.checkpoint / _GB:.1f} GB a checkpoint; {free / _GB:.0f} GB free."
        )
        if needed > free:
            raise UserError(f"{told} Lower keep_last, or choose another save_path.")
        return told

    def _footprint(self) -> Footprint:
        config, folder = self._config, tokenizer_folder(self._config.model)
        if not (folder / "config.json").is_file():
            raise UserError(f"{folder} has no config.json. Set model (MODEL_PATH) to a Hugging Face model.")
        precision = settled_precision(config, "cuda" if self._on_gpus else "cpu")
        ranks, with_reference = config.cluster.ranks, config.loss.kl_coef > 0
        return estimate(folder, config.learner, precision, ranks, with_reference, self._context_tokens)


def _with_demo_world(config: Config, scratch: Path) -> Config:
    """The demo makes its own model and data. Here they go into `scratch`, so that `save_path` is not touched."""
    from memsearcher.training.demo import write_demo

    write_demo(world := scratch / WORLD, config.protocol, config.seed)
    data = replace(config.data, train=[world / "train.jsonl"], test=[world / "held_out.jsonl"])
    retriever = replace(config.retriever, corpus=world / "corpus.jsonl")
    return replace(config, model=str(world / "model"), data=data, retriever=retriever)
