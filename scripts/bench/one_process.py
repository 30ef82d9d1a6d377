"""The trainer's sampler, scoring and learner in one process, with every token counted. It starts in seconds."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from memsearcher.agent.runner import Agent
from memsearcher.agent.trajectory import Passage, Question, Trajectory
from memsearcher.algorithm.group import Group, every_context
from memsearcher.evaluation.metrics import score_question
from memsearcher.inference.settings import EngineSettings
from memsearcher.inference.tokenizer import load_chat
from memsearcher.inference.transformers import TransformersSampler
from memsearcher.learner.learner import Learner
from memsearcher.retrieval.index import Index
from memsearcher.training.answer_logprobs import AnswerScorer
from memsearcher.training.batches import batch_from
from memsearcher.training.config import Config
from memsearcher.training.distributed.sampling import sample_groups
from memsearcher.training.hardware import settled_precision
from memsearcher.training.scoring import score
from memsearcher.utils.coroutines import all_of


class IndexSearcher:
    def __init__(self, folder: Path) -> None:
        self._index = Index(folder)

    async def search(self, query: str, top_n: int) -> list[Passage]:
        return [passage for passage, _ in self._index.search([query], top_n)[0]]


class Trainer:
    def __init__(self, config: Config, model: Path, index: Path, questions: Sequence[Question]) -> None:
        self._config, self._questions = config, questions
        chat, precision = load_chat(model, config.protocol), settled_precision(config, "cpu")
        self.sampler = TransformersSampler(
            EngineSettings(model, "transformers", "cpu", precision, chat.max_context_tokens)
        )
        self.agent = Agent(chat, self.sampler, IndexSearcher(index), config.rollout.search_on_last_turn)
        self.learner = Learner(model, config.learner, "cpu", precision, config.loss.kl_coef > 0, config.seed)
        self.tokens: Counter[str] = Counter()
        self._purpose: str | None = None
        # Counted where they enter a model, so nothing can be missed.
        self.sampler.model.register_forward_pre_hook(self._count_sampler, with_kwargs=True)
        for scorer in filter(None, {self.learner.policy, self.learner.reference}):
            scorer.register_forward_pre_hook(self._count_learner)

    def step(self, number: int) -> list[Group]:
        config, size = self._config, self._config.rollout.questions
        batch = batch_from(self._questions, (number - 1) * size, size, config.seed)
        jobs = [(question.text, question.id, f"{config.seed}/{number}/{row}") for row, question in enumerate(batch)]
        self._purpose = "sampler"
        rollouts = list(zip(batch, asyncio.run(sample_groups(self.agent, jobs, config.rollout, True)), strict=True))
        self._purpose = "information_gain"
        groups = score(rollouts, config, AnswerScorer(self.agent.chat, self._logprobs))
        self._purpose = "learner"
        samples = [every_context(group, config.advantage_contexts == "last") for group in groups]
        self.learner.update(samples, config.loss, config.rollout.sampling.temperature, step=number)
        self._purpose = None
        self.tokens["generated"] += sum(len(sample.context.logprobs) for group in samples for sample in group)
        self.sampler.model.load_state_dict(dict(self.learner.weights(self.sampler.model.dtype)), strict=False)
        return groups

    def _logprobs(self, samples: Any) -> list[list[float]]:
        self.tokens["answers_scored"] += sum(len(sample.context.logprobs) for sample in samples)
        return self.learner.logprobs(samples)

    def _count_sampler(self, _: Any, inputs: Any, named: Any) -> None:
        if self._purpose:  # Without padding.
            self.tokens[self._purpose] += int(named["attention_mask"][:, -inputs[0].shape[1] :].sum())

    def _count_learner(self, _: Any, inputs: Any) -> None:
        if self._purpose:
            self.tokens[self._purpose] += len(inputs[0].token_ids)


def answer_all(agent: Agent, questions: Sequence[Question]) -> list[Trajectory]:
    return asyncio.run(all_of(agent.run(question.text) for question in questions))


def exact_match(questions: Sequence[Question], trajectories: Sequence[Trajectory]) -> float:
    pairs = zip(questions, trajectories, strict=True)
    return fmean(score_question(one.answer or "", question)["em"] for question, one in pairs)
