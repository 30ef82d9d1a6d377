"""The training settings as types. `configs/train.yaml` has their defaults and explains each."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    GetPydanticSchema,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Strict,
)

from memsearcher.agent.interfaces import Sampling
from memsearcher.agent.protocol import Protocol
from memsearcher.agent.runner import AgentCode
from memsearcher.algorithm.settings import DISTILLATION, LossSettings
from memsearcher.inference.local import Engine
from memsearcher.learner.settings import LearnerSettings
from memsearcher.utils.errors import require
from memsearcher.utils.user_code import Function


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _as_text(value: Any) -> Any:
    """Convert a number back to text, because the command line reads `save_path=2026` as a number."""
    return str(value) if type(value) in (int, float) else value


Text = Annotated[str, BeforeValidator(_as_text)]
# Absolute, because Ray's workers need not share the driver's working directory.
FullPath = Annotated[Path, BeforeValidator(_as_text), AfterValidator(lambda path: path.expanduser().resolve())]
Paths = Annotated[list[FullPath], BeforeValidator(_as_list)]


@dataclass(frozen=True)
class DownloadSettings:
    benchmarks: Annotated[list[Literal["hotpotqa", "2wikimultihopqa"]], BeforeValidator(_as_list)]
    dir: FullPath | None
    train: PositiveInt
    test: PositiveInt


@dataclass(frozen=True)
class DataSettings:
    dir: Text
    train: Annotated[Paths, Field(min_length=1)]
    weights: list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None
    validation: Annotated[PositiveInt, Strict()] | Paths
    test: Paths
    test_limit: PositiveInt | None
    bridge_only: bool
    drop_last: bool
    download: DownloadSettings

    def __post_init__(self) -> None:
        has_each = self.weights is None or len(self.weights) == len(self.train)
        require(has_each, f"weights must have one number for each of the {len(self.train)} entries of data.train")


@dataclass(frozen=True)
class RetrieverSettings:
    url: str | None
    index: FullPath | None
    corpus: FullPath | None
    encoder: str
    vectors: FullPath | None
    function: str | None = None


@dataclass(frozen=True)
class ClusterSettings:
    backend: Literal["auto", "local", "ray"]
    nodes: PositiveInt
    ranks_per_node: PositiveInt
    threads: PositiveInt | None

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class SamplerSettings:
    engine: Engine
    tensor_parallel: PositiveInt
    gpus: NonNegativeInt
    gpu_memory_share: Annotated[float, Field(gt=0, lt=1)]
    cpu_cache_gib: PositiveFloat


@dataclass(frozen=True)
class RolloutSettings:
    questions: PositiveInt
    group_size: PositiveInt
    branches: NonNegativeInt
    finish_branches: bool
    sampling: Sampling
    save_every: NonNegativeInt
    refill_rounds: NonNegativeInt
    overlap: bool
    search_on_last_turn: bool

    def __post_init__(self) -> None:
        require(self.sampling.temperature > 0, "sampling.temperature must be above 0, or all trajectories are the same")
        require(self.group_size > 1 or self.branches, "group_size is 1, with nothing to compare. Raise it, or branches")


@dataclass(frozen=True)
class SFTSettings:
    steps: NonNegativeInt
    teacher: Literal["evidence", "demo"]
    data: FullPath | None
    trajectories: FullPath | list[FullPath] | None
    demonstrations: PositiveInt
    batch_size: PositiveInt
    learning_rate: PositiveFloat

    def __post_init__(self) -> None:
        require(not (self.data and self.trajectories), "data and trajectories are both set. Set one of them to null")
        require(self.steps or not self.data, "data is set, but sft.steps is 0. Set it to the number of steps")


@dataclass(frozen=True)
class DistillSettings:
    teacher: Text | None
    steps: NonNegativeInt
    learning_rate: PositiveFloat | None

    def __post_init__(self) -> None:
        require(bool(self.teacher) == bool(self.steps), "teacher and steps go together. Set both, or neither")


@dataclass(frozen=True)
class RecoverySettings:
    max_restarts: NonNegativeInt
    wait_minutes: NonNegativeFloat


@dataclass(frozen=True)
class Timeouts:
    start: PositiveFloat
    rollout: PositiveFloat
    learn: PositiveFloat
    sync: PositiveFloat
    save: PositiveFloat
    evaluate: PositiveFloat


@dataclass(frozen=True)
class Functions:
    """The functions that the settings name, loaded and bound to their arguments."""

    reward: Function
    advantage: Function
    objective: Function
    agent: AgentCode
    retriever: Function | None

    def set_step(self, step: int) -> None:
        """Give the step's number to the functions that take it."""
        for function in (self.reward, self.advantage, self.objective):
            function.set_step(step)

    @property
    def scores_memories(self) -> bool:
        return "answer_logprobs" in self.advantage.parameters

    @property
    def needs_finished_branches(self) -> bool:
        """Whether the advantage needs every branch's reward."""
        return bool(self.advantage.declares("needs_finished_branches", not self.scores_memories))

    @property
    def records(self) -> dict[str, Any]:
        """The name and hash of each custom function, by role."""
        functions = filter(None, (self.reward, self.advantage, self.objective, self.retriever))
        return {function.role: function.record for function in functions if function.is_custom} | self.agent.records


@dataclass(frozen=True)
class Config:
    model: Text
    save_path: FullPath
    seed: NonNegativeInt
    steps: NonNegativeInt | None
    save_every: PositiveInt
    save_minutes: PositiveFloat
    keep_last: PositiveInt | None
    validate_every: NonNegativeInt | None
    best_metric: Literal["em", "f1", "reward"]
    allow_changes: bool
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["auto", "fastest", "float32", "bfloat16"]
    demo: bool
    logger: Annotated[list[Literal["console", "tensorboard", "wandb"]], BeforeValidator(_as_list)]
    project_name: Text
    experiment_name: Text
    data: DataSettings
    retriever: RetrieverSettings
    cluster: ClusterSettings
    sampler: SamplerSettings
    rollout: RolloutSettings
    reward: str
    reward_args: dict[str, Any]
    advantage: str
    advantage_args: dict[str, Any]
    advantage_contexts: Literal["all", "last"]
    loss: LossSettings
    learner: LearnerSettings
    sft: SFTSettings
    distill: DistillSettings
    recovery: RecoverySettings
    timeouts: Timeouts
    tools: Annotated[list[str], BeforeValidator(_as_list)]
    protocol: Protocol
    functions: Annotated[Functions, GetPydanticSchema(lambda _, handler: handler(Any)), Field(exclude=True)]
    # The settings that may hold a secret and were given as ${oc.env:NAME}, by dotted key. They are stored like that.
    references: Annotated[dict[str, Any], Field(exclude=True)]
    # The dotted keys that the command or the user's own files set, as opposed to our defaults and recipes.
    explicit_keys: Annotated[frozenset[str], Field(exclude=True)]

    def __post_init__(self) -> None:
        traits = self.protocol.traits
        require(
            traits.calls_tools or traits.reads_document,
            "agent must be memsearcher or react for training, or reader, or one of your own",
        )
        require(self.steps != 0 or self.distill.steps, "steps must be 1 or more, unless distill.steps is set")
        require(
            self.data.validation or not self.validate_every,
            "validate_every needs data.validation: question files, or a number of training questions to set aside",
        )
        if self.cluster.backend == "local":
            require(
                self.cluster.ranks == 1 and self.sampler.engine != "vllm" and not self.sampler.gpus,
                "cluster.backend=local runs one rank with the transformers sampler. For more ranks, vLLM or "
                "sampler.gpus, set cluster.backend=ray",
            )
        if self.rollout.overlap:
            require(self.loss.old_policy == "sampler", "rollout.overlap needs loss.old_policy=sampler")

    @property
    def is_distilling(self) -> bool:
        """Whether these are the settings of the distillation stage."""
        return self.loss.objective == DISTILLATION

    @property
    def skips_grpo(self) -> bool:
        """Whether the run ends after distillation."""
        return self.steps == 0

    @property
    def stage_name(self) -> str:
        return DISTILLATION if self.is_distilling or self.skips_grpo else "GRPO"

    @property
    def validation_interval(self) -> int:
        """The steps between validations, or 0 if the run does not validate."""
        if not self.data.validation:
            return 0
        return self.save_every if self.validate_every is None else self.validate_every

    @property
    def scores_as_published(self) -> bool:
        """Whether the logged EM and F1 follow the benchmarks' rule, and not the strict one."""
        return self.functions.reward.declares("scores_as_published", False) or self.protocol.is_original

    def num_steps(self, num_questions: int) -> int:
        """Return the number of GRPO steps: `steps`, or else one epoch of the training questions."""
        epoch = num_questions / self.rollout.questions
        return self.steps or max(math.floor(epoch) if self.data.drop_last else math.ceil(epoch), 1)
