"""What a caller gets for a question: the answer, with its sources."""

from dataclasses import dataclass
from typing import Self

from memsearcher.agent.events import Event
from memsearcher.agent.trajectory import Passage, Trajectory
from memsearcher.evaluation.metrics import mentions


@dataclass(frozen=True)
class Answer:
    text: str | None  # None unless `stop_reason` is "answered".
    stop_reason: str
    sources: tuple[Passage, ...]
    events: tuple[Event, ...]
    prompt_tokens: int
    generated_tokens: int

    @classmethod
    def of(cls, trajectory: Trajectory, events: list[Event]) -> Self:
        replies = [reply for turn in trajectory.turns for reply in turn.replies]
        tokens = sum(reply.prompt_tokens for reply in replies), sum(reply.tokens for reply in replies)
        sources = () if trajectory.answer is None else _sources(trajectory.answer, events)
        return cls(trajectory.answer, str(trajectory.stop_reason), sources, tuple(events), *tokens)


def _sources(answer: str, events: list[Event]) -> tuple[Passage, ...]:
    """The passages that mention the answer, or whose title the last memory does. If there are none, all of them."""
    found = dict.fromkeys(passage for event in events for passage in event.passages)
    memory = next((event.text for event in reversed(events) if event.kind == "memory"), "")
    return tuple(own for own in found if mentions(own.contents, answer) or mentions(memory, own.title)) or tuple(found)
