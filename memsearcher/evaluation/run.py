"""A whole evaluation: check everything, answer what is missing, judge, and summarise."""

import asyncio
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from memsearcher.agent.interfaces import Sampling
from memsearcher.agent.loop import Agent
from memsearcher.agent.protocol import Protocol
from memsearcher.agent.trajectory import Passage, Trajectory
from memsearcher.datasets.selection import Dataset, open_datasets, resolve
from memsearcher.errors import ServiceError, UserError
from memsearcher.evaluation.folder import claim_folder
from memsearcher.evaluation.judge import Judge
from memsearcher.evaluation.options import Options
from memsearcher.evaluation.policy import open_policy
from memsearcher.evaluation.runner import answer_missing
from memsearcher.evaluation.summary import summarise
from memsearcher.retrieval.client import SEARCH_SECONDS, SearchClient, check_retriever
from memsearcher.retrieval.embedded import embedded_retriever
from memsearcher.retrieval.manifest import Manifest
from memsearcher.service import Patience

Outcome = tuple[dict[str, Any], ServiceError | None]  # The summary, and the last fault if questions failed.


def evaluate(options: Options) -> Outcome:
    retriever, index = options.retriever, None
    if options.agent != "direct":
        if not retriever:
            raise UserError("Give --retriever a URL or an index folder. Only --agent direct needs none.")
        index = check_retriever(retriever) if "://" in retriever else Manifest.load(Path(retriever)).describe()
    datasets = open_datasets(resolve(options.data, options.data_dir), options.limit)
    return asyncio.run(_evaluate(options, datasets, index))


def describe_settings(
    identity: Mapping[str, Any],
    protocol: Protocol,
    index: Mapping[str, Any] | None,
    limit: int | None,
    temperature: float = 0.0,
    seed: int = 0,
) -> dict[str, Any]:
    """What the answers depend on. Where a server happens to listen is not among it."""
    sampling = {"temperature": temperature, "seed": seed, "limit": limit}
    return {**identity, "agent": protocol.agent, **sampling, "retriever": index, "protocol": asdict(protocol)}


async def _evaluate(options: Options, datasets: list[Dataset], index: dict[str, Any] | None) -> Outcome:
    out, sampling = options.out, Sampling(options.temperature)
    async with AsyncExitStack() as stack:
        policy, judge = await open_policy(options, stack), None
        if options.judge:
            judge = await stack.enter_async_context(Judge(options.judge, options.patience))
            await judge.introduce(options.judge_model, out)
        protocol = policy.chat.protocol
        settings = describe_settings(policy.identity, protocol, index, options.limit, options.temperature, options.seed)
        stack.enter_context(claim_folder(out, settings, datasets))

        searcher: SearchClient | _NoSearcher = _NoSearcher()
        if index and (url := options.retriever):
            url = url if "://" in url else stack.enter_context(embedded_retriever(Path(url)))
            patience = Patience(min(options.timeout, SEARCH_SECONDS), options.patience.attempts)
            searcher = await stack.enter_async_context(SearchClient(url, patience))
        agent = Agent(policy.chat, policy.start(), searcher)

        async def answer(question: str, seed: str) -> Trajectory:
            return await agent.run(question, sampling, f"{options.seed}/{seed}")

        fault = await answer_missing(answer, datasets, out, options.concurrency)
        if judge:
            fault = await judge.judge_missing(out) or fault
        given = {"model": options.model, "retriever": options.retriever, "judge": options.judge}
        return summarise(out, {role: url for role, url in given.items() if url and "://" in url}, options.cjk), fault


class _NoSearcher:
    async def search(self, query: str, top_n: int) -> list[Passage]:
        raise AssertionError("The direct agent does not search.")
