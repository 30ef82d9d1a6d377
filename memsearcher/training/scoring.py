"""From rollouts to groups: calling the reward and the advantage function, and checking what they give."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from memsearcher.agent.trajectory import Question, Rollout, StopReason, Trajectory
from memsearcher.algorithm.advantages import AnswerLogprobs
from memsearcher.algorithm.group import Group, TurnAdvantages
from memsearcher.algorithm.rewards import Reward
from memsearcher.training.config import Config
from memsearcher.utils.coroutines import all_of, run_on_lasting_loop
from memsearcher.utils.errors import UserError
from memsearcher.utils.user_code import Function

Scorer = Callable[[Sequence[Rollout]], list[AnswerLogprobs]]

_NONE = Reward(0.0, reason=StopReason.BRANCH_ENDED.value)


def score(rollouts: Sequence[Rollout], config: Config, answer_logprobs: Scorer | None = None) -> list[Group]:
    """An async reward scores all the trajectories at once. A plain one may start an event loop of its own."""
    reward, advantage = config.functions.reward, config.functions.advantage
    jobs = [
        (trajectory, question)
        for question, trajectories in rollouts
        for trajectory in trajectories
        if trajectory.is_finished
    ]
    results = []
    for trajectory, question in jobs:
        with reward.blamed(question.id):
            results.append(reward(trajectory, question))
    if any(map(inspect.isawaitable, results)):
        waiting = (_awaited(result, reward, question) for result, (_, question) in zip(results, jobs, strict=True))
        results = run_on_lasting_loop(all_of(waiting))

    given = iter(results)
    groups = [
        Group(
            question, tried, [_as_reward(next(given), reward, question) if one.is_finished else _NONE for one in tried]
        )
        for question, tried in rollouts
    ]
    if config.functions.needs_finished_branches and not all(one.is_finished for _, tried in rollouts for one in tried):
        raise UserError(
            f"These rollouts have unfinished branches, which {advantage.name} cannot score. Use memory_credit."
        )
    if not config.functions.scores_memories:
        return [replace(group, advantages=_advantages(group, advantage)) for group in groups]
    assert answer_logprobs
    return [
        replace(group, advantages=_advantages(group, advantage, answer_logprobs=logprobs), answer_logprobs=logprobs)
        for group, logprobs in zip(groups, answer_logprobs(rollouts), strict=True)
    ]


async def _awaited(result: Any, reward: Function, question: Question) -> Any:
    with reward.blamed(question.id):
        return await result if inspect.isawaitable(result) else result


def _as_reward(result: Any, reward: Function, question: Question) -> Reward:
    given = result if isinstance(result, Reward) else Reward(result)
    if not isinstance(given.parts, Mapping):
        raise reward.fault(f"gave the parts {given.parts!r:.60}, not a dict of numbers", question.id)
    parts = {name: _number(value, reward, question) for name, value in given.parts.items()}
    return replace(given, value=_number(given.value, reward, question), parts=parts)


def _advantages(group: Group, advantage: Function, **inputs: Any) -> list[TurnAdvantages]:
    question = group.question

    def counted(values: Any, count: int, what: str) -> list[Any]:
        if not isinstance(values := _plain(values), list) or len(values) != count:
            raise advantage.fault(f"gave {values!r:.80} for {count} {what}", question.id)
        return values

    def by_turn(values: Any, trajectory: Trajectory) -> TurnAdvantages:
        turns = len(trajectory.turns)
        return list(map(pair, counted(values, turns, "turns") if isinstance(values, list) else [values] * turns))

    def pair(values: Any) -> tuple[float, float]:
        action, memory = counted(values, 2, "parts of a turn") if isinstance(values, list) else (values, values)
        return _number(action, advantage, question), _number(memory, advantage, question)

    with advantage.blamed(question.id):
        result = advantage(group, **inputs)
    return list(map(by_turn, counted(result, len(group.trajectories), "trajectories"), group.trajectories))


def _plain(value: Any) -> Any:
    """Tuples, and numpy's and torch's arrays and numbers, as lists and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _number(value: Any, function: Function, question: Question) -> float:
    if not isinstance(value := _plain(value), int | float) or not math.isfinite(value):
        raise function.fault(f"gave {value!r:.60}, not a finite number", question.id)
    return float(value)
