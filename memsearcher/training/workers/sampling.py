"""Sampling whole groups with one engine: each question's trajectories, and the branches that leave them."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from memsearcher.agent.branching import Branch, Calls, Results, Trunk
from memsearcher.agent.interfaces import Completion, Request, Sampler
from memsearcher.agent.runner import Agent
from memsearcher.agent.tools import FunctionSearcher
from memsearcher.core.trajectory import Fork, Reply, StopReason, Trajectory
from memsearcher.training.config import RolloutSettings
from memsearcher.utils.concurrency import gather_or_cancel


class Job(NamedTuple):
    """One question to sample a group for."""

    question: str
    question_id: str
    seed: str  # Its batch's, then "/" and its row.
    document: str = ""


async def sample_groups(
    agent: Agent, jobs: Sequence[Job], settings: RolloutSettings, in_lockstep: bool
) -> list[list[Trajectory]]:
    """Sample a group for each job, with each trunk followed by its branches. One failure cancels the rest."""
    lockstep = Lockstep(agent.sampler, len(jobs) * settings.group_size)
    if jobs and isinstance(agent.searcher, FunctionSearcher):  # It may call a paid API. An index has its own cache.
        agent = replace(agent, searcher=agent.searcher.in_step(jobs[0].seed.rpartition("/")[0]))
    engine = agent.sampler
    if in_lockstep:
        agent = replace(agent, sampler=lockstep)

    async def sample_trajectory(job: Job, seed: str, calls: Calls) -> Trajectory:
        try:
            return await agent.run(
                job.question, settings.sampling, seed, question_id=job.question_id, calls=calls, document=job.document
            )
        finally:
            lockstep.leave()

    async def sample_tree(job: Job, seed: str) -> tuple[Trajectory, list[tuple[int, Trajectory]]]:
        """Return a trunk, and its branches with the number of replies that each shares with it."""
        branches: list[tuple[int, asyncio.Task[Trajectory]]] = []

        def fork(results: Results, shared: int) -> None:
            # Branches start while their trunk runs, so an engine gets siblings together and reads their prompt once.
            for number in range(settings.branches):
                lockstep.join()
                calls = Branch(results, shared, settings.finish_branches)
                task = asyncio.create_task(sample_trajectory(job, f"{seed}/{shared}/{number}", calls))
                branches.append((shared, task))

        try:
            trunk = await sample_trajectory(job, seed, Trunk(fork))
            return trunk, [(shared, await task) for shared, task in branches]
        finally:
            for _, task in branches:
                task.cancel()

    async def sample_group(job: Job) -> list[Trajectory]:
        trees = await gather_or_cancel(sample_tree(job, f"{job.seed}/{n}") for n in range(settings.group_size))
        group: list[Trajectory] = []
        for trunk, branches in trees:
            trunk_index = len(group)
            group.append(trunk)
            for shared, branch in branches:
                if not settings.finish_branches:  # Those that failed at once must not be the only ones with an outcome.
                    branch = replace(branch, stop_reason=StopReason.BRANCH_ENDED, answer=None)
                group.append(replace(branch, fork=Fork(trunk_index, shared)))
        return group

    with _own_prefixes(engine):
        return await gather_or_cancel(map(sample_group, jobs))


@contextmanager
def _own_prefixes(sampler: Sampler) -> Iterator[None]:
    """Empty the transformers sampler's prefix cache before and after a rollout.

    What a validation left there would change the logits' last bits, and afterwards the learner needs the memory.
    """
    forget = getattr(sampler, "forget_prefixes", lambda: None)
    forget()
    try:
        yield
    finally:
        forget()


class Lockstep:
    """A sampler that makes batches independent of timing, so that a seed reproduces a run.

    It holds each request until every running trajectory has made one, and then passes them on in a fixed order.
    A row's logits differ in their last bits with the batch around it, and now and then that changes a sampled token.
    """

    def __init__(self, sampler: Sampler, trajectories: int) -> None:
        self._sampler, self._running = sampler, trajectories
        self._held: list[tuple[Request, asyncio.Event]] = []

    async def sample(self, request: Request) -> Completion | Reply:
        released = asyncio.Event()
        self._held.append((request, released))
        asyncio.get_running_loop().call_soon(self._release)  # Not at once, or this request would overtake the others.
        await released.wait()
        return await self._sampler.sample(request)

    def join(self) -> None:
        """Count a branch that has begun."""
        self._running += 1

    def leave(self) -> None:
        """Stop waiting for a trajectory that has ended."""
        self._running -= 1
        self._release()

    def _release(self) -> None:
        if len(self._held) == self._running:
            held, self._held = self._held, []
            for _, released in sorted(held, key=lambda entry: (entry[0].prompt_ids, entry[0].seed)):
                released.set()
