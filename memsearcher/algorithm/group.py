"""A question's trajectories, and the samples that the learner gets from them."""

from dataclasses import dataclass, field
from statistics import fmean

from memsearcher.agent.trajectory import Context, Question, Trajectory
from memsearcher.algorithm.rewards import Reward

TurnAdvantages = list[tuple[float, float]]  # For each turn of a trajectory: of its action, and of its memory.


@dataclass(frozen=True)
class Group:
    question: Question
    trajectories: list[Trajectory]
    scores: list[Reward]
    advantages: list[TurnAdvantages] = field(default_factory=list)
    answer_logprobs: list[list[list[float]]] = field(default_factory=list)  # Only if the advantage function takes them.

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
    """Each context is trained on alone, with its trajectory's advantage. That is how a memory gets its credit.

    A reply that branches share is trained on once, in their trunk.
    """
    samples = []
    for trajectory, advantages in zip(group.trajectories, _by_reply(group), strict=True):
        shared, start, end = trajectory.fork.shared_replies if trajectory.fork else 0, 0, 0
        sampled = [bool(reply.tokens) for turn in trajectory.turns for reply in turn.replies]
        for turn in trajectory.turns:
            end += len(turn.replies)
            if not turn.context.token_ids:  # A later turn has taken its context over, as in ReAct.
                continue
            if end > shared or not shared:
                context = turn.context.without_replies(sum(sampled[start:shared])) if shared > start else turn.context
                own = tuple(advantages[reply] for reply in range(max(start, shared), end) if sampled[reply])
                credited = not last_only or turn.context is trajectory.contexts[-1]
                samples.append(Sample(context, own if credited else 0.0, group.question.id))
            start = end
    return samples


def _by_reply(group: Group) -> list[list[float]]:
    """Each trajectory's advantages. A trunk's reply gets the mean over the finished trajectories that share it."""
    shares = [
        [
            [pair[bool(number)]]
            for turn, pair in zip(one.turns, pairs, strict=True)
            for number in range(len(turn.replies))
        ]
        for one, pairs in zip(group.trajectories, group.advantages, strict=True)
    ]
    for trajectory, own in zip(group.trajectories, shares, strict=True):
        if trajectory.fork and trajectory.is_finished:
            for reply in range(trajectory.fork.shared_replies):
                shares[trajectory.fork.trunk][reply] += own[reply]
    return [list(map(fmean, replies)) for replies in shares]
