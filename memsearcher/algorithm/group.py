"""A question's trajectories, and the samples that the learner gets from them."""

from dataclasses import dataclass, field

from memsearcher.agent.trajectory import Context, Question, Trajectory
from memsearcher.algorithm.rewards import Reward


@dataclass(frozen=True)
class Group:
    question: Question
    trajectories: list[Trajectory]
    scores: list[Reward]
    advantages: list[float] = field(default_factory=list)

    @property
    def rewards(self) -> list[float]:
        return [score.value for score in self.scores]

    @property
    def tied(self) -> bool:
        return not any(self.advantages)


@dataclass(frozen=True)
class Sample:
    context: Context
    advantage: float = 0.0


def every_context(group: Group, last_only: bool = False) -> list[Sample]:
    """Each context is trained on alone, with its trajectory's advantage. That is how a memory gets its credit."""
    samples = []
    for trajectory, advantage in zip(group.trajectories, group.advantages, strict=True):
        contexts = trajectory.contexts
        for context in contexts:
            samples.append(Sample(context, advantage if not last_only or context is contexts[-1] else 0.0))
    return samples
