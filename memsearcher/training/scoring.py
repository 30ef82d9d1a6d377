"""Scoring rollouts: calling the reward and the advantage function, and checking what they return."""

import inspect
import itertools
import math
import operator
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from memsearcher.agent import scripted
from memsearcher.agent.chat import Chat
from memsearcher.agent.tools import is_outage
from memsearcher.algorithm.advantages import AnswerLogprobs
from memsearcher.algorithm.group import Group, Sample, TurnAdvantages
from memsearcher.algorithm.rewards import Reward
from memsearcher.core.trajectory import Context, Question, Rollout, StopReason, Trajectory
from memsearcher.training.config import Config
from memsearcher.training.stopping import retry_while, retry_while_async
from memsearcher.utils.concurrency import gather_or_cancel, run_on_background_loop
from memsearcher.utils.errors import FunctionOutage, UserError
from memsearcher.utils.user_code import Function

Scorer = Callable[[Sequence[Rollout]], list[AnswerLogprobs]]

_UNFINISHED = Reward(0.0, reason=StopReason.BRANCH_ENDED.value)
_ROUNDING = 2**-22  # Two steps of float32, in which a reward model may have computed.


def score(rollouts: Sequence[Rollout], config: Config, answer_logprobs: Scorer | None = None) -> list[Group]:
    """Return each question's group, with its rewards and advantages."""
    functions = config.functions
    jobs = [(trajectory, question) for question, trajectories in rollouts for trajectory in trajectories]
    finished = [(trajectory, question) for trajectory, question in jobs if trajectory.is_finished]
    if functions.needs_finished_branches and len(finished) < len(jobs):
        raise UserError(
            f"These rollouts have unfinished branches, which {functions.advantage.name} cannot score. "
            "Use memory_credit."
        )

    rewards = iter(rewards_of(finished, config))
    groups = []
    for question, trajectories in rollouts:
        scores = [next(rewards) if trajectory.is_finished else _UNFINISHED for trajectory in trajectories]
        groups.append(Group(question, trajectories, _with_ties(scores)))

    if not functions.scores_memories:
        return [replace(group, advantages=_advantages(group, functions.advantage)) for group in groups]
    assert answer_logprobs
    scored = []
    for group, logprobs in zip(groups, answer_logprobs(rollouts), strict=True):
        advantages = _advantages(group, functions.advantage, answer_logprobs=logprobs)
        scored.append(replace(group, advantages=advantages, answer_logprobs=logprobs))
    return scored


def rewards_of(jobs: Sequence[tuple[Trajectory, Question]], config: Config) -> list[Reward]:
    """Return each trajectory's reward. An async function scores them all at once. An outage is waited out."""
    reward, minutes = config.functions.reward, config.recovery.wait_minutes

    def call(trajectory: Trajectory, question: Question) -> Any:
        with _reward_errors(reward, question):
            return reward(trajectory, question)

    async def finish(result: Any, trajectory: Trajectory, question: Question) -> Any:
        first_call = [result]

        async def attempt() -> Any:
            with _reward_errors(reward, question):
                pending = first_call.pop() if first_call else reward(trajectory, question)
                return await pending if inspect.isawaitable(pending) else pending

        return await retry_while_async(attempt, FunctionOutage, minutes)

    results = [retry_while(partial(call, *job), FunctionOutage, minutes) for job in jobs]
    if any(map(inspect.isawaitable, results)):
        results = run_on_background_loop(
            gather_or_cancel(finish(result, *job) for result, job in zip(results, jobs, strict=True))
        )
    return [_as_reward(result, reward, question) for result, (_, question) in zip(results, jobs, strict=True)]


@contextmanager
def _reward_errors(reward: Function, question: Question) -> Iterator[None]:
    """Turn an outage into a `FunctionOutage`, and any other exception into an error that names the user's code."""
    with reward.wrap_errors(question.id, except_for=(FunctionOutage,)):
        try:
            yield
        except Exception as error:
            if not is_outage(error):
                raise
            message = f"The reward {reward.short_name} failed ({error!r:.200}). Check what it connects to."
            if not reward.is_custom:
                message = str(error)
            raise FunctionOutage(message) from error


def _with_ties(rewards: list[Reward]) -> list[Reward]:
    """Make rewards equal if they differ only by rounding. Standardising would blow that difference up."""
    distinct: list[float] = []
    tied = []
    for reward in rewards:
        close = [value for value in distinct if math.isclose(value, reward.value, rel_tol=_ROUNDING, abs_tol=1e-12)]
        if close:
            tied.append(replace(reward, value=close[0]))
        else:
            distinct.append(reward.value)
            tied.append(reward)
    return tied


def _as_reward(result: Any, reward: Function, question: Question) -> Reward:
    returned = result if isinstance(result, Reward) else Reward(result)
    if not isinstance(returned.parts, Mapping):
        raise reward.error(f"gave the parts {returned.parts!r:.60}, not a dict of numbers", question.id)
    parts = {name: _number(value, reward, question) for name, value in returned.parts.items()}
    return replace(returned, value=_number(returned.value, reward, question), parts=parts)


def _advantages(group: Group, advantage: Function, **inputs: Any) -> list[TurnAdvantages]:
    """Call the advantage function, and expand its result to an (action, memory) pair for each turn."""
    question = group.question

    def require_length(values: Any, count: int, what: str) -> list[Any]:
        values = _to_python(values)
        if not isinstance(values, list) or len(values) != count:
            raise advantage.error(f"gave {values!r:.80} for {count} {what}", question.id)
        return values

    def by_turn(values: Any, trajectory: Trajectory) -> TurnAdvantages:
        num_turns = len(trajectory.turns)
        if not isinstance(values, list):
            values = [values] * num_turns
        return [pair(value) for value in require_length(values, num_turns, "turns")]

    def pair(values: Any) -> tuple[float, float]:
        action, memory = require_length(values, 2, "parts of a turn") if isinstance(values, list) else (values, values)
        return _number(action, advantage, question), _number(memory, advantage, question)

    with advantage.wrap_errors(question.id):
        result = advantage(group, **inputs)
    return list(map(by_turn, require_length(result, len(group.trajectories), "trajectories"), group.trajectories))


def _to_python(value: Any) -> Any:
    """Convert tuples, and numpy's and torch's arrays and scalars, to lists and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_to_python, value)) if isinstance(value, list | tuple) else value


def _number(value: Any, function: Function, question: Question) -> float:
    value = _to_python(value)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise function.error(f"gave {value!r:.60}, not a finite number", question.id)
    return float(value)


@dataclass(frozen=True)
class AnswerScorer:
    """Computes how likely the policy finds the golden answer, given only the question and a memory."""

    chat: Chat
    logprobs: Callable[[Sequence[Sample]], list[list[float]]]  # The learner's, at a temperature of 1.

    def __call__(self, rollouts: Sequence[Rollout]) -> list[AnswerLogprobs]:
        """Return each group's `AnswerLogprobs`. A memory that several trajectories hold is scored once."""
        by_group = [[(question, self._memories(one)) for one in trajectories] for question, trajectories in rollouts]
        distinct = dict.fromkeys((q, memory) for group in by_group for q, memories in group for memory in memories)
        found = self.logprobs(list(map(Sample, self._contexts(list(distinct)))))
        scores = {pair: logprobs or [0.0] for pair, logprobs in zip(distinct, found, strict=True)}
        return [[[scores[q, memory] for memory in memories] for q, memories in group] for group in by_group]

    def _memories(self, trajectory: Trajectory) -> list[str]:
        """Return the memory at the start, and after each turn."""
        memories = [""]
        for turn in trajectory.turns:
            if turn.memory is not None:
                memories.append(turn.memory)
            elif len(turn.replies) > 1 and self.chat.protocol.missing_memory == "clear":
                memories.append("")
            else:
                memories.append(memories[-1])
        return memories

    def _contexts(self, pairs: list[tuple[Question, str]]) -> list[Context]:
        """Build a turn for each question and memory. The GPUs wait for this, so the prompts are encoded together."""
        chat = self.chat
        questions = dict.fromkeys(question for question, _ in pairs)
        texts = {question: chat.cut(question.text, chat.protocol.max_question_tokens) for question in questions}
        answers = {question: self._answer(question) for question in questions}
        prompts = chat.encode_all([chat.prompt(texts[question], memory) for question, memory in pairs])
        contexts = []
        for (question, _), prompt in zip(pairs, prompts, strict=True):
            context = Context()
            context.add_input(prompt)
            for token, is_scored in answers[question]:
                if is_scored:
                    context.add_sampled([token], [0.0])
                else:
                    context.add_input([token])
            contexts.append(context)
        return contexts

    def _answer(self, question: Question) -> list[tuple[int, bool]]:
        """Return a reply that gives the first golden answer at once, and for each token whether it is scored.

        Only the answer's words are. Exact match ignores punctuation too.
        """
        chat, protocol = self.chat, self.chat.protocol
        opening = scripted.answer("", bool(protocol.prefill)).removeprefix(protocol.prefill).removesuffix("}")
        reply = chat.encode_reply(opening + "".join(question.golden_answers[:1]))[: protocol.max_reply_tokens]
        answer_start = sum(itertools.takewhile(bool, map(operator.eq, chat.encode_reply(opening), reply)))
        is_word = [bool(chat.decode([token]).strip(string.punctuation + string.whitespace)) for token in reply]
        return [(token, index >= answer_start and is_word[index]) for index, token in enumerate(reply)]
