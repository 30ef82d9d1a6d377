"""From rollouts to groups: calling the reward and the advantage function, and checking what they give."""

import inspect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from memsearcher.agent.trajectory import Question, Rollout, Trajectory
from memsearcher.algorithm.group import Group, TurnAdvantages
from memsearcher.algorithm.rewards import Reward
from memsearcher.training.config import Config
from memsearcher.utils.coroutines import all_of, run_on_lasting_loop
from memsearcher.utils.user_code import Function


def score(rollouts: Sequence[Rollout], config: Config) -> list[Group]:
    """An async reward scores all the trajectories at once. A plain one may start an event loop of its own."""
    reward, advantage = config.functions.reward, config.functions.advantage
    jobs = [(trajectory, question) for question, trajectories in rollouts for trajectory in trajectories]
    results = []
    for trajectory, question in jobs:
        with reward.blamed(question.id):
            results.append(reward(trajectory, question))
    if any(map(inspect.isawaitable, results)):
        waiting = (_awaited(result, reward, question) for result, (_, question) in zip(results, jobs, strict=True))
        results = run_on_lasting_loop(all_of(waiting))

    given = iter(results)
    groups = [
        Group(question, trajectories, [_as_reward(next(given), reward, question) for _ in trajectories])
        for question, trajectories in rollouts
    ]
    return [replace(group, advantages=_advantages(group, advantage)) for group in groups]


async def _awaited(result: Any, reward: Function, question: Question) -> Any:
    with reward.blamed(question.id):
        return await result if inspect.isawaitable(result) else result


def _as_reward(result: Any, reward: Function, question: Question) -> Reward:
    given = result if isinstance(result, Reward) else Reward(result)
    if not isinstance(given.parts, Mapping):
        raise reward.fault(f"gave the parts {given.parts!r:.60}, not a dict of numbers", question.id)
    parts = {name: _number(value, reward, question) for name, value in given.parts.items()}
    return replace(given, value=_number(given.value, reward, question), parts=parts)


def _advantages(group: Group, advantage: Function) -> list[TurnAdvantages]:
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
        result = advantage(group)
    return list(map(by_turn, counted(result, len(group.trajectories), "trajectories"), group.trajectories))


def _plain(value: Any) -> Any:
    """Tuples, and numpy's and torch's arrays and numbers, as lists and numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def _number(value: Any, function: Function, question: Question) -> float:
    if not isinstance(value := _plain(value), int | float) or not math.isfinite(value):
        raise function.fault(f"gave {value!r:.60}, not a finite number", question.id)
    return float(value)
