"""The driver's handle on all the FSDP2 ranks, and starting again when one dies."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from memsearcher.agent.protocol import Protocol
from memsearcher.algorithm.group import Sample
from memsearcher.learner.checkpoints import saved_steps
from memsearcher.learner.learner import Learner
from memsearcher.training.config import Config
from memsearcher.training.config_files import config_yaml
from memsearcher.training.distributed.rank import Location, Rank
from memsearcher.training.hardware import Hardware, thread_limit
from memsearcher.utils.errors import EngineError, UserCodeError, UserError, WriteError
from memsearcher.utils.ray_actors import gather, time_limit
from memsearcher.utils.scratch import scratch_folder

log = logging.getLogger(__name__)

T = TypeVar("T")

_PLACEMENT_SECONDS = 30
_PLAIN_PATH = "It is trained by the plain path, a context at a time, which is slower."


class LearnerDied(UserError):
    """The other ranks cannot go on without it."""


class LearnerGroup:
    def __init__(
        self, config: Config, hardware: Hardware, protocol: Protocol, model: Path, warm_start: bool = False
    ) -> None:
        """A warm start trains every weight, and needs no reference model."""
        self._config, self._protocol = config, protocol
        self.step: int | None = 0  # The step whose weights the ranks hold, or None if they are no step's.
        if warm_start:
            config = replace(config, loss=replace(config.loss, kl_coef=0), learner=replace(config.learner, lora_rank=0))
        cluster, gpus = config.cluster, int(hardware.device == "cuda")
        # A bundle cannot be empty, so on a CPU it holds a token amount of memory.
        bundle: dict[str, float] = {"GPU": cluster.ranks_per_node} if gpus else {"memory": 1}
        with ExitStack() as stack, time_limit("start", config.timeouts.start):
            scratch = stack.enter_context(scratch_folder())
            placement = placement_group([bundle] * cluster.nodes, strategy="STRICT_SPREAD")
            stack.callback(remove_placement_group, placement)
            if not placement.wait(_PLACEMENT_SECONDS):
                raise UserError("The Ray cluster has lost a node, or other jobs took its GPUs. See `ray status`.")
            environment = {"env_vars": thread_limit(config, hardware, cluster.ranks_per_node)}
            self._ranks: list[Any] = []
            for rank in range(cluster.ranks):
                place = PlacementGroupSchedulingStrategy(placement, rank // cluster.ranks_per_node)
                options: Any = {"num_gpus": gpus, "runtime_env": environment, "scheduling_strategy": place}
                self._ranks.append(ray.remote(Rank).options(num_cpus=0, **options).remote())
                stack.callback(ray.kill, self._ranks[-1])
            first = self.locate()[0]
            local = cluster.nodes == 1 and first.node_id == ray.get_runtime_context().get_node_id()
            minutes = max(
                vars(config.timeouts).values()
            )  # So that the driver's limits, which name the phase, come first.
            arguments = (cluster.ranks, scratch / "store" if local else first, minutes, hardware, model)
            learner = (config.learner, config.loss.kl_coef > 0, config.seed)
            self._gather([actor.start.remote(rank, *arguments, *learner) for rank, actor in enumerate(self._ranks)])
            if fault := self.apply(lambda rank: rank.learner.packing_fault)[0]:
                log.warning("The packed path is wrong for this model: %s. %s", fault, _PLAIN_PATH)
            self._closing = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def update(self, step: int, groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
        config, before = self._config, self.step
        settings = (config.loss, config.rollout.sampling.temperature, config.functions.objective)
        try:
            with self._learning(step):
                return self._call(Learner.update, groups, *settings, step)
        except UserCodeError:  # All ranks raise it together. Before the first optimiser step, nothing is lost.
            if self.apply(lambda rank: rank.learner.weights_changed)[0]:
                log.warning("Step %d had begun to change the weights, so it is the last checkpoint that stands.", step)
            else:
                self.step = before
            raise

    def sft_step(self, step: int, samples: Sequence[Sample], learning_rate: float) -> dict[str, float]:
        with self._learning(step):
            return self._call(Learner.sft_step, samples, learning_rate)

    def logprobs(self, samples: Sequence[Sample], temperature: float | None = None) -> list[list[float]]:
        with time_limit("learn", self._config.timeouts.learn):
            return self._call(Learner.logprobs, samples, temperature or self._config.rollout.sampling.temperature)

    def profile_memory(self, context_tokens: int) -> None:
        with time_limit("learn", self._config.timeouts.learn):
            log.info("Learning from %s", self._call(Learner.profile_memory, context_tokens))

    def save(self, folder: Path, progress: dict[str, Any]) -> None:
        contents = (self._protocol, progress, config_yaml(self._config))
        with time_limit("save", self._config.timeouts.save):
            self._gather([actor.save.remote(folder, *contents) for actor in self._ranks])

    def load(self, folder: Path, step: int) -> None:
        self.step = None
        with time_limit("start", self._config.timeouts.start):
            self._gather([actor.load.remote(folder) for actor in self._ranks])
        self.step = step

    def locate(self) -> list[Location]:
        return self._gather([actor.locate.remote() for actor in self._ranks])

    def apply(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Run `function(rank, *arguments)` in every actor."""
        return self._gather([actor.apply.remote(function, *arguments) for actor in self._ranks])

    def _call(self, method: Callable[..., T], *arguments: Any) -> T:
        """On every rank's `Learner`. They all give the same result."""
        shared = ray.put(arguments)
        results: list[T] = self._gather([actor.call.remote(method, shared) for actor in self._ranks])
        return results[0]

    @contextmanager
    def _learning(self, step: int) -> Iterator[None]:
        self.step = None
        with time_limit("learn", self._config.timeouts.learn):
            yield
        self.step = step

    def _gather(self, calls: list[Any]) -> list[Any]:
        try:
            return gather(calls)
        except WriteError:  # All ranks raise it together, so they can go on.
            raise
        except Exception as error:
            self.step = None
            if isinstance(error, EngineError):
                raise LearnerDied(str(error)) from error
            raise


def restarting(config: Config, run: Path, action: Callable[[], T]) -> T:
    """`action` goes on from the last checkpoint in `run`. It is done again when a rank dies."""
    deaths: Counter[int] = Counter()
    while True:
        try:
            return action()
        except LearnerDied:
            deaths[step := max(saved_steps(run), default=0)] += 1
            if deaths[step] > config.recovery.max_restarts:
                raise
            log.warning("A learner rank died. Starting again after step %d.", step)
