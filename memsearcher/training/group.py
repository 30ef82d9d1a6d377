"""The scored attempts at one question, and what is logged about a step's worth of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import TypeAdapter

from memsearcher.agent.trajectory import StopReason, Trajectory
from memsearcher.datasets.questions import Question
from memsearcher.datasets.rows import read_rows
from memsearcher.errors import UserError
from memsearcher.scoring.metrics import score_answer
from memsearcher.scoring.reward import Reward


@dataclass(frozen=True)
class Attempt:
    trajectory: Trajectory
    reward: Reward
    advantage: float


@dataclass(frozen=True)
class Group:
    question: Question
    attempts: list[Attempt]

    @property
    def tied(self) -> bool:
        return not any(attempt.advantage for attempt in self.attempts)

    def rows(self) -> Iterator[dict[str, Any]]:
        """As saved in `rollout/`."""
        for attempt in self.attempts:
            yield {
                "id": self.question.id,
                "question": self.question.text,
                "golden_answers": self.question.golden_answers,
                "reward": attempt.reward.value,
                "reward_reason": attempt.reward.reason,
                "advantage": attempt.advantage,
                **asdict(attempt.trajectory),
            }


def read_attempts(path: Path) -> list[tuple[Question, list[Trajectory]]]:
    """Each group's question and trajectories, from the rows of a file in `rollout/`."""
    groups: dict[int, tuple[Question, list[Trajectory]]] = {}
    trajectory = TypeAdapter(Trajectory)
    for place, row in read_rows(path, ("question",)):
        try:
            question = Question(row["id"], row["question"], tuple(row["golden_answers"]))
            groups.setdefault(row["group"], (question, []))[1].append(trajectory.validate_python(row))
        except (LookupError, TypeError, ValueError):
            raise UserError(f"{place} is not a rollout as training saves it. Restore the file, or move it.") from None
    if not groups:
        raise UserError(f"{path} holds no rollouts. Restore the file, or move it.")
    return list(groups.values())


def describe(groups: Sequence[Group]) -> dict[str, float]:
    """Rewards and shares are by trajectory: by context, long attempts would count several times."""
    attempts = [attempt for group in groups for attempt in group.attempts]
    turns = [turn for attempt in attempts for turn in attempt.trajectory.turns]
    scores = [score_answer(a.trajectory.answer or "", g.question.golden_answers) for g in groups for a in g.attempts]
    contexts = [context for attempt in attempts for context in attempt.trajectory.contexts]
    context_tokens = [len(context.token_ids) for context in contexts]
    memory_tokens = [turn.memory_tokens for turn in turns if turn.memory is not None]
    return {
        "reward": fmean(attempt.reward.value for attempt in attempts),
        "em": fmean(score["em"] for score in scores),
        "f1": fmean(score["f1"] for score in scores),
        "format_failures": fmean(not attempt.reward.well_formed for attempt in attempts),
        "tied_groups": fmean(group.tied for group in groups),
        "abs_advantage": fmean(abs(attempt.advantage) for attempt in attempts),
        "turns": len(turns) / len(attempts),
        "bad_calls": _mean(search.error is not None for turn in turns for search in turn.searches),
        "context_tokens": _mean(context_tokens),
        "context_tokens_max": max(context_tokens, default=0),
        "sampled_tokens": _mean(len(context.logprobs) for context in contexts),
        "memory_tokens": _mean(memory_tokens),
        "memory_tokens_max": max(memory_tokens, default=0),
        **{f"cut_{kind}": sum(turn.cuts.count(kind) for turn in turns) for kind in ("question", "passage", "memory")},
        **{f"stop_{reason}": fmean(a.trajectory.stop_reason is reason for a in attempts) for reason in StopReason},
    }


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [0])
