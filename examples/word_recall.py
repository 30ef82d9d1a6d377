"""A reward that also pays a memory for holding the answer's words, after ReMemR1.

bash train.sh recipe=demo reward=examples/word_recall.py:word_recall reward_args.weight=0.2
"""

import re

from memsearcher import Question, Reward, Trajectory, token_f1


def word_recall(trajectory: Trajectory, question: Question, weight: float = 0.2) -> Reward:
    f1, recall = token_f1(trajectory.answer, question.golden_answers), sum(recall_gains(trajectory, question))
    return Reward((1 - weight) * f1 + weight * recall, parts={"f1": f1, "recall": recall})


def recall_gains(trajectory: Trajectory, question: Question) -> list[float]:
    """For each turn, the share of the answer's words in its memory, less that share in the memory before."""
    gains, before = [], 0.0
    for turn in trajectory.turns:
        now = before if turn.memory is None else max(_share(answer, turn.memory) for answer in question.golden_answers)
        gains.append(now - before)
        before = now
    return gains


def _share(answer: str, memory: str) -> float:
    wanted, kept = (set(re.findall(r"\w+", text.casefold())) for text in (answer, memory))
    return len(wanted & kept) / max(len(wanted), 1)
