"""Evaluating a trained agent with one thing changed, to see what its score rests on."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from one_process import IndexSearcher, answer_all, exact_match

from memsearcher.agent.episode import Episode
from memsearcher.agent.interfaces import Searcher
from memsearcher.agent.protocol import PROTOCOL_FILE
from memsearcher.agent.protocol_files import load_protocol
from memsearcher.agent.runner import Agent, AgentCode
from memsearcher.agent.strategies import memsearcher
from memsearcher.agent.trajectory import Passage, Question, Trajectory
from memsearcher.inference.settings import EngineSettings
from memsearcher.inference.tokenizer import load_chat
from memsearcher.inference.transformers import TransformersSampler

CONTROLS = ("reversed", "shuffled", "memory_blanked")


class Reordered:
    def __init__(self, searcher: Searcher, how: str) -> None:
        self._searcher, self._how = searcher, how

    async def search(self, query: str, top_n: int) -> list[Passage]:
        found = await self._searcher.search(query, top_n)
        return found[::-1] if self._how == "reversed" else random.Random(query).sample(found, len(found))


class NoPassages:
    async def search(self, query: str, top_n: int) -> list[Passage]:
        return []


async def blanked_after_the_first_turn(episode: Episode) -> Trajectory:
    remember, first = episode.remember, [""]
    episode.remember = lambda text: remember(first.pop() if first else text)  # type: ignore[method-assign]
    return await memsearcher(episode)


def open_agent(model: Path, index: Path, precision: str = "float32", **limits: Any) -> Agent:
    chat = load_chat(model, replace(load_protocol(str(model / PROTOCOL_FILE)), **limits))
    sampler = TransformersSampler(EngineSettings(model, "transformers", "cpu", precision, chat.max_context_tokens))
    return Agent(chat, sampler, IndexSearcher(index))


def under(control: str, agent: Agent) -> Agent:
    if control == "memory_blanked":
        return replace(agent, code=AgentCode(blanked_after_the_first_turn))
    return replace(agent, searcher=NoPassages() if control == "closed_book" else Reordered(agent.searcher, control))


def exact_match_under(control: str, model: Path, index: Path, questions: Sequence[Question]) -> float:
    return exact_match(questions, answer_all(under(control, open_agent(model, index)), questions))
