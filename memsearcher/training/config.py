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
)

from memsearcher.agent.interfaces import Sampling
from memsearcher.agent.protocol import Protocol
from memsearcher.agent.runner import AgentCode
from memsearcher.algorithm.settings import LossSettings
from memsearcher.inference.settings import Engine
from memsearcher.learner.settings import LearnerSettings
from memsearcher.utils.errors import require
from memsearcher.utils.user_code import Function


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_text(value: Any) -> Any:
    """Hydra reads `save_path=2026` as a number."""
    return str(value) if type(value) in (int, float) else value


Text = Annotated[str, BeforeValidator(_as_text)]
# Absolute, because Ray's workers need not share the driver's working directory.
FullPath = Annotated[Path, BeforeValidator(_as_text), AfterValidator(lambda path: path.expanduser().resolve())]
Paths = Annotated[list[FullPath], BeforeValidator(_as_list)]


@dataclass(frozen=True)
class DataSettings:
    dir: Text
    train: Annotated[Paths, Field(min_length=1)]
    test: Paths
    test_limit: PositiveInt | None
    bridge_only: bool
    drop_last: bool


@dataclass(frozen=True)
class RetrieverSettings:
    url: str | None
    index: FullPath | None
    corpus: FullPath | None
    encoder: str
    vectors: FullPath | None


@dataclass(frozen=True)
class ClusterSettings:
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
    teacher: Literal["evidence", "bridge", "demo"]
    trajectories: FullPath | list[FullPath] | None
    demonstrations: PositiveInt
    batch_size: PositiveInt
    learning_rate: PositiveFloat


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
    """What the settings name, loaded."""

    reward: Function
    advantage: Function
    objective: Function
    agent: AgentCode
    retriever: Function | None  # Only from Python.

    @property
    def scores_memories(self) -> bool:
        return "answer_logprobs" in self.advantage.parameters

    @property
    def needs_finished_branches(self) -> bool:
        return not self.scores_memories and self.advantage.name != "bridge_credit"

    @property
    def records(self) -> dict[str, Any]:
        """The name and hash of each that is the user's own."""
        functions = filter(None, (self.reward, self.advantage, self.objective, self.retriever))
        return {function.role: function.record for function in functions if function.is_own} | self.agent.records


@dataclass(frozen=True)
class Config:
    model: Text
    save_path: FullPath
    seed: NonNegativeInt
    steps: PositiveInt | None
    save_every: PositiveInt
    save_minutes: PositiveFloat
    keep_last: PositiveInt | None
    validate_every: NonNegativeInt
    allow_changes: bool
    device: Literal["auto", "cpu", "cuda"]
    precision: Literal["auto", "fastest", "float32", "bfloat16"]
    demo: bool
    demo_world: Literal[1, 2]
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
    recovery: RecoverySettings
    timeouts: Timeouts
    tools: Annotated[list[str], BeforeValidator(_as_list)]
    protocol: Protocol
    functions: Annotated[Functions, GetPydanticSchema(lambda _, handler: handler(Any)), Field(exclude=True)]

    def __post_init__(self) -> None:
        can_learn = self.protocol.agent in ("memsearcher", "react") or self.protocol.has_own_agent
        require(can_learn, "agent must be memsearcher or react for training, or one of your own")
        require(self.data.test or not self.validate_every, "validate_every needs held-out questions in data.test")
        by_sampler = self.loss.old_policy == "sampler"
        require(by_sampler or not self.rollout.overlap, "rollout.overlap needs loss.old_policy=sampler")

    def num_steps(self, num_questions: int) -> int:
        epoch = num_questions / self.rollout.questions
        return self.steps or max(math.floor(epoch) if self.data.drop_last else math.ceil(epoch), 1)
