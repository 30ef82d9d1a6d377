"""The driver's handle on the learner's ranks, wherever they run, and starting again when one dies."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Self, TypeVar

from memsearcher.agent.protocol import Protocol
from memsearcher.algorithm.group import Sample
from memsearcher.learner.checkpoints import load_checkpoint, save_checkpoint, saved_steps
from memsearcher.learner.learner import Learner
from memsearcher.training.config import Config
from memsearcher.training.config_files import config_yaml
from memsearcher.training.setup import Hardware
from memsearcher.utils.concurrency import time_limit
from memsearcher.utils.errors import UserCodeError, UserError

log = logging.getLogger(__name__)

T = TypeVar("T")


class LearnerDied(UserError):
    """A rank's process ended, and the other ranks cannot go on without it."""


class Learners(ABC):
    """The learner's ranks. Each method runs on all of them. A backend supplies `_start` and `call_each`."""

    def __init__(
        self, config: Config, hardware: Hardware, protocol: Protocol, model: Path, warm_start: bool = False
    ) -> None:
        """Load `model` on every rank. A warm start trains every weight, and needs no reference model."""
        self._config, self._hardware, self._protocol = config, hardware, protocol
        self.step: int | None = 0  # The step whose weights the ranks hold, or None if they are no step's.
        settings = replace(config.learner, lora_rank=0) if warm_start else config.learner
        with_reference = config.loss.kl_coef > 0 and not warm_start
        teacher = Path(str(config.distill.teacher)) if config.is_distilling else None
        arguments = (model, settings, hardware.device, hardware.precision, with_reference, config.seed, teacher)
        with ExitStack() as stack, time_limit("start", config.timeouts.start):
            self._start(stack, arguments)
            if problem := self._call(attrgetter("packing_problem")):
                log.info("The packed path is wrong for this model: %s.", problem)
                if problem := self._call(attrgetter("padding_problem")):
                    log.warning("Padding is wrong too: %s. It is trained a context at a time, which is slow.", problem)
            self._closing = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    @abstractmethod
    def _start(self, stack: ExitStack, arguments: tuple[Any, ...]) -> None:
        """Create a `Learner(*arguments)` for each rank, and put their clean-up on `stack`."""

    @abstractmethod
    def call_each(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Return `function(learner, *arguments)` from every rank."""

    def update(self, step: int, groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
        config, before = self._config, self.step
        settings = (config.loss, config.rollout.sampling.temperature, config.functions.objective)
        try:
            with self._learning(step):
                return self._call(Learner.update, groups, *settings, step)
        except UserCodeError:  # All ranks raise it together. Before the first optimiser step, nothing is lost.
            if self._call(attrgetter("weights_changed")):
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
            self._call(lambda learner: save_checkpoint(folder, learner, *contents))

    def load(self, folder: Path, step: int) -> None:
        self.step = None
        with time_limit("start", self._config.timeouts.start):
            self._call(lambda learner: load_checkpoint(folder, learner))
        self.step = step

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call a function whose result is the same on every rank, and return that result."""
        return self.call_each(function, *arguments)[0]

    @contextmanager
    def _learning(self, step: int) -> Iterator[None]:
        self.step = None
        with time_limit("learn", self._config.timeouts.learn):
            yield
        self.step = step


def restarting(config: Config, run: Path, action: Callable[[], T]) -> T:
    """Run `action`, which resumes from the last checkpoint in `run`, and run it again whenever a rank dies."""
    deaths: Counter[int] = Counter()
    while True:
        try:
            return action()
        except LearnerDied:
            step = max(saved_steps(run), default=0)
            deaths[step] += 1
            if deaths[step] > config.recovery.max_restarts:
                raise
            log.warning("A learner rank died. Starting again after step %d.", step)
