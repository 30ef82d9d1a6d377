"""The local backend: one learner rank and the transformers sampler, in the caller's own process."""

import asyncio
import gc
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
import torch.distributed as dist

from memsearcher.agent.interfaces import GREEDY, Searcher
from memsearcher.agent.runner import Agent
from memsearcher.core.trajectory import Question, Trajectory
from memsearcher.inference.transformers import TransformersSampler
from memsearcher.inference.weights import quietly
from memsearcher.learner.learner import Learner
from memsearcher.retrieval.searchers import open_searcher
from memsearcher.training.config import Config
from memsearcher.training.setup import Setup
from memsearcher.training.workers.learners import Learners
from memsearcher.training.workers.rollouts import Batch, engine_settings
from memsearcher.training.workers.sampling import sample_groups
from memsearcher.utils.concurrency import run_on_background_loop, seconds_left, start_on_background_loop
from memsearcher.utils.errors import UserError
from memsearcher.utils.machine import ON_LOOPBACK, reusing_freed_memory

T = TypeVar("T")

_CLOSE_SECONDS = 10


class LocalLearner(Learners):
    def _start(self, stack: ExitStack, arguments: tuple[Any, ...]) -> None:
        if threads := self._config.cluster.threads:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        on_cpu = self._hardware.device == "cpu"
        self._release_if_short = stack.enter_context(reusing_freed_memory()) if on_cpu else lambda: None
        stack.enter_context(_single_rank(self._hardware.device))
        with quietly():
            self.learner = Learner(*arguments)
        stack.callback(self._free_memory)

    def call_each(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        result = function(self.learner, *arguments)
        self._release_if_short()
        return [result]

    def _free_memory(self) -> None:
        """Drop the model and the optimiser, since the next stage of the run loads its own."""
        del self.learner
        gc.collect()
        torch.cuda.empty_cache()


class LocalRollouts:
    """The `Rollouts` and the `WeightSync` of this backend.

    The agent runs on a background event loop, so sampling can overlap learning and works inside a notebook's loop.
    """

    num_engines = 1
    sleeps = False

    def __init__(self, config: Config, setup: Setup, model: Path, learners: LocalLearner) -> None:
        self._settings, self._learners = config.rollout, learners
        with quietly():
            self.sampler = TransformersSampler(engine_settings(config, setup, model))
        self._latest_call: Future[Any] | None = None
        self._closing = AsyncExitStack()
        self._closing.callback(self.sampler.close)

        async def connect() -> Searcher:  # An HTTP client belongs to the event loop that creates it.
            return await self._closing.enter_async_context(open_searcher(setup.retriever, setup.index))

        searcher = run_on_background_loop(connect())
        code = config.functions.agent
        self.agent = Agent(setup.chat, self.sampler, searcher, config.rollout.search_on_last_turn, code)

    def start(self, batch: Batch) -> None:
        rows = list(range(len(batch.questions)))
        call = start_on_background_loop(sample_groups(self.agent, batch.jobs(rows), self._settings, in_lockstep=True))
        batch.running[call] = rows
        self._latest_call = call

    def finish(self, batch: Batch) -> list[list[Trajectory]]:
        if not batch.groups:
            if not batch.running:
                self.start(batch)
            call, rows = batch.running.popitem()
            batch.groups |= zip(rows, call.result(seconds_left()), strict=True)
        return list(batch.groups.values())

    async def answer(self, question: Question, seed: str) -> Trajectory:
        answering = self.agent.run(question.text, GREEDY, seed, question_id=question.id, document=question.document)
        return await asyncio.wrap_future(start_on_background_loop(answering))

    def load_weights(self, folder: Path) -> None:
        run_on_background_loop(self.sampler.load_weights(folder))

    def release(self) -> None:
        """Do nothing: the sampler keeps its weights while the learner works."""

    def send(self) -> None:
        weights = self._learners.learner.weights(self.sampler.model.dtype)
        self.sampler.set_weights(dict(weights))

    def close(self) -> None:
        if self._latest_call:  # It still runs after Ctrl-C or a timeout.
            self._latest_call.cancel()
        with suppress(TimeoutError):  # A custom agent that hangs without awaiting holds the event loop.
            start_on_background_loop(self._closing.aclose()).result(_CLOSE_SECONDS)


@contextmanager
def _single_rank(device: str) -> Iterator[None]:
    """Provide the process group that FSDP2 needs. Even a group of one opens sockets, so it is kept on loopback."""
    if dist.is_initialized():
        if dist.get_world_size() > 1:
            raise UserError("This process is one of several torch ranks. Start the run once, without torchrun.")
        yield
        return
    with patch.dict(os.environ, ON_LOOPBACK):
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()
