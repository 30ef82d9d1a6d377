"""Rollout workers, each an engine with the agent loop beside it, and the driver's handle on all of them."""

import asyncio
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memsearcher.agent.interfaces import GREEDY, Sampling
from memsearcher.agent.loop import Agent
from memsearcher.agent.protocol import Protocol
from memsearcher.agent.trajectory import Trajectory
from memsearcher.cluster import actor_errors, gather
from memsearcher.datasets.questions import Question
from memsearcher.retrieval.client import SearchClient
from memsearcher.samplers.local import EngineSettings, open_sampler
from memsearcher.samplers.tokenizer import load_chat
from memsearcher.training.config import Config
from memsearcher.training.hardware import Hardware, thread_limit
from memsearcher.training.learners import Location
from memsearcher.training.prepare import Setup

_MAX_RUNNING_CALLS = 10_000


class RolloutWorker:
    """The actor."""

    async def start(self, settings: EngineSettings, protocol: Protocol, retriever_url: str) -> None:
        self._sampler: Any = open_sampler(settings)
        self._agent = Agent(load_chat(settings.model, protocol), self._sampler, SearchClient(retriever_url))

    async def run(self, question: str, sampling: Sampling, seeds: list[str]) -> list[Trajectory]:
        """A group stays on one worker, whose prefix cache then holds its question."""
        return await asyncio.gather(*(self._agent.run(question, sampling, seed) for seed in seeds))

    async def call(self, method: str, *arguments: Any) -> None:
        await getattr(self._sampler, method)(*arguments)

    async def call_engine(self, method: str, *arguments: Any, **options: Any) -> None:
        """A method of vLLM's AsyncLLM."""
        await getattr(self._sampler.engine, method)(*arguments, **options)


class Rollouts:
    def __init__(self, config: Config, setup: Setup, model: Path, learners: list[Location]) -> None:
        self._config, hardware = config, setup.hardware
        self.weight_transfer: Literal["ipc", "nccl"] | None = None
        if (hardware.device, hardware.engine) == ("cuda", "vllm"):
            self.weight_transfer = "nccl" if config.sampler.gpus else "ipc"
        settings = EngineSettings(
            model=model,
            engine=hardware.engine,
            device=hardware.device,
            precision=hardware.precision,
            max_context_tokens=setup.chat.max_context_tokens,
            temperature=config.rollout.sampling.temperature,
            tensor_parallel=config.sampler.tensor_parallel,
            gpu_memory_share=config.sampler.gpu_memory_share,
            cpu_cache_gib=config.sampler.cpu_cache_gib,
            weight_transfer=self.weight_transfer,
        )
        self.workers: list[Any] = [
            ray.remote(RolloutWorker).options(num_cpus=0, max_concurrency=_MAX_RUNNING_CALLS, **place).remote()
            for place in place_workers(config, hardware, learners)
        ]
        self._next_worker = itertools.cycle(self.workers)
        gather([worker.start.remote(settings, setup.chat.protocol, setup.retriever_url) for worker in self.workers])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            ray.kill(worker)

    def roll_out(self, questions: Sequence[Question], step: int) -> list[list[Trajectory]]:
        """A group of attempts at each question, each seeded by the run, the step and its place in the batch."""
        settings, calls = self._config.rollout, []
        for row, question in enumerate(questions):
            seeds = [f"{self._config.seed}/{step}/{row}/{attempt}" for attempt in range(settings.group_size)]
            calls.append(next(self._next_worker).run.remote(question.text, settings.sampling, seeds))
        return gather(calls)

    async def answer(self, question: str, seed: str) -> Trajectory:
        """One greedy attempt."""
        with actor_errors():
            trajectories: list[Trajectory] = await next(self._next_worker).run.remote(question, GREEDY, [seed])
        return trajectories[0]

    def call(self, method: str, *arguments: Any) -> None:
        """A method of the sampler, on every worker."""
        gather([worker.call.remote(method, *arguments) for worker in self.workers])

    def call_engines(self, method: str, *arguments: Any, **options: Any) -> None:
        gather([worker.call_engine.remote(method, *arguments, **options) for worker in self.workers])


def place_workers(config: Config, hardware: Hardware, learners: list[Location]) -> list[dict[str, Any]]:
    """Ray's options for each worker: one a node on CPUs, and otherwise one for every `tensor_parallel` GPUs."""
    width, threads = config.sampler.tensor_parallel, thread_limit(config, hardware, processes=1)
    if config.sampler.gpus:
        return [{"num_gpus": width, "runtime_env": {"env_vars": threads}}] * (config.sampler.gpus // width)

    # The learner has reserved these GPUs from Ray, so a worker reserves none and is told which to use.
    places = []
    for node_id, ranks in itertools.groupby(learners, key=lambda location: location.node_id):
        gpu_ids = [gpu_id for rank in ranks for gpu_id in rank.gpu_ids]
        for start in range(0, len(gpu_ids) or 1, width):
            visible = {
                "CUDA_VISIBLE_DEVICES": ",".join(gpu_ids[start : start + width]),
                "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            }
            on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
            places.append({"scheduling_strategy": on_node, "runtime_env": {"env_vars": threads | visible}})
    return places
