"""The Ray actor that samples: an engine, with the agent loop beside it."""

import asyncio
from dataclasses import replace
from typing import Any

from memsearcher.agent.interfaces import Sampling
from memsearcher.agent.loop import Agent
from memsearcher.agent.protocol import Protocol
from memsearcher.agent.trajectory import Trajectory
from memsearcher.retrieval.client import SearchClient
from memsearcher.samplers.local import EngineSettings, open_sampler
from memsearcher.samplers.tokenizer import load_chat
from memsearcher.training.lockstep import Lockstep


class RolloutWorker:
    async def start(self, settings: EngineSettings, protocol: Protocol, url: str, search_on_last_turn: bool) -> None:
        self._sampler: Any = open_sampler(settings)
        self._agent = Agent(load_chat(settings.model, protocol), self._sampler, SearchClient(url), search_on_last_turn)

    async def run(self, attempts: list[tuple[str, str]], sampling: Sampling, in_lockstep: bool) -> list[Trajectory]:
        """Each attempt is a question and a seed. If one fails, the others are cancelled."""
        lockstep = Lockstep(self._sampler, len(attempts))
        agent = replace(self._agent, sampler=lockstep) if in_lockstep else self._agent

        async def attempt(question: str, seed: str) -> Trajectory:
            trajectory = await agent.run(question, sampling, seed)
            lockstep.leave()
            return trajectory

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(attempt(*own)) for own in attempts]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def call(self, method: str, *arguments: Any) -> None:
        await getattr(self._sampler, method)(*arguments)

    async def call_engine(self, method: str, *arguments: Any, **options: Any) -> None:
        """A method of vLLM's AsyncLLM."""
        await getattr(self._sampler.engine, method)(*arguments, **options)
