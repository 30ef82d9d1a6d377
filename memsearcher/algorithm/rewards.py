"""The reward: 0 for a bad format, 0.1 for a well-formed wrong answer, otherwise token F1.

A trajectory is scored once, on its last context. `paper` is the authors' rule exactly. `monotone` differs in two ways:
it pays for just the answers that evaluation would read, and a little overlap never scores below none.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from memsearcher.agent.parsing import last_box
from memsearcher.agent.trajectory import Reply, StopReason, Trajectory
from memsearcher.evaluation.metrics import score_answer

RewardRule = Literal["paper", "monotone"]

FORMAT_REWARD = 0.1


@dataclass(frozen=True)
class Reward:
    value: float
    reason: str  # "overlap", "no_overlap", or what was wrong with the format.

    @property
    def well_formed(self) -> bool:
        return self.reason in ("overlap", "no_overlap")


def reward(trajectory: Trajectory, golden_answers: Sequence[str], rule: RewardRule) -> Reward:
    replies = trajectory.turns[-1].replies
    if trajectory.stop_reason is StopReason.OVERFLOW or (rule == "monotone" and trajectory.answer is None):
        return Reward(0.0, trajectory.stop_reason.value)
    if rule == "paper" and replies[-1].other_stop:
        return Reward(0.0, "no_eos")
    if fault := _format_fault(replies):
        return Reward(0.0, fault)
    answer = last_box(replies[-1].text) if rule == "paper" else trajectory.answer
    if answer is None:
        return Reward(0.0, "box_unreadable" if "\\box" in replies[-1].text else "box_absent")
    f1 = score_answer(answer, golden_answers)["f1"]
    if f1 == 0:
        return Reward(FORMAT_REWARD, "no_overlap")
    return Reward(f1 if rule == "paper" else max(f1, FORMAT_REWARD), "overlap")


def _format_fault(replies: list[Reply]) -> str | None:
    if not replies[-1].ended:
        return "no_eos"
    for reply in replies:
        for tag, fault in (("think", "think_unbalanced"), ("tool_call", "call_unbalanced")):
            if reply.text.count(f"<{tag}>") != reply.text.count(f"</{tag}>"):
                return fault
    for call in re.findall("<tool_call>(.*?)</tool_call>", replies[0].text, re.DOTALL):
        if '"name"' not in call or '"arguments"' not in call:
            return "call_keys"
        try:
            json.loads(call)
        except (ValueError, RecursionError):
            return "call_json"
    return None
