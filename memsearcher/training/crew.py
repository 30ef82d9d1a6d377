"""The learner ranks and the rollout workers together, and what is done when a worker or the retriever fails."""

import itertools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self, TypeVar

from memsearcher.actors import time_limit
from memsearcher.agent.trajectory import Trajectory
from memsearcher.datasets.questions import Question
from memsearcher.errors import EngineError, ServiceError, UserError, WriteError
from memsearcher.learning.checkpoints import step_folder
from memsearcher.learning.packing import Sample
from memsearcher.retrieval.client import check_retriever
from memsearcher.training import weight_sync
from memsearcher.training.config import Config
from memsearcher.training.learners import Learners
from memsearcher.training.prepare import Setup
from memsearcher.training.rollouts import Batch, Rollouts
from memsearcher.training.stopping import wait_out

log = logging.getLogger(__name__)

T = TypeVar("T")


class Crew:
    def __init__(self, config: Config, setup: Setup, model: Path, learners: Learners) -> None:
        self._config, self._setup, self._model, self._learners = config, setup, model, learners
        self.overlaps = setup.hardware.overlap
        self._weights_step: int | None = 0  # The step whose weights the workers were last sent.
        self._awaits_weights = False
        self._start_workers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.rollouts.close()

    def go_on_from(self, step: int) -> None:
        """Load that checkpoint, if there is one. The largest pack and the weight transfer are tried now."""
        self.patiently("sync", self._release)
        if step:
            self._learners.load(step_folder(self._config.save_path, step), step)
        self._learners.rehearse(self._setup.chat.max_context_tokens)
        self.sync()

    def begin(self, questions: Sequence[Question], label: str) -> Batch:
        """Start a group of attempts at each question, and do not wait."""
        assert self._weights_step is not None
        self.rollouts.start(batch := Batch(questions, label, self._weights_step))
        return batch

    def collect(self, batch: Batch) -> list[list[Trajectory]]:
        return self.patiently("rollout", lambda: self.rollouts.finish(batch))

    def learn(self, step: int, groups: Sequence[Sequence[Sample]]) -> dict[str, float]:
        self.patiently("sync", self._release)
        return self._learners.update(step, groups)

    def sync(self) -> None:
        self.patiently("sync", self._send)

    def patiently(self, phase: str, action: Callable[[], T]) -> T:
        """Do `action`, and again after each fault that can be mended. It must keep what it had finished."""
        recovery, mend = self._config.recovery, None
        for faults in itertools.count():
            try:
                if mend:
                    mend()
                with time_limit(phase, getattr(self._config.timeouts, phase)):
                    return action()
            except ServiceError as fault:
                if faults == recovery.max_restarts or isinstance(fault, _GaveUp):
                    raise
                mend = self._restart_workers if isinstance(fault, EngineError) else self._wait_for_retriever
                log.warning("%s", fault)
        raise AssertionError

    def _start_workers(self) -> None:
        with time_limit("start", self._config.timeouts.start):
            self.rollouts = Rollouts(self._config, self._setup, self._model, self._learners.locate())
            self._route = weight_sync.connect(self._config, self._setup.hardware, self._learners, self.rollouts)

    def _restart_workers(self) -> None:
        """All of them, because on GPUs they share one group for the weight transfer."""
        log.warning("Restarting the rollout workers with the current weights. Their unfinished questions start again.")
        self.rollouts.close()
        self._start_workers()
        with time_limit("sync", self._config.timeouts.sync):
            self._release()
            self._send()

    def _wait_for_retriever(self) -> None:
        url, minutes = self._setup.retriever_url, self._config.recovery.wait_minutes
        try:
            index = wait_out(lambda: check_retriever(url), ServiceError, minutes)
        except ServiceError as fault:
            raise _GaveUp(f"Waited {minutes:g} minutes (recovery.wait_minutes). {fault}") from fault
        if index != self._setup.index:
            raise UserError(f"The retriever at {url} came back with another index. Serve the same one, and resume.")

    def _release(self) -> None:
        self._route.release()
        self._awaits_weights = True

    def _send(self) -> None:
        if self._awaits_weights:
            wait_out(self._route.send, WriteError, self._config.recovery.wait_minutes)
            self._weights_step, self._awaits_weights = self._learners.step, False


class _GaveUp(ServiceError):
    """The retriever did not come back."""
