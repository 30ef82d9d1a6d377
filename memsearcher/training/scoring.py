"""From rollouts to groups with rewards and advantages."""

from collections.abc import Sequence
from dataclasses import replace

from memsearcher.agent.trajectory import Rollout
from memsearcher.algorithm.advantages import group_advantages
from memsearcher.algorithm.group import Group
from memsearcher.algorithm.rewards import reward
from memsearcher.training.config import Config


def score(rollouts: Sequence[Rollout], config: Config) -> list[Group]:
    groups = [
        Group(question, trajectories, [reward(own, question.golden_answers, config.reward) for own in trajectories])
        for question, trajectories in rollouts
    ]
    return [replace(group, advantages=group_advantages(group.rewards)) for group in groups]
