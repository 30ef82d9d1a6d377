"""Replies that a program writes in the model's place, as the warm start's teachers do."""

import random
from collections.abc import Callable, Generator

from memsearcher.agent.parsing import format_call
from memsearcher.agent.trajectory import Passage, Question

# It yields replies, and is sent the passages that each call found. One that gives no answer is dropped.
Script = Generator[str, list[Passage], None]
Teacher = Callable[[Question, random.Random], Script]

ANSWER_NOTE = "Answer: "  # On bridge questions, it begins a memory that is to be the answer, and not the next query.


def search(query: str) -> str:
    return f"<think>I need to look something up.</think>{format_call(query)}"


def remember(memory: str) -> str:
    return f"<memory>{memory}</memory>"


def answer(text: str, thinking: bool = True) -> str:
    return "<think>My memory has what I need.</think>" * thinking + f"\\boxed{{{text}}}"
