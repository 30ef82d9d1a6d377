"""The reward: 0 for a bad format, 0.1 for a well-formed wrong answer, and otherwise token F1.

A reward function is given a whole trajectory and its question, and gives a number or a `Reward`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from memsearcher.agent.parsing import format_fault
from memsearcher.agent.trajectory import Question, StopReason, Trajectory
from memsearcher.datasets.objectives import objective_answers, split_answer
from memsearcher.evaluation.metrics import score_question
from memsearcher.original import parsing as original

FORMAT_REWARD = 0.1


@dataclass(frozen=True)
class Reward:
    value: float
    parts: Mapping[str, float] = field(default_factory=dict)  # Logged as reward/NAME.
    reason: str = ""  # Of a built-in: "overlap", "no_overlap", or what was wrong with the format.


def monotone(trajectory: Trajectory, question: Question) -> Reward:
    """The paper's rule, but it pays for just what evaluation would read, and some overlap never scores below none."""
    if trajectory.answer is None:
        return Reward(0.0, reason=trajectory.stop_reason.value)
    if fault := format_fault(trajectory.turns[-1].replies) or _parts_fault(trajectory.answer, question):
        return Reward(0.0, reason=fault)
    f1 = score_question(trajectory.answer, question)["f1"]
    return Reward(max(f1, FORMAT_REWARD), reason="overlap" if f1 else "no_overlap")


def paper(trajectory: Trajectory, question: Question) -> Reward:
    """The authors' rule exactly."""
    replies = trajectory.turns[-1].replies
    if trajectory.stop_reason is StopReason.OVERFLOW or not replies:
        return Reward(0.0, reason=trajectory.stop_reason.value)
    if fault := original.format_fault(replies):
        return Reward(0.0, reason=fault)
    if (answer := original.last_box(replies[-1].text)) is None:
        return Reward(0.0, reason="box_unreadable" if "\\box" in replies[-1].text else "box_absent")
    if fault := _parts_fault(answer, question):
        return Reward(0.0, reason=fault)
    f1 = score_question(answer, question, published=True)["f1"]
    return Reward(f1 or FORMAT_REWARD, reason="overlap" if f1 else "no_overlap")


def _parts_fault(answer: str, question: Question) -> str | None:
    parts = objective_answers(question.metadata)
    return "part_count" if parts and len(split_answer(answer)) != len(parts) else None


REWARDS: dict[str, Callable[..., Reward]] = {"monotone": monotone, "paper": paper}
