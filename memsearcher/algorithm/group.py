"""A question's trajectories, and the samples that the learner gets from them."""

from dataclasses import dataclass, field

from memsearcher.agent.trajectory import Context, Question, Trajectory
from memsearcher.algorithm.rewards import Reward

TurnAdvantages = list[tuple[float, float]]  # For each turn of a trajectory: of its action, and of its memory.


@dataclass(frozen=True)
class Group:
    question: Question
    trajectories: list[Trajectory]
    scores: list[Reward]
    advantages: list[TurnAdvantages] = field(default_factory=list)

    @property
    def rewards(self) -> list[float]:
        return [score.value for score in self.scores]

    @property
    def tied(self) -> bool:
        return not any(any(pair) for turns in self.advantages for pair in turns)


@dataclass(frozen=True)
class Sample:
    context: Context
    advantage: float | tuple[float, ...] = 0.0  # Of all its sampled tokens, or of each reply's.
    question_id: str = ""

    @property
    def has_advantage(self) -> bool:
        return any(self.advantage) if isinstance(self.advantage, tuple) else bool(self.advantage)


def every_context(group: Group, last_only: bool = False) -> list[Sample]:
    """Each context is trained on alone, with its trajectory's advantage. That is how a memory gets its credit."""
    samples = []
    for trajectory, advantages in zip(group.trajectories, group.advantages, strict=True):
        by_reply: list[float] = []
        for turn, (action, memory) in zip(trajectory.turns, advantages, strict=True):
            by_reply += [memory if number else action for number, reply in enumerate(turn.replies) if reply.tokens]
            if turn.context.token_ids:  # Otherwise a later turn has taken its context over, as in ReAct.
                credited = not last_only or turn.context is trajectory.contexts[-1]
                samples.append(Sample(turn.context, tuple(by_reply) if credited else 0.0, group.question.id))
                by_reply = []
    return samples
