"""The checks before a run. `train` stops at the first that fails, and `doctor` reports them all."""

import importlib.util
import logging
import pickle
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from memsearcher.agent.chat import Chat
from memsearcher.agent.protocol import PROMPT_FIELDS, PROTOCOL_FILE
from memsearcher.agent.protocol_files import load_protocol
from memsearcher.core.trajectory import Question, Reply, StopReason, Trajectory, Turn
from memsearcher.datasets.corpus import read_corpus
from memsearcher.inference.gpus import Card, expects_gpus, memory_share
from memsearcher.inference.tokenizer import load_chat
from memsearcher.inference.weights import GIVE_A_MODEL, causal_config, check_weights, find_adapter, with_adapter_merged
from memsearcher.learner.checkpoints import saved_steps, step_folder
from memsearcher.learner.export import is_merged
from memsearcher.original.prompts import with_imported_texts
from memsearcher.retrieval.build.run_index import is_current
from memsearcher.retrieval.manifest import Manifest
from memsearcher.retrieval.server.client import check_retriever
from memsearcher.storage.run_layout import INDEX, WARM_START
from memsearcher.training.checkpoints import stored_progress
from memsearcher.training.config import Config, RecoverySettings
from memsearcher.training.data import RunData, held_out_texts, questions_sha256, read_data, require_files
from memsearcher.training.resume import changes_index, check_inputs
from memsearcher.training.run_folder import changed_settings, check_folder
from memsearcher.training.scoring import rewards_of
from memsearcher.training.setup import (
    Hardware,
    Node,
    choose_device,
    choose_hardware,
    for_cards,
    inspect_this_node,
    without_sampler,
)
from memsearcher.training.sft.demonstrations import saved_demonstrations
from memsearcher.training.sft.user_data import read_demonstrations
from memsearcher.utils.cluster import Cluster
from memsearcher.utils.errors import UserError
from memsearcher.utils.hub import first_line, model_folder, tokenizer_folder, weight_files

log = logging.getLogger(__name__)

_PROMPT_FIELDS = ("rules", *PROMPT_FIELDS)


@dataclass
class Plan:
    """What a run would use. Each part is found when it is first asked for, and none is written to `save_path`."""

    config: Config
    cluster: Cluster
    inputs: Config  # The same config, or one that reads the demo's generated files from a scratch folder.
    samples: bool = True  # False for the warm start alone and for a replay, which need no engine.
    replay_of: Path | None = None
    gpus_are_planned: bool = False  # True if they are not this machine's, as with `doctor --gpu-gb`.

    @cached_property
    def needs(self) -> Config:
        """The config, less the hardware that this command does not use."""
        return self.config if self.samples else without_sampler(self.config)

    @cached_property
    def gpus_by_node(self) -> list[int]:
        if self.gpus_are_planned:
            return [self.config.cluster.ranks_per_node + self.config.sampler.gpus] * self.config.cluster.nodes
        return self.cluster.gpus_by_node()

    @property
    def on_gpus(self) -> bool:
        return choose_device(self.config, self.gpus_by_node) == "cuda"

    @cached_property
    def hardware(self) -> Hardware:
        hardware = choose_hardware(self.needs, self.gpus_by_node, self.gpus_are_planned, bool(self.cluster.address))
        return for_cards(hardware, self.config, self.cards) if hardware.device == "cuda" else hardware

    @cached_property
    def cards(self) -> list[Card]:
        with suppress(UserError):  # `check_machines` reports it.
            return [card for node in self.nodes for card in node.cards]
        return []

    @property
    def uses_ray(self) -> bool:
        with suppress(UserError):  # `check_hardware` reports it.
            return self.hardware.backend == "ray"
        return False

    @cached_property
    def nodes(self) -> list[Node]:
        config = self.needs
        for_vllm = config.sampler.engine != "transformers" and config.cluster.backend != "local"
        if self.gpus_are_planned:
            return []
        if self.cluster.address:
            return self._inspect_cluster(for_vllm)
        try:
            return [inspect_this_node(self.on_gpus or (config.device != "cpu" and expects_gpus()), for_vllm)]
        except UserError as error:
            if self.on_gpus or config.device == "cuda":
                raise
            log.warning("The run is on the CPU, because device is auto. %s", error)
            return []

    def _inspect_cluster(self, for_vllm: bool) -> list[Node]:
        from memsearcher.training.nodes import inspect_cluster

        config = self.needs
        min_gpus = 0
        if self.on_gpus:
            min_gpus = 1 if config.sampler.gpus else config.cluster.ranks_per_node
        packages = ["torch", "transformers"]
        if config.learner.lora_rank:
            packages.append("peft")
        if config.sampler.engine == "vllm" or (for_vllm and self.on_gpus):
            packages.append("vllm")
        return inspect_cluster(min_gpus, for_vllm, packages, config.timeouts.start)

    @cached_property
    def data(self) -> RunData:
        return read_data(self.inputs)

    @cached_property
    def model_files(self) -> Path:
        """The folder with the start model's config and tokenizer."""
        return tokenizer_folder(self.inputs.model)

    @cached_property
    def chat(self) -> Chat:
        return load_chat(self.model_files, with_imported_texts(self.config.protocol))

    @cached_property
    def has_built_index(self) -> bool:
        """Whether the run folder has an index that was built with these settings."""
        changes = changed_settings(self.config, self.replay_of)
        return (self.config.save_path / INDEX).exists() and not changes_index(changes)

    @cached_property
    def must_build_index(self) -> bool:
        settings = self.inputs.retriever
        if settings.index or not settings.corpus:
            return False
        return not (self.has_built_index and is_current(self.config.save_path / INDEX, settings.corpus))

    @cached_property
    def passages_sha256(self) -> str | None:
        """The hash of the retriever's passages, if that is known before the run."""
        settings = self.inputs.retriever
        if self.config.functions.retriever:
            return None
        if settings.url:
            return check_retriever(settings.url).get("passages_sha256")
        if self.must_build_index:
            return None
        return Manifest.load(settings.index or self.config.save_path / INDEX).passages_sha256


def check_packages(plan: Plan) -> str:
    config = plan.config
    for package, is_needed in (("peft", config.learner.lora_rank), ("wandb", "wandb" in config.logger)):
        if is_needed and not importlib.util.find_spec(package):
            raise UserError(f"These settings need {package}. Run `pip install {package}`.")
    names = ["torch", "transformers", "ray"] if plan.uses_ray else ["torch", "transformers"]
    return ", ".join(f"{name} {importlib.import_module(name).__version__}" for name in names)


def check_code(plan: Plan) -> str:
    functions = plan.config.functions
    if plan.uses_ray:
        pickle.dumps((functions.objective, functions.agent, functions.retriever))  # These go to the workers.
    return ", ".join(f"{role} {record['name']}" for role, record in functions.records.items()) or "all built in"


def check_machines(plan: Plan) -> str:
    if plan.gpus_are_planned:
        return "not checked, because the cards are only planned"
    return describe_nodes(plan.nodes)


def check_hardware(plan: Plan) -> str:
    found, ranks = plan.hardware, plan.config.cluster.ranks
    if plan.on_gpus and not plan.gpus_are_planned:
        plan.cluster.require_free_gpus(ranks + plan.needs.sampler.gpus)
        if found.engine == "vllm" and plan.cards and not plan.cluster.address and not plan.needs.sampler.gpus:
            memory_share(plan.cards[0], plan.config.sampler.gpu_memory_share)
    return f"{ranks} rank(s) on {found.device} in {found.precision}, with {found.engine}, backend {found.backend}"


def check_save_path(plan: Plan) -> str:
    check_folder(plan.config, plan.replay_of)
    return f"{plan.config.save_path} can be used"


def check_questions(plan: Plan) -> str:
    data = plan.data
    to_validate = f" {len(data.validation)} to validate on," if data.validation else ""
    return f"{len(data.training)} to train on,{to_validate} {sum(dataset.count for dataset in data.test)} held out"


def check_search(plan: Plan) -> str:
    config, settings = plan.config, plan.inputs.retriever
    if function := config.functions.retriever:
        return f"the function {function.short_name}" if function.is_custom else "none is needed"
    if settings.url:
        check_retriever(settings.url)
        return f"{settings.url} answers"
    if len(plan.gpus_by_node) > 1:
        raise UserError("Other nodes cannot reach an embedded retriever. Set retriever.url (SEARCH_URL).")
    if settings.index:
        Manifest.load(settings.index)
        return "the run serves its own"
    if not settings.corpus:
        raise UserError("No retriever is set. Set retriever.url (SEARCH_URL), retriever.index or retriever.corpus.")

    require_files([settings.corpus], "retriever.corpus to your passages")
    if settings.vectors:
        require_files([settings.vectors], "retriever.vectors=null to encode the corpus")
    if not plan.must_build_index:
        Manifest.load(config.save_path / INDEX)
        return "the run serves its own"
    if plan.has_built_index and saved_steps(config.save_path) and not config.allow_changes:
        raise UserError(
            f"{settings.corpus} has changed since {config.save_path} was trained on it. "
            "Restore it, set another save_path, or set allow_changes=true to index it again and go on."
        )
    next(iter(read_corpus(settings.corpus)), None)  # The rest is read when it is indexed.
    return "the run indexes the corpus, and serves it"


def check_model(plan: Plan) -> str:
    config = causal_config(plan.model_files)
    width = plan.needs.sampler.tensor_parallel
    heads = getattr(config.get_text_config(), "num_attention_heads", width)
    if heads % width:
        raise UserError(f"sampler.tensor_parallel={width} must divide the model's {heads} heads. Change it.")
    return f"a causal language model of the type {config.model_type}"


def check_weight_files(plan: Plan) -> str:
    """Check the weights' headers, or their presence on Hugging Face. Nothing is downloaded or loaded."""
    name, folder = plan.inputs.model, plan.model_files
    files = weight_files(folder)
    is_local = Path(name).expanduser().is_dir() or (files and all(file.is_file() for file in files))
    if not is_local:
        return _check_on_hub(name)
    check_weights(model_folder(str(folder)))
    adapter = ", and an adapter that will be merged in" if find_adapter(folder) else ""
    return f"{sum(file.stat().st_size for file in files) / 1e9:.1f} GB in {len(files)} file(s){adapter}"


def check_protocol(plan: Plan) -> str:
    protocol = plan.chat.protocol
    saved = plan.model_files / PROTOCOL_FILE
    if saved.is_file():
        before = load_protocol(str(saved))
        if protocol.is_original:  # Another run must not download the authors' prompts only for this warning.
            before = with_imported_texts(before)
        if others := [name for name in _PROMPT_FIELDS if getattr(before, name) != getattr(protocol, name)]:
            log.warning(
                "The model was trained on the protocol '%s', and this run's has another %s. "
                "To keep its prompts, set protocol=%s.",
                before.name,
                ", ".join(others),
                saved,
            )
    return f"'{protocol.name}' fits the model, with contexts of up to {plan.chat.max_context_tokens} tokens"


def check_warm_start(plan: Plan) -> str:
    settings = plan.config.sft
    if not settings.steps:
        return "none"
    if plan.config.protocol.traits.reads_document:
        raise UserError("The reader has no supervised start. Set sft.steps=0, and distill.teacher to teach it.")
    if is_merged(step_folder(plan.config.save_path / WARM_START, settings.steps)):
        return "done"
    if settings.trajectories:
        held_out = held_out_texts(plan.inputs, plan.data.validation)
        saved_demonstrations(settings.trajectories, 1, plan.chat, held_out, quiet=True)
    if settings.data:
        read_demonstrations(settings.data, plan.chat)
    return f"{settings.steps} steps"


def check_teacher(plan: Plan) -> str:
    """Refuse a teacher whose tokens are not the student's. No weights are downloaded or loaded."""
    from transformers import AutoTokenizer

    teacher = plan.config.distill.teacher
    if not teacher:
        return "none"
    folders = (plan.model_files, tokenizer_folder(teacher))
    causal_config(folders[1])
    load_chat(folders[1], plan.chat.protocol)
    student_tokens, teacher_tokens = (AutoTokenizer.from_pretrained(folder).get_vocab() for folder in folders)
    if student_tokens != teacher_tokens:
        raise UserError(
            f"The teacher {teacher} has another tokenizer than {plan.config.model}, so it cannot score the student's "
            "tokens. Choose a teacher of the same family, or learn from its answers with sft.trajectories."
        )
    return f"{teacher} has the student's tokenizer"


def check_reward(plan: Plan) -> str:
    """Score one made-up answer with a reward that calls a server, so that a wrong address is found now."""
    reward = plan.config.functions.reward
    if not reward.declares("is_remote", False) or plan.config.skips_grpo:
        return reward.short_name
    question = Question("check", "What is the capital of Norway?", ("Oslo",))
    trajectory = Trajectory([Turn(replies=[Reply("\\boxed{Oslo}", ended=True)])], StopReason.ANSWERED, "Oslo")
    rewards_of([(trajectory, question)], replace(plan.config, recovery=RecoverySettings(0, wait_minutes=0)))
    return f"{reward.short_name} answers"


def check_resuming(plan: Plan) -> str:
    config = plan.config
    for step in reversed(saved_steps(config.save_path)):
        try:
            stored = stored_progress(config.save_path, step)
        except (UserError, OSError):  # A damaged checkpoint is set aside when the run goes on.
            continue
        hashes = {"data_sha256": questions_sha256(plan.data.training), "passages_sha256": plan.passages_sha256}
        check_inputs(config, stored, hashes)
        return f"there is a checkpoint of step {step}"
    return "there is no checkpoint"


Check = Callable[[Plan], str]  # It returns what it found, or raises a UserError.

ENVIRONMENT_CHECKS: dict[str, Check] = {
    "packages": check_packages,
    "code": check_code,
    "machines": check_machines,
    "hardware": check_hardware,
    "folder": check_save_path,
}
# A run makes these after it has claimed its folder, because the demo writes its inputs there.
INPUT_CHECKS: dict[str, Check] = {
    "questions": check_questions,
    "retriever": check_search,
    "model": check_model,
    "weights": check_weight_files,
    "protocol": check_protocol,
    "warm_start": check_warm_start,
    "teacher": check_teacher,
    "reward": check_reward,
    "resuming": check_resuming,
}


def describe_nodes(nodes: list[Node]) -> str:
    """Describe the nodes without their names or addresses, so that the text can go into a bug report."""

    def describe(node: Node) -> str:
        kinds = Counter(f"{card.name} ({card.gb:.0f} GB)" for card in node.cards)
        parts = [f"{count} x {kind}" for kind, count in kinds.items()]
        if not parts:
            parts.append("no GPU in use")
        if node.driver:
            parts.append(f"driver {node.driver}")
        if node.interface:
            parts.append(f"over {node.interface}")
        return ", ".join(parts)

    kinds = Counter(map(describe, nodes or [Node([], "")]))
    return "; ".join(f"{count} node(s): {kind}" for kind, count in kinds.items())


def start_model(name: str) -> Path:
    """Return the model's folder, downloaded if need be and with any adapter merged in. It must have every weight."""
    folder = model_folder(name)
    check_weights(folder)
    return with_adapter_merged(folder)


def _check_on_hub(name: str) -> str:
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(name)
    except Exception as error:  # The hub's errors share no base class.
        raise UserError(
            f"The weights of {name} are not in the cache, and Hugging Face cannot be asked ({first_line(error)}). "
            "Check the network, or download the model and give its folder."
        ) from error
    if not any(file.endswith(".safetensors") and "/" not in file for file in files):
        raise UserError(f"{name} has no safetensors weights. {GIVE_A_MODEL}")
    return "on Hugging Face, to be downloaded"
