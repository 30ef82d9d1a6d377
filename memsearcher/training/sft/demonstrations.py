"""Demonstrations: the agent loop itself, with a teacher in the model's place, so they meet the very same prompts."""

import asyncio
import random
from collections.abc import Sequence
from pathlib import Path

from memsearcher.agent.chat import Chat
from memsearcher.agent.interfaces import Completion, Request, Searcher
from memsearcher.agent.runner import Agent, AgentCode
from memsearcher.agent.scripted import Script, Teacher
from memsearcher.agent.trajectory import Passage, Question, Trajectory
from memsearcher.datasets.trajectories import read_rollouts
from memsearcher.evaluation.metrics import score_answer
from memsearcher.utils.errors import UserError
from memsearcher.utils.progress import Progress
from memsearcher.utils.run_layout import ROLLOUTS, rollout_files

_AT_ONCE = 64


async def demonstrate(
    teacher: Teacher, questions: Sequence[Question], count: int, chat: Chat, searcher: Searcher, seed: int
) -> list[Trajectory]:
    """Up to `count` trajectories that end in an answer, from questions in a seeded order."""

    code = AgentCode("memsearcher" if chat.protocol.has_own_agent else None)  # A teacher's replies follow its order.

    async def demonstrate_one(row: int) -> Trajectory:
        policy = ScriptedPolicy(teacher(questions[row], random.Random(f"teacher/{seed}/{row}")), chat, searcher)
        return await Agent(chat, sampler=policy, searcher=policy, code=code).run(questions[row].text)

    rows = random.Random(f"demonstrations/{seed}").sample(range(len(questions)), len(questions))
    count = min(count, len(rows))
    kept: list[Trajectory] = []
    progress = Progress("Demonstrations", count)
    for start in range(0, len(rows), _AT_ONCE):
        trajectories = await asyncio.gather(*map(demonstrate_one, rows[start : start + _AT_ONCE]))
        if answered := [trajectory for trajectory in trajectories if trajectory.answer is not None][
            : count - len(kept)
        ]:
            kept += answered
            progress.advance(len(answered))
        if len(kept) == count:
            break
    return kept


def saved_demonstrations(source: Path, count: int, chat: Chat) -> list[Trajectory]:
    """A right trajectory for each question, the latest steps first. Its tokens are used as they were sampled."""
    run = source.parent if source.name == ROLLOUTS else source
    kept: dict[str, Trajectory] = {}
    for file in reversed(rollout_files(run).values()) if source.is_dir() else [source]:
        for question, trajectories in read_rollouts(file):
            prompt = chat.encode(chat.prompt(question.text, ""))
            for trajectory in trajectories:
                right = trajectory.answer and score_answer(trajectory.answer, question.golden_answers)["em"]
                if right and trajectory.contexts[0].token_ids[: len(prompt)] == prompt:
                    kept.setdefault(question.text, trajectory)
            if len(kept) == count:
                return list(kept.values())
    if not kept:
        raise UserError(
            f"{source} has no right answer that was made with this tokenizer and protocol. "
            "Set sft.trajectories to the rollout folder of such a run, or to null."
        )
    return list(kept.values())


class ScriptedPolicy:
    """Stands on both sides of the loop: it samples from a script, and shows the script what each search found."""

    def __init__(self, script: Script, chat: Chat, searcher: Searcher) -> None:
        self._script, self._chat, self._searcher = script, chat, searcher
        self._passages: list[Passage] | None = None

    async def sample(self, request: Request) -> Completion:
        try:
            reply = next(self._script) if self._passages is None else self._script.send(self._passages)
            if self._chat.protocol.agent == "react" and reply.startswith("<memory>"):
                reply = self._script.send([])
        except StopIteration:
            reply = ""
        self._passages = []
        assert self._chat.end_id is not None
        token_ids = [*self._chat.encode_reply(reply.removeprefix(self._chat.protocol.prefill)), self._chat.end_id]
        token_ids = token_ids[: request.max_tokens]
        return Completion(token_ids, [0.0] * len(token_ids))

    async def search(self, query: str, top_n: int) -> list[Passage]:
        found = await self._searcher.search(query, top_n)
        budget = self._chat.protocol.max_passage_tokens
        self._passages = [Passage(p.id, self._chat.cut(p.contents, budget)) for p in found]  # As the model sees them.
        return found
